"""The transformer, from token ids to logits."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import wrap_torch_function

from archlab.errors import ArchlabError
from archlab.model import code, tracing
from archlab.model.base_config import BaseConfig
from archlab.model.copying import Shared
from archlab.model.forward_pass import Cache, Mask, Replay, TokenSubset, keep_with_graph, unwrap, with_earlier
from archlab.model.parts import (
    Build,
    Enclosed,
    InLayer,
    PartModule,
    Traced,
    UserAttention,
    UserBranch,
    UserKernel,
    UserLoss,
    UserPasses,
    build_for,
    building,
    fill,
    user_parts,
    user_positions,
)
from archlab.model.positions import Rotary, matched_sinusoids
from archlab.model.slots import NETWORK_SLOTS
from archlab.seeding import seeded, stream

EPS = 1e-5


def _usual_norm(config: BaseConfig) -> nn.Module:
    if config.norm == "rms":
        return nn.RMSNorm(config.d_model, eps=EPS)
    return nn.LayerNorm(config.d_model, eps=EPS, bias=config.bias)


def make_norm(config: BaseConfig) -> nn.Module:
    return fill("norm", config, InLayer, _usual_norm)


def make_final_norm(config: BaseConfig) -> nn.Module:
    return fill("final_norm", config, InLayer, make_norm)


class Lookback(nn.Module):
    parameter_roles: ClassVar = {"out": "matrix"}

    def __init__(self, d_model: int, reach: int) -> None:
        super().__init__()
        self.reach, self.out = reach, nn.Linear(reach * d_model, d_model, bias=False)

    def forward(self, x: Tensor, mask: Mask, cache: Cache | None = None) -> Tensor:
        """[B, T, D] -> the same, plus a linear map of the `reach` embeddings before each."""
        state, length = cache.slot() if cache else {}, x.shape[1]
        padded = torch.cat([state["last"], x], 1) if state else F.pad(x, (0, 0, self.reach, 0))
        state["last"] = padded[:, length:]
        earlier = [padded[:, self.reach - back : -back] for back in range(1, self.reach + 1)]
        if mask.padding is not None or mask.custom is not None:
            hidden = mask.dense(length, length, x.device)
            hidden = hidden[(None,) * (4 - hidden.ndim)].any(1)  # from any head
            for back, shifted in enumerate(earlier[: length - 1], 1):
                earlier[back - 1] = shifted * ~F.pad(hidden.diagonal(-back, 1, 2), (back, 0))[..., None]
        return x + self.out(torch.cat(earlier, -1))


class SoftmaxKernel(nn.Module):
    """softmax(q kᵀ / √Dh) v. A query with every key hidden gives zeros."""

    takes_bias = True

    def __init__(self, dropout: float = 0.0) -> None:
        super().__init__()
        self.dropout = dropout

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> Tensor:
        """q [B, H, T, Dh], k and v [B, H, S, Dh] -> [B, H, T, Dh]."""
        n_queries, n_keys = q.shape[-2], k.shape[-2]
        dropout = self.dropout if self.training else 0.0
        if mask.bias is not None:
            added = mask.bias.to(q.dtype).where(~mask.dense(n_queries, n_keys, q.device), -torch.inf)
            return F.scaled_dot_product_attention(q, k, v, attn_mask=added, dropout_p=dropout)
        if mask.padding is None and mask.custom is None and (n_queries in (1, n_keys) or not mask.causal):
            causal = mask.causal and n_queries > 1
            return F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=causal)
        visible = ~mask.dense(n_queries, n_keys, q.device)
        return F.scaled_dot_product_attention(q, k, v, attn_mask=visible, dropout_p=dropout)

    def step(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask, state: dict[str, Any]) -> Tensor:
        """`forward` for the next tokens only. A kernel without this method is recomputed instead."""
        return self(q, *with_earlier(k, v, state), mask)

    def weights(self, q: Tensor, k: Tensor, mask: Mask) -> Tensor:
        """The [B, H, T, S] attention pattern, written out: for pictures, and as `forward`'s naive twin."""
        hidden = mask.dense(q.shape[-2], k.shape[-2], q.device)
        scores = q @ k.mT / q.shape[-1] ** 0.5 + (0 if mask.bias is None else mask.bias)
        return scores.masked_fill(hidden, torch.finfo(scores.dtype).min).softmax(-1).masked_fill(hidden, 0.0)


def make_kernel(config: BaseConfig) -> Any:
    return fill("kernel", config, UserKernel, lambda _: SoftmaxKernel(config.attention_dropout))


