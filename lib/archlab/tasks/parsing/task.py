"""Dependency parsing as a task for the training loop."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from archlab.model.copying import evaluating
from archlab.seeding import stream
from archlab.tasks.parsing.lexicon import Lexicon, Trees, relation
from archlab.tasks.parsing.network import PADDING, Parser
from archlab.tasks.parsing.treebank import Treebank
from archlab.tasks.parsing.trees import best_tree
from archlab.training.config import IGNORED, TrainingConfig
from archlab.training.fast import computing

_SCORING_TOKENS = 2048


def _packed(lengths: np.ndarray, order: np.ndarray, tokens: int) -> Iterator[np.ndarray]:
    """`order`, sorted by length and cut into groups of at most `tokens`, padding and roots included."""
    order, start = order[np.argsort(lengths[order], kind="stable")], 0
    for stop, sentence in enumerate(order):
        if stop > start and (stop + 1 - start) * (lengths[sentence] + 1) > tokens:
            yield order[start:stop]
            start = stop
    yield order[start:]


def _padded(trees: Trees, group: np.ndarray, root: int) -> tuple[Tensor, ...]:
    """ids [B, T, fields], heads [B, T] and labels [B, T]. Position 0 is the root, and is not scored."""
    places = np.arange(trees.lengths[group].max() + 1)
    real = (places > 0) & (places <= trees.lengths[group, None])
    words = np.where(real, trees.starts[group, None] + places - 1, 0)
    ids = np.where(real[..., None], trees.ids[words], PADDING)
    ids[:, 0] = root
    targets = (np.where(real, column[words], IGNORED) for column in (trees.heads, trees.labels))
    return tuple(torch.from_numpy(part).long() for part in (ids, *targets))


def _nats(model: Any, arcs: Tensor, vectors: Tensor, heads: Tensor, labels: Tensor) -> Tensor:
    """Summed over words: of the true head, and of the true label given that head."""
    pairs = (arcs, heads), (model.labels(vectors, heads.clamp_min(0)), labels)
    return torch.stack(
        [F.cross_entropy(x.flatten(0, 1), y.flatten(), reduction="sum") for x, y in pairs]
    ).sum()


@torch.no_grad()
def predict(model: Parser, lexicon: Lexicon, trees: Trees) -> tuple[np.ndarray, np.ndarray, float]:
    """Each word's head in the best tree with one root, its label as text, and the loss a word."""
    device, nats = next(model.parameters()).device, 0.0
    heads, labels = np.zeros_like(trees.heads), np.zeros_like(trees.heads)
    # Row 0 is for ordinary arcs and row 1 for the root's: each may take only labels that it has had.
    unseen = np.array(
        [~np.isin(lexicon.labels, lexicon.state[kind]) for kind in ("arc_labels", "root_labels")]
    )
    with evaluating(model), computing(device):
        for group in _packed(trees.lengths, np.arange(len(trees.lengths)), _SCORING_TOKENS):
            ids, *gold = (part.to(device) for part in _padded(trees, group, lexicon.root))
            arcs, vectors = model.arcs(ids)
            nats += float(_nats(model, arcs, vectors, *gold))
            chosen = np.zeros(ids.shape[:2], int)
            for row, scores, n in zip(chosen, arcs.cpu().numpy(), trees.lengths[group], strict=True):
                row[1 : n + 1] = best_tree(scores[: n + 1, : n + 1])
            scores = model.labels(vectors, torch.from_numpy(chosen).to(device)).cpu().numpy()
            named = np.where(unseen[(chosen == 0).astype(int)], -np.inf, scores).argmax(-1)
            for row, (start, n) in enumerate(zip(trees.starts[group], trees.lengths[group], strict=True)):
                heads[start : start + n], labels[start : start + n] = (
                    chosen[row, 1 : n + 1],
                    named[row, 1 : n + 1],
                )
    return heads, np.array(lexicon.labels)[labels], nats / len(heads)


def attachment(gold: Trees, heads: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """UAS and LAS in percent, as the CoNLL 2018 scorer has them, and again without punctuation."""
    attached = heads == gold.heads
    right = {"uas": attached, "las": attached & (np.array([*map(relation, labels)]) == gold.relations)}
    scores = {name: 100 * float(hits.mean()) for name, hits in right.items()}
    words = ~gold.punctuation
    return scores | {
        f"{name}_no_punct": 100 * float(hits[words].sum() / max(1, words.sum()))
        for name, hits in right.items()
    }


def score_trees(model: Parser, lexicon: Lexicon, gold: Trees) -> dict[str, float]:
    heads, labels, loss = predict(model, lexicon, gold)
    counts = {"tokens": len(heads), "sentences": len(gold.lengths), "shared_sentences": gold.shared}
    return {"loss": loss} | attachment(gold, heads, labels) | counts | {"gold_tags": lexicon.tags}


class ParsingTask:
    """A batch is sentences of about one length, with up to batch_size × max_seq_len tokens in all."""

    def __init__(self, treebank: Treebank, settings: TrainingConfig) -> None:
        self.treebank, self.settings = treebank, settings
        self._epoch = (0, self._shuffled(0))
        self.batches_per_epoch = len(self._epoch[1])

    def _shuffled(self, epoch: int) -> list[np.ndarray]:
        """Only sentences of equal length trade places, so every epoch has the same number of batches."""
        lengths, generator = (
            self.treebank.trees("train").lengths,
            stream(self.settings.seed, "batches", epoch),
        )
        order = torch.randperm(len(lengths), generator=generator).numpy()
        groups = list(_packed(lengths, order, self.settings.batch_size * self.settings.max_seq_len))
        return [groups[i] for i in torch.randperm(len(groups), generator=generator)]

    def batch(self, index: int) -> tuple[Tensor, ...]:
        epoch, place = divmod(index, self.batches_per_epoch)
        if epoch != self._epoch[0]:
            self._epoch = (epoch, self._shuffled(epoch))
        return _padded(self.treebank.trees("train"), self._epoch[1][place], self.treebank.tokenizer.root)

    def loss(self, model: Any, batch: tuple[Tensor, ...]) -> Tensor:
        ids, heads, labels = batch
        arcs, vectors = model.arcs(ids)
        return _nats(model, arcs, vectors, heads, labels) / (heads != IGNORED).sum()

    def score(self, model: Any, split: str, limit: int | None = None) -> dict[str, float]:
        """On the whole split, which is small enough to need no `limit`."""
        scores = score_trees(model, self.treebank.tokenizer, self.treebank.trees(split))
        return scores | ({"left_out_sentences": n} if (n := self.treebank.left_out(split)) else {})
