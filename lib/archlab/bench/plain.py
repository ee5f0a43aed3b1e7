"""The yardsticks: an ordinary GPT in stock PyTorch, and transformers' GPT-2, under an ordinary loop."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from archlab.training.loop import Task
from archlab.training.optimizers import lr_at
from archlab.variant.settings import Settings


class PlainGPT(nn.Module):
    """LayerNorm, learned positions, GELU, fused attention, no biases, a tied head."""

    def __init__(self, settings: Settings, vocab_size: int) -> None:
        super().__init__()
        d, self.n_heads = settings.d_model, settings.n_heads

        def matrix(rows: int, columns: int, std: float = 0.02) -> nn.Parameter:
            return nn.Parameter(torch.randn(rows, columns) * std)

        small = 0.02 / math.sqrt(2 * settings.n_layers)  # GPT-2's start for what writes to the residual
        self.tokens, self.places = matrix(vocab_size, d), matrix(settings.max_seq_len, d)
        self.layers = nn.ModuleList(
            nn.ParameterList(
                [
                    *(torch.ones(d), matrix(3 * d, d), matrix(d, d, small)),
                    *(torch.ones(d), matrix(4 * d, d), matrix(d, 4 * d, small)),
                ]
            )
            for _ in range(settings.n_layers)
        )
        self.final = nn.ParameterList([torch.ones(d)])

    def forward(self, ids: Tensor) -> Tensor:
        x = F.embedding(ids, self.tokens) + self.places[: ids.shape[1]]
        width = x.shape[-1:]
        layer: Any
        for layer in self.layers:
            gain_1, qkv, mix, gain_2, up, down = layer
            parts = F.linear(F.layer_norm(x, width, gain_1), qkv).chunk(3, -1)
            q, k, v = (part.unflatten(-1, (self.n_heads, -1)).transpose(1, 2) for part in parts)
            heads = F.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + F.linear(heads.transpose(1, 2).flatten(2), mix)
            x = x + F.linear(F.gelu(F.linear(F.layer_norm(x, width, gain_2), up)), down)
        return F.linear(F.layer_norm(x, width, self.final[0]), self.tokens)


class Gpt2(nn.Module):
    def __init__(self, settings: Settings, vocab_size: int) -> None:
        import transformers

        super().__init__()
        shape = {"n_embd": settings.d_model, "n_layer": settings.n_layers, "n_head": settings.n_heads}
        off = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "use_cache": False}
        config = transformers.GPT2Config(
            vocab_size=vocab_size,
            n_positions=settings.max_seq_len,
            activation_function="gelu",  # torch's own kernel, which is quicker than GPT-2's default
            bos_token_id=0,
            eos_token_id=0,
            **shape,
            **off,
        )
        self.net = transformers.GPT2LMHeadModel(config)

    def forward(self, ids: Tensor) -> Tensor:
        logits: Tensor = self.net(ids).logits
        return logits


class WithLoss(nn.Module):
    """Gives a [B, T] -> [B, T, V] module the `loss` that scoring asks for, from its whole logits."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def loss(self, ids: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(self.net(ids).flatten(0, 1), targets.flatten())


class PlainTrainer:
    """fp32 AdamW with torch's defaults. It shares only the batches and the schedule with our trainer."""

    def __init__(self, net: nn.Module, task: Task, settings: Settings) -> None:
        self.model, self.task, self.settings = WithLoss(net).to(settings.device), task, settings
        self.history: list[dict[str, float]] = []
        groups = [
            {"params": [p for p in net.parameters() if p.ndim > 1], "weight_decay": settings.weight_decay},
            {"params": [p for p in net.parameters() if p.ndim <= 1], "weight_decay": 0.0},
        ]
        self.optimizer = torch.optim.AdamW(groups, betas=(settings.beta1, settings.beta2))

    def step(self) -> None:
        index = len(self.history)
        for group in self.optimizer.param_groups:
            group["lr"] = lr_at(index, self.settings)
        loss = self.model.loss(*(part.to(self.settings.device) for part in self.task.batch(index)))
        self.optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), self.settings.grad_clip)
        self.optimizer.step()
        self.history.append({"loss": loss.item()})