def bounded(x: Tensor, limit: float) -> Tensor:
    """Short rows stay as they are, and no row's RMS reaches `limit`."""
    return x * (1 + x.square().mean(-1, keepdim=True) / limit**2).rsqrt()


class Attention(nn.Module):
    """Project to heads, normalise, bound and rotate q and k if asked, mix with the kernel, project back."""

    def __init__(self, config: BaseConfig, common: nn.Module | None = None) -> None:
        super().__init__()
        self.n_heads, self.qk_bound = config.n_heads, config.qk_bound
        self.qkv = nn.Linear(config.d_model, 3 * config.d_model, bias=config.bias and config.attention_bias)
        self.q_norm = nn.RMSNorm(config.head_dim, eps=EPS) if config.qk_norm else None
        self.k_norm = nn.RMSNorm(config.head_dim, eps=EPS) if config.qk_norm else None
        rotary = config.positions == "rotary" and not config.own("positions")
        self.rotary = Rotary(config.head_dim, config.max_seq_len, config.rotary_base) if rotary else None
        self.positions = user_positions(config, "rotate", "bias")
        self.kernel = make_kernel(config)
        self.routing = fill("heads", config, InLayer, common=common)  # stored weights have this name
        self.out = nn.Linear(config.d_model, config.d_model, bias=config.bias and config.attention_bias)
        if self.positions and self.positions.has("bias") and not getattr(self.kernel, "takes_bias", False):
            raise self.positions.fault(
                "has a bias that this kernel would ignore (yours can ask for `bias`)", "bias"
            )

    def _project(self, x: Tensor, subset: TokenSubset | None = None) -> tuple[Tensor, ...]:
        projected = subset.spread(self.qkv(x)) if subset else self.qkv(x)
        return projected.unflatten(-1, (3, self.n_heads, -1)).unbind(2)

    def heads(
        self, x: Tensor, context: Tensor | None = None, start: int = 0, subset: TokenSubset | None = None
    ) -> tuple[Tensor, ...]:
        """x [B, T, D] -> q, k, v as the kernel gets them, each [B, H, T or S, Dh]."""
        q, k, v = self._project(x, subset)
        if context is not None:
            _, k, v = self._project(context)
        if self.q_norm is not None and self.k_norm is not None:
            q, k = (norm(part.to(norm.weight.dtype)) for norm, part in ((self.q_norm, q), (self.k_norm, k)))
        if self.qk_bound:
            q, k = bounded(q, self.qk_bound), bounded(k, self.qk_bound)
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        # Two different sequences share no axis along which to measure an offset.
        if self.rotary is not None and context is None:
            q, k = self.rotary(q, start), self.rotary(k, start)
        if self.positions is not None and context is None:
            q, k = self.positions.rotate(q, k)
        return q.to(v.dtype), k.to(v.dtype), v

    def _biased(self, mask: Mask, q: Tensor) -> Mask:
        bias = None if self.positions is None else self.positions.bias(q.shape[-2])
        return mask if bias is None else replace(mask, bias=bias)

    def _merged(self, mixed: Tensor, x: Tensor, subset: TokenSubset | None = None) -> Tensor:
        """The heads' outputs [B, H, T, Dh] -> [B, T, D]."""
        mixed = subset.gather(mixed.transpose(1, 2)) if subset else mixed.transpose(1, 2)
        return (self.routing(mixed, x) if self.routing else mixed).flatten(2)

    def forward(
        self,
        x: Tensor,
        mask: Mask,
        cache: Cache | TokenSubset | None = None,
        *,
        context: Tensor | None = None,
    ) -> Tensor:
        """[B, T, D] -> [B, T, D]. With `context` [B, S, D], keys and values come from it instead of x."""
        subset, cache = unwrap(cache)
        if cache is None or context is not None:
            q, k, v = self.heads(x, context, subset=subset)
            mixed = self.kernel(q, k, v, self._biased(mask, q) if context is None else mask)
        else:
            q, k, v = self.heads(x, start=cache.length, subset=subset)
            mixed = self.kernel.step(q, k, v, self._biased(mask, q), cache.slot())
        return self.out(self._merged(mixed, x, subset))


def relu2(x: Tensor) -> Tensor:
    return F.relu(x).square()


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "relu2": relu2,
}


