import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import archlab
from archlab.diagnostics.measures import recall_by_distance
from archlab.tasks.generated import IGNORED, Generated, kendall_tau, recall_examples, sorting_examples
from helpers import TINY, rng

words = Generated("any").tokenizer.state.__getitem__


@given(st.integers(1, 8), st.integers(0, 20), st.integers(0, 99))
def test_each_query_is_answered_by_its_earlier_value(pairs, spare, seed):
    for inputs, targets in zip(*recall_examples(3, 3 * pairs + spare, pairs, rng(seed)), strict=True):
        stored = dict(inputs[: 2 * pairs].view(-1, 2).tolist())
        asked = {int(key): int(value) for key, value in zip(inputs, targets, strict=True) if value != IGNORED}
        assert asked == stored and len(stored) == pairs and (targets[: 2 * pairs] == IGNORED).all()


@given(st.integers(2, 64), st.integers(0, 99))
def test_targets_are_ranks(items, seed):
    for row in zip(*sorting_examples(2, items, rng(seed)), strict=True):
        values, ranks = ([int(words(i)[1:]) for i in part] for part in row)
        assert ranks == [sorted(values).index(value) for value in values] and len(set(ranks)) == items


def test_kendalls_tau_equals_scipys_with_ties():
    a, b = torch.randint(5, (2, 20, 9), generator=rng(0))
    wanted = [stats.kendalltau(x, y).statistic for x, y in zip(a, b, strict=True)]
    assert kendall_tau(a, b).tolist() == pytest.approx(wanted, abs=1e-6)


def test_sorting_is_learned_with_no_positions_and_compared():
    settings = TINY | {"task": "sort", "sort_items": 4, "steps": 80, "batch_size": 32, "n_layers": 1}
    study = archlab.compare(
        {"a": {"positions": "none"}, "b": {"lr": 1e-9}}, seeds=2, tune=False, workers=1, **settings
    )
    scores = study.runs.groupby("variant")[["kendall_tau", "exact_match"]].mean()
    assert scores.kendall_tau.a > 0.7 and scores.exact_match.a > 0.1 > scores.exact_match.b


def test_recall_by_distance_adds_up_to_the_score():
    run = archlab.train(task="recall", recall_pairs=1, **TINY | {"steps": 60, "batch_size": 32})
    table, scores = recall_by_distance(run, "test", 4), archlab.load_run(run.id).evaluate("test")
    assert table.queries.sum() == scores["tokens"] == 512 and scores["accuracy"] > 0.1
    assert (table.accuracy * table.queries).sum() / 512 == pytest.approx(scores["accuracy"])


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"task": "sort", "corpus": "notes.txt"}, "no corpus"),
        ({"task": "recall", "tokenizer": "word"}, "no tokenizer"),
        ({"task": "sort", "causal": True}, "causal=False"),
        ({"task": "recall", "recall_pairs": 30}, "more than max_seq_len"),
    ],
)
def test_mistakes(settings, cause):
    with pytest.raises(archlab.ArchlabError, match=cause):
        archlab.train(**settings)
