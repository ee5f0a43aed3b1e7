"""Sampling from a language model."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import torch
from pydantic import Field
from torch import Tensor

from archlab.errors import ArchlabError
from archlab.model.copying import evaluating, private_copy
from archlab.model.forward_pass import Cache
from archlab.model.parts import user_parts
from archlab.options import Options
from archlab.seeding import seeded, stream

AGREES = 1e-4  # the gap between cached and plain logits, over their spread, that rounding explains
_MOST_TOKENS = 10**7


class Codec(Protocol):
    def encode(self, text: str) -> Any: ...
    def decode(self, ids: Sequence[int]) -> str: ...


class Sampling(Options):
    max_new_tokens: int = Field(200, ge=0, description="How many tokens to add, at most.")
    temperature: float = Field(1.0, ge=0, description="Divides the logits; 0 is greedy.")
    top_k: int | None = Field(None, ge=1, description="Keep only the k likeliest tokens.")
    top_p: float = Field(1.0, gt=0, le=1, description="Keep the likeliest tokens whose mass reaches p.")
    seed: int = Field(0, ge=0, description="The same seed gives the same text.")
    stride: int = Field(
        1, ge=1, description="Tokens dropped at once from a full window. More than 1 keeps the cache of use."
    )
    cache: bool = Field(True, description="Reuse keys and values. The text is the same either way.")


def next_token_odds(logits: Tensor, sampling: Sampling) -> Tensor:
    """[V] -> [V] probabilities after temperature, top-k and top-p, in that order."""
    logits = logits.cpu().double()
    if sampling.temperature == 0:
        return torch.zeros_like(logits).index_fill_(0, logits.argmax(), 1.0)
    odds = ((logits - logits.max()) / sampling.temperature).softmax(-1)
    if sampling.top_k is None and sampling.top_p == 1:
        return odds
    ranked, tokens = odds.topk(min(sampling.top_k or len(odds), len(odds)))
    # Judged by the mass before a token, so the one that crosses p is kept.
    ranked = ranked * (ranked.cumsum(0) - ranked < sampling.top_p * ranked.sum())
    return torch.zeros_like(odds).index_copy_(0, tokens, ranked / ranked.sum())


@torch.no_grad()
def cache_gap(model: Any, prompt: int, length: int) -> float:
    """How far the logits of a prompt and then a token at a time are from one pass's, over their spread."""
    device = next(model.parameters()).device
    ids = torch.randint(model.vocab_size, (1, length), generator=stream("cache")).to(device)
    cuts, cache = list(range(max(1, prompt), length + 1)), Cache()
    try:
        # On copies, since a user's part may learn from any call.
        whole, stepped = (private_copy(model).eval() for _ in range(2))
        with seeded("cache", device=device, libraries=True):
            plain = whole(ids)[0, cuts[0] - 1 :]
            cached = torch.stack([stepped.next_logits(x, cache) for x in ids.tensor_split(cuts[:-1], 1)])
    except (ArchlabError, RuntimeError):
        return math.inf
    return float(((plain - cached).abs().max() / plain.std().clamp_min(1e-30)).nan_to_num(math.inf))


def _can_cache(model: Any, prompt: int, length: int) -> bool:
    """A user's part may need its earlier inputs without saying so, so each place to come is tried."""
    untried = any(part.part.slot != "loss" for part in user_parts(model))
    return bool(model.can_cache) and (not untried or cache_gap(model, prompt, length) <= AGREES)


@torch.inference_mode()
def sample(model: Any, prompt: Sequence[int], sampling: Sampling) -> Iterator[int]:
    """Yield new tokens. Each sees the last max_seq_len before it, or up to `stride` - 1 fewer."""
    ids, window = list(prompt), model.config.max_seq_len
    if sampling.stride > window:
        raise ArchlabError(f"stride={sampling.stride} is more than the window of {window} tokens")
    generator, device = stream(sampling.seed, "sampling"), next(model.parameters()).device
    of_use = sampling.cache and (len(ids) < window or sampling.stride > 1)
    last = len(ids) + sampling.max_new_tokens
    first = len(ids) if last <= window else min(len(ids), window - sampling.stride + 1)
    caching = of_use and _can_cache(model, first, min(last, window))
    start, cache = max(0, len(ids) - window), Cache() if caching else None
    with evaluating(model):
        for _ in range(sampling.max_new_tokens):
            if len(ids) - start > window:
                # Stored keys remember the tokens that leave, so the window that is left is read afresh.
                start, cache = start + sampling.stride, Cache() if caching else None
            fresh = torch.tensor([ids[start + (cache.length if cache else 0) :]])
            logits = model.next_logits(fresh.to(device), cache)
            if not logits.isfinite().all():
                raise ArchlabError("the model's logits are not finite, so there is nothing to sample")
            ids.append(int(torch.multinomial(next_token_odds(logits, sampling), 1, generator=generator)))
            yield ids[-1]


def continue_text(
    model: Any, codec: Codec, prompt: str, sampling: Sampling, stop: str | Sequence[str] = ()
) -> str:
    """What follows `prompt`, up to the first stop string. An empty prompt stands for a line's start."""
    stops = [stop] if isinstance(stop, str) else list(stop or ())
    if not all(isinstance(text, str) for text in (prompt, *stops)) or "" in stops:
        raise ArchlabError("the prompt and stop strings must be text, and a stop string cannot be empty")
    try:
        ids = codec.encode(prompt).tolist() or codec.encode("\n").tolist()
    except (UnicodeError, TypeError):
        raise ArchlabError("the prompt is not valid Unicode text") from None
    if sampling.max_new_tokens > _MOST_TOKENS and not stops:
        raise ArchlabError(f"max_new_tokens={sampling.max_new_tokens:,}: the limit is {_MOST_TOKENS:,}")
    known = len(codec.decode(ids))
    for token in sample(model, list(ids), sampling):
        ids.append(token)
        text = codec.decode(ids)[known:] if stops else ""
        if found := [text.index(string) for string in stops if string in text]:
            return text[: min(found)]
    text = codec.decode(ids)[known:]
    # The limit may fall between the bytes of one character.
    return text.rstrip("\ufffd") if getattr(codec, "splits_characters", False) else text