class Activation(nn.Module):
    """A module, so that a hook can reach the feed-forward's hidden layer."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.function = ACTIVATIONS[name]

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


class FeedForward(nn.Module):
    def __init__(self, config: BaseConfig) -> None:
        super().__init__()
        self.up = nn.Linear(config.d_model, config.ff_width, bias=config.bias and config.ff_bias)
        self.activation = fill("activation", config, InLayer, lambda _: Activation(config.activation))
        self.out = nn.Linear(config.ff_width, config.d_model, bias=config.bias and config.ff_bias)

    def forward(
        self, x: Tensor, mask: Mask | None = None, cache: Cache | TokenSubset | None = None
    ) -> Tensor:
        return self.out(self.activation(self.up(x)))


class Block(nn.Module):
    """Two residual branches: attention across positions, then a feed-forward at each position.

    If `parallel` is set, both read the block's input.
    """

    def __init__(self, config: BaseConfig, common: nn.Module | None = None) -> None:
        super().__init__()
        self.pre_norm, self.parallel = config.norm_position == "pre", False
        self.attention_norm = make_norm(config)
        self.attention = fill("mixer", config, UserAttention, partial(Attention, common=common))
        self.feed_forward_norm = make_norm(config)
        self.feed_forward = fill("feed_forward", config, UserBranch, FeedForward)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, mask: Mask, cache: Cache | TokenSubset | None = None) -> Tensor:
        """[B, T, D] -> [B, T, D]."""
        if self.pre_norm:
            attended = x + self.dropout(self.attention(self.attention_norm(x), mask, cache))
            given = self.feed_forward_norm(x if self.parallel else attended)
            return attended + self.dropout(self.feed_forward(given, mask, cache))
        x = self.attention_norm(x + self.dropout(self.attention(x, mask, cache)))
        return self.feed_forward_norm(x + self.dropout(self.feed_forward(x, mask, cache)))


def make_block(config: BaseConfig, index: int) -> nn.Module:
    """The block of one layer, with that layer's own parts."""
    build = build_for(config)
    with building(build, layer_index=index):
        return fill("block", config.at_layer(index), UserBranch, partial(Block, common=build.common))


def make_passes(config: BaseConfig) -> Any:
    """What runs a stack more than once, if anything does. Its stored weights are `refinement`."""
    return fill("passes", config, UserPasses)


class Stacked(nn.Module):
    """n_layers blocks, each with its own weights, run in order."""

    def __init__(self, config: BaseConfig) -> None:
        super().__init__()
        common = fill("common", config, PartModule)
        if isinstance(common, PartModule):
            self.common, common = common, common.own
        with building(build_for(config), common=common):
            self.blocks = nn.ModuleList(make_block(config, index) for index in range(config.n_layers))
        self.refinement, self._replay = make_passes(config), Replay(build_for(config).forward_pass)

    def once(self, x: Tensor, mask: Mask, cache: Cache | TokenSubset | None = None) -> Tensor:
        with self._replay.around():  # a user's passes may checkpoint it
            for block in self.blocks:
                x = block(x, mask, cache)
        return x

    def forward(self, x: Tensor, mask: Mask, cache: Cache | None = None) -> Tensor:
        keep_with_graph(mask, x)
        return self.refinement(self.once, x, mask, cache) if self.refinement else self.once(x, mask, cache)


class LentBlock(Enclosed):
    """What `make_block()` gives a user's stack: a block that is called with x alone."""

    def __init__(self, config: BaseConfig, index: int) -> None:
        super().__init__()
        self.index, self.block, self._pass = index, make_block(config, index), build_for(config).forward_pass
        self._replay = Replay(self._pass)

    def forward(self, x: Tensor) -> Tensor:
        with self._replay.around():
            return self.block(x, self._pass.mask, self._pass.cache)


class UserStack(UserBranch):
    def __init__(self, slot: str, config: BaseConfig) -> None:
        indices = count()
        super().__init__(slot, config, make_block=lambda: LentBlock(config, next(indices)))
        self.refinement = make_passes(config)

    def forward(self, x: Tensor, mask: Mask, cache: Cache | None = None) -> Tensor:  # type: ignore[override]
        keep_with_graph(mask, x)
        once = super().forward
        return self.refinement(once, x, mask, cache) if self.refinement else once(x, mask, cache)


def make_stack(config: BaseConfig) -> Any:
    return fill("stack", config, UserStack, Stacked)


