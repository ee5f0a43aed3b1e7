"""Sampling from a language model."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import torch
from pydantic import Field
from torch import Tensor

from archlab.errors import ArchlabError
from archlab.models.cache import Cache
from archlab.models.modes import evaluating
from archlab.options import Options
from archlab.seeding import stream


class Codec(Protocol):
    def encode(self, text: str) -> Any: ...
    def decode(self, ids: Sequence[int]) -> str: ...


class Sampling(Options):
    max_new_tokens: int = Field(200, ge=0, description="How many tokens to add, at most.")
    temperature: float = Field(1.0, ge=0, description="Divides the logits; 0 is greedy.")
    top_k: int | None = Field(None, ge=1, description="Keep only the k likeliest tokens.")
    top_p: float = Field(1.0, gt=0, le=1, description="Keep the likeliest tokens whose mass reaches p.")
    seed: int = Field(0, ge=0, description="The same seed gives the same text.")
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


@torch.inference_mode()
def sample(model: Any, prompt: Sequence[int], sampling: Sampling) -> Iterator[int]:
    """Yield new tokens, each conditioned on the last max_seq_len before it."""
    ids, window = list(prompt), model.config.max_seq_len
    generator, device = stream(sampling.seed, "sampling"), next(model.parameters()).device
    cache = Cache() if sampling.cache and model.can_cache else None
    with evaluating(model):
        for _ in range(sampling.max_new_tokens):
            if len(ids) > window:
                # Once the window slides, stored keys remember tokens that have left it.
                cache = None
            fresh = torch.tensor([ids[cache.length :] if cache else ids[-window:]])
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
    known = len(codec.decode(ids))
    for token in sample(model, list(ids), sampling):
        ids.append(token)
        text = codec.decode(ids)[known:] if stops else ""
        if found := [text.index(string) for string in stops if string in text]:
            return text[: min(found)]
    return codec.decode(ids)[known:]
