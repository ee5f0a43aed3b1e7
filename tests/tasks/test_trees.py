from itertools import product

import networkx as nx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from archlab.tasks.parsing.trees import best_tree


def is_tree(heads):
    return heads.count(0) == 1 and nx.is_arborescence(nx.DiGraph((h, d) for d, h in enumerate(heads, 1)))


def total(scores, heads):
    return scores[range(1, len(scores)), heads].sum()


TREES = {n: [list(h) for h in product(range(n + 1), repeat=n) if is_tree(list(h))] for n in range(1, 5)}


@given(st.integers(1, 4), st.integers(0, 10**6), st.floats(-3, 3), st.booleans())
def test_it_is_the_best_of_all_trees(words, seed, root_bonus, ties):
    scores = np.random.default_rng(seed).normal(size=(words + 1, words + 1))
    scores[:, 0] += root_bonus
    scores = scores.round() if ties else scores
    heads = best_tree(scores)
    assert is_tree(heads)
    assert total(scores, heads) == pytest.approx(max(total(scores, tree) for tree in TREES[words]))


@pytest.mark.parametrize("seed", range(10))
def test_it_equals_networkx(seed):
    places = np.arange(25)
    scores = np.random.default_rng(seed).normal(size=(25, 25)) - abs(places - places[:, None])  # many cycles
    graph = nx.DiGraph()
    graph.add_weighted_edges_from(
        (h, d, scores[d, h] - 1000 * (h == 0)) for d in places[1:] for h in places if h != d
    )
    theirs = {d: h for h, d in nx.maximum_spanning_arborescence(graph).edges}
    assert best_tree(scores) == [theirs[d] for d in places[1:]]


@pytest.mark.parametrize("fill", [0.0, np.nan, -np.inf])
def test_a_long_sentence_with_useless_scores_is_still_a_tree(fill):
    assert is_tree(best_tree(np.full((1200, 1200), fill)))
