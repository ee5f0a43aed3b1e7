"""Models from token ids to logits: archlab's own, and a user's."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from archlab.errors import ArchlabError
from archlab.model.attention.layer import Attention
from archlab.model.attention.masks import Mask
from archlab.model.base_config import BaseConfig
from archlab.model.cache import Cache
from archlab.model.head_loss import linear_cross_entropy
from archlab.model.lookback import Lookback
from archlab.model.network import Network
from archlab.model.norms import make_final_norm
from archlab.model.parts.adapters import InLayer, UserLoss, fill, user_positions
from archlab.model.parts.site import site_for
from archlab.model.positions import matched_sinusoids
from archlab.model.stack import make_stack


class LanguageModel(Network):
    """Token embedding, positions, a stack of blocks, a final norm and an output head."""

    def __init__(self, config: BaseConfig, vocab_size: int, seed: int = 0) -> None:
        super().__init__()
        with self.assembling(config, vocab_size, seed, partial(LanguageModel, config, vocab_size)):
            self.embedding = nn.Embedding(vocab_size, config.d_model)
            reach = config.embed_previous
            self.lookback = Lookback(config.d_model, reach) if reach else None
            learned = config.positions == "learned" and not config.own("positions")
            self.positions = nn.Embedding(config.max_seq_len, config.d_model) if learned else None
            self.placing = user_positions(config, "embed")
            self.dropout = nn.Dropout(config.dropout)
            self.stack = make_stack(config)
            self.norm = make_final_norm(config)
            self.head = nn.Linear(config.d_model, vocab_size, bias=False)
            self.objective = fill("loss", config, UserLoss)
        if config.tie_embeddings:
            self.head.weight = self.embedding.weight

    @property
    def can_cache(self) -> bool:
        """Whether earlier positions' work may be reused. A user's parts must still be tried."""
        kernels = [layer.kernel for layer in self.modules() if isinstance(layer, Attention)]
        return self.config.causal and all(hasattr(kernel, "step") for kernel in kernels)

    def embed(
        self, ids: Tensor, start: int = 0, mask: Mask | None = None, cache: Cache | None = None
    ) -> Tensor:
        """[B, T] -> [B, T, D]. A pass through the model begins here."""
        if ids.ndim != 2:
            raise ArchlabError(f"token ids must be [batch, length], not {list(ids.shape)}")
        self.forward_pass.begin(mask or Mask(self.config.causal), cache)
        x, stop = self.embedding(ids), start + ids.shape[1]
        if self.lookback is not None:
            x = self.lookback(x, self.forward_pass.mask, cache)
        if self.positions is not None:
            if stop > self.config.max_seq_len:
                raise ArchlabError(
                    f"{stop} tokens do not fit the max_seq_len={self.config.max_seq_len} learned positions"
                )
            x = x + self.positions.weight[start:stop]
        elif self.config.positions == "sinusoidal" and not self.config.own("positions"):
            x = x + matched_sinusoids(x, self.config.init_std, start)
        return self.dropout(self.placing.embed(x) if self.placing else x)

    def features(
        self,
        ids: Tensor,
        *,
        mask: Tensor | None = None,
        padding_mask: Tensor | None = None,
        cache: Cache | None = None,
    ) -> Tensor:
        """[B, T] -> [B, T, D], the head's input. Masks are True = hidden, on top of the causal one."""
        hidden = Mask(self.config.causal, padding_mask, mask)
        x = self.stack(self.embed(ids, cache.length if cache else 0, hidden, cache), hidden, cache)
        x = self.norm(x)
        self.forward_pass.end(ids.shape[1])
        return x

    def forward(
        self, ids: Tensor, *, mask: Tensor | None = None, padding_mask: Tensor | None = None
    ) -> Tensor:
        """[B, T] -> logits [B, T, V]."""
        return self.head(self.features(ids, mask=mask, padding_mask=padding_mask))

    def next_logits(self, ids: Tensor, cache: Cache | None = None) -> Tensor:
        """[1, T] -> [V], for the token after the last."""
        return self.head(self.features(ids, cache=cache)[0, -1])

    def loss(self, ids: Tensor, targets: Tensor) -> Tensor:
        """Mean cross-entropy in nats, in one call so that the fast path need not hold all the logits."""
        features = self.features(ids)
        if self.objective and self.training:
            return self.objective(self.head(features), targets, features)
        return linear_cross_entropy(
            features.flatten(0, 1), self.head.weight, targets.flatten().to(torch.long)
        )

    def rehearse(self, ids: Tensor) -> None:
        self.loss(ids, ids)


class _WholeModel(InLayer):
    def __init__(self, slot: str, config: BaseConfig) -> None:
        super().__init__(slot, config)
        self.heads = site_for(config).survey.heads

    def forward(self, ids: Tensor) -> Tensor:  # type: ignore[override]
        output = self.call(ids.contiguous())
        output = getattr(output, "logits", output)
        output = output[0] if isinstance(output, tuple | list) and output else output
        padded = isinstance(output, Tensor) and output.ndim == 3  # a head may be wider than the vocabulary
        return self.shaped(
            output[..., : self.vocab_size] if padded else output, (*ids.shape, self.vocab_size)
        )


class UserModel(Network):
    """A whole model of the user's, which is `model.own`."""

    def __init__(self, config: BaseConfig, vocab_size: int, seed: int = 0) -> None:
        super().__init__()
        with self.assembling(config, vocab_size, seed, partial(UserModel, config, vocab_size)):
            self.model = _WholeModel("model", config)
            self.objective = fill("loss", config, UserLoss)

    @property
    def can_cache(self) -> bool:
        return self.config.causal and self.model.keeps_cache

    def forward(self, ids: Tensor, cache: Cache | None = None) -> Tensor:
        """[B, T] -> logits [B, T, V]."""
        self.forward_pass.begin(Mask(self.config.causal), cache)
        logits = self.model(ids)
        self.forward_pass.end(ids.shape[1])
        return logits

    def next_logits(self, ids: Tensor, cache: Cache | None = None) -> Tensor:
        return self(ids, cache)[0, -1]

    def loss(self, ids: Tensor, targets: Tensor) -> Tensor:
        if self.objective and self.training:
            return self.objective(self(ids), targets, None)
        return F.cross_entropy(self(ids).flatten(0, 1), targets.flatten().to(torch.long))

    rehearse = LanguageModel.rehearse


def make_language_model(config: BaseConfig, vocab_size: int, seed: int = 0) -> Any:
    return (UserModel if config.own("model") else LanguageModel)(config, vocab_size, seed)