class Network(nn.Module):
    config: Any  # a `ModelConfig`, whose fields depend on the ideas that are there
    token_shape: tuple[int, ...] = ()  # of the ids that stand for one token

    @contextmanager
    def assembling(
        self, config: BaseConfig, vocab_size: int, seed: int, again: Callable[[], Any]
    ) -> Iterator[None]:
        """Make the layers inside this context. `again` builds another like it, to try a user's parts on."""
        self.config, self.vocab_size, self.traced, self.code = config, vocab_size, Traced(), Shared()
        if needed := config.user_parts(*NETWORK_SLOTS):
            self.traced = tracing.traced(f"{type(self)} {vocab_size} {config.model_dump_json()}", again)
            # Code that counts its instances gets a copy for each model, so that every model counts from 0.
            fresh = tracing.is_throwaway() or self.traced.changes_code
            self.code.update(code.load(needed, config.user_parts(), fresh))
        build = Build(config, self.code, vocab_size, seed, self.traced)
        self.forward_pass = build.forward_pass
        with building(build), seeded(seed, "init"):
            yield
        self.initialise(seed)

    def initialise(self, seed: int) -> None:
        # A stream for each name: two variants with one seed start alike wherever they are alike,
        # which is what makes their scores worth pairing.
        theirs = _made_by_users(self)
        for name, layer in self._named_as_in_the_control():
            if isinstance(layer, PartModule):
                layer.pair_with_control(name, seed)
            if layer in theirs:
                continue
            if isinstance(layer, nn.Linear | nn.Embedding):
                nn.init.normal_(layer.weight, std=self.config.init_std, generator=stream(seed, "init", name))
                if self.config.zero_init and name.endswith(".out"):
                    nn.init.zeros_(layer.weight)
            if isinstance(layer, nn.Linear) and layer.bias is not None:
                nn.init.zeros_(layer.bias)
        self.redraw(seed, 0)

    def _named_as_in_the_control(self) -> Iterator[tuple[str, nn.Module]]:
        actual, usual = "?", ""
        for name, layer in self.named_modules():
            if isinstance(layer, LentBlock):
                actual, usual = f"{name}.block", f"stack.blocks.{layer.index}"
            yield (usual + name.removeprefix(actual) if name.startswith(actual) else name), layer

    def redraw(self, seed: int, step: int) -> None:
        """Give each layer that has `redraw_for(seed, name, step)` its random buffers for this step."""
        layers: Any = self.named_modules()
        for name, layer in layers:
            if hasattr(type(layer), "redraw_for"):
                layer.redraw_for(seed, name, step)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """A stored run has a tied weight under one of its names, which here stands for them all."""
        named = list(self.named_parameters(remove_duplicate=False))
        given = {weight: state_dict[name] for name, weight in named if name in state_dict}
        tied = {name: given[weight] for name, weight in named if weight in given and name not in state_dict}
        # Only if strict: safetensors' `load_model` is not, and counts on those names being missing.
        return super().load_state_dict(
            {**state_dict, **tied} if strict and tied else state_dict, strict, assign
        )

    def rehearse(self, ids: Tensor) -> None:
        """Call every part that training would."""
        self(ids)


def _made_by_users(model: nn.Module) -> set[nn.Module]:
    return {module for part in user_parts(model) for _, module in part.theirs()}


@contextmanager
def auxiliary_losses(model: nn.Module) -> Iterator[list[Tensor]]:
    """A list that fills with the `auxiliary_loss` that each call of a layer leaves. Scoring ignores these."""
    found: list[Tensor] = []
    learns: dict[PartModule, bool] = {}  # a stack may run a part without gradients first, and then with them

    def take(layer: Any, *_: Any) -> None:
        if has_gradient := getattr(layer.auxiliary_loss, "requires_grad", False):
            found.append(layer.auxiliary_loss)
        if isinstance(layer, PartModule) and (has_gradient or layer.inert_loss):
            learns[layer] = learns.get(layer, False) or not layer.inert_loss

    leaving = [layer for layer in model.modules() if "auxiliary_loss" in vars(layer)]
    gathered = _made_by_users(model) if leaving else set()  # by the part that holds them
    with ExitStack() as hooks:
        for layer in leaving:
            if layer not in gathered:
                hooks.enter_context(layer.register_forward_hook(take))
        yield found
    for part in (part for part, it_does in learns.items() if not it_does):
        raise part.fault(
            "leaves an auxiliary_loss with no gradient, which would teach nothing (keep the tensor itself, "
            "make it outside no_grad, and checkpoint with use_reentrant=False),"
        )


@wrap_torch_function(lambda *tensors: tensors)
def _written_out(input: Tensor, linear_weight: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(input, linear_weight), target)


linear_cross_entropy: Any = getattr(F, "linear_cross_entropy", _written_out)  # torch has it from 2.13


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
        self.heads = build_for(config).traced.heads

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
