"""Benchmarks of whole jobs: generating, sweeping, preparing a large corpus, training to a perplexity."""

import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any, TypeVar

import pandas as pd

import archlab.studies.sweeps
from archlab.bench.race import own_process, peak_mib
from archlab.bench.scale import BY_WORD, Scale
from archlab.bench.slots import PlainFeedForward
from archlab.data.corpus import load_corpus
from archlab.data.sources import SPLITS, find_source
from archlab.files import data_dir
from archlab.model.generation import Sampling, sample
from archlab.runs.train import build, train
from archlab.studies.executors import dismiss_workers

T = TypeVar("T")
# Several passes over 2M tokens overfit a 4.7M-parameter model unless it is regularised.
LONG_BY_WORD: dict[str, Any] = BY_WORD | {"dropout": 0.1, "weight_decay": 0.05}


def timed(work: Callable[..., T], *args: Any, **kwargs: Any) -> tuple[float, T]:
    began = time.perf_counter()
    result = work(*args, **kwargs)
    return time.perf_counter() - began, result


@contextmanager
def with_empty_store() -> Iterator[Callable[..., Any]]:
    """Call functions, each in a new process, over one run store that starts empty."""

    def call(*function_and_arguments: Any) -> Any:
        with own_process({"ARCHLAB_RUNS": store, "ARCHLAB_DATA": str(data_dir())}) as pool:
            return pool.submit(*function_and_arguments).result()

    with tempfile.TemporaryDirectory() as store:
        yield call


def generate(scale: Scale) -> pd.DataFrame:
    """Sampling 512 tokens with and without the cache: from baseline, with a user's part, and further."""
    rows, n = [], scale.steps(512)
    for own, context, stride in (
        (False, n, 1),
        (True, n, 1),
        (False, n // 4, 1),
        (False, n // 4, -(-n // 16)),
    ):
        part: Any = {"feed_forward": PlainFeedForward} if own else {}
        model = build("baseline", vocab_size=65, max_seq_len=context, zero_init=False, **part)
        seconds: dict[bool, list[float]] = {True: [], False: []}
        texts = set()
        for cache in [True, False] * scale.seeds:
            asked = Sampling.read({"max_new_tokens": n, "stride": stride, "cache": cache})
            elapsed, text = timed(tuple, sample(model, [0], asked))
            seconds[cache].append(elapsed)
            texts.add(text)
        cached, uncached = median(seconds[True]), median(seconds[False])
        rows.append((own, context, stride, uncached, cached, uncached / cached, len(texts) == 1))
    names = ["own_part", "max_seq_len", "stride", "uncached_s", "cached_s", "speedup", "same_text"]
    return pd.DataFrame(rows, columns=names)


def _sweep_twice(corpus: str, steps: int, workers: int | None) -> list[float]:
    runs = [{"seed": seed} for seed in range(10)]
    try:
        return [
            timed(archlab.studies.sweeps.sweep, runs, corpus, steps=steps, workers=workers)[0] for _ in "12"
        ]
    finally:
        dismiss_workers()


def sweep(scale: Scale) -> pd.DataFrame:
    """Ten runs of baseline from an empty store, in series and on local workers, whose start-up counts."""
    rows = []
    for mode in ("series", "parallel", "parallel", "series")[: 2 if scale.seeds == 1 else 4]:
        with with_empty_store() as call:
            rows.append(
                (
                    mode,
                    *call(_sweep_twice, scale.characters, scale.steps(200), 1 if mode == "series" else None),
                )
            )
    table = pd.DataFrame(rows, columns=["mode", "seconds", "repeated_call_s"])
    return table.assign(speedup=table[table["mode"] == "series"].seconds.mean() / table.seconds)


def _prepare(folder: Path) -> dict[str, float]:
    seconds, corpus = timed(load_corpus, folder, "word")
    return {"train_tokens": len(corpus.train), "prepare_s": seconds, "prepare_mib": peak_mib()}


def _train(folder: Path, steps: int) -> dict[str, float]:
    train("baseline", folder, progress=False, device="cpu", steps=steps, **BY_WORD)
    return {"training_mib": peak_mib()}


def scaling(scale: Scale) -> pd.DataFrame:
    """Preparing a corpus by word and training on it, as its training text is repeated ten times."""
    source, rows = find_source(scale.words), []
    for copies in (1, 10) * scale.seeds:
        with tempfile.TemporaryDirectory() as folder, with_empty_store() as call:
            for split in SPLITS:
                text = "".join(source.text(split)) * (copies if split == "train" else 1)
                Path(folder, f"{split}.txt").write_text(text, "utf-8")
            prepared = call(_prepare, Path(folder))
            rows.append({"copies": copies} | prepared | call(_train, Path(folder), scale.steps(30)))
    table = pd.DataFrame(rows).groupby(["copies", "train_tokens"], as_index=False).median()
    return table.assign(
        time_ratio=table.prepare_s / table.prepare_s[0],
        memory_ratio=table.training_mib / table.training_mib[0],
    )


def _train_by_word(corpus: str, steps: int) -> dict[str, Any]:
    seconds, run = timed(train, "baseline", corpus, steps=steps, **LONG_BY_WORD)
    scores = {"valid_perplexity": run.perplexity, "test_perplexity": run.evaluate("test")["perplexity"]}
    return {"precision": run.settings["precision"], "steps": run.step, "minutes": seconds / 60} | scores


def perplexity(scale: Scale) -> pd.DataFrame:
    """A 2-layer baseline by word, timed from raw text to its validation score."""
    with with_empty_store() as call:
        return pd.DataFrame([call(_train_by_word, scale.words, scale.steps(3000))])
