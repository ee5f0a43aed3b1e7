import math

import networkx as nx
import pandas as pd
import pytest
import torch

import archlab
from archlab.diagnostics.measures import repetition
from archlab.ideas.curvature.analysis import graphs
from archlab.ideas.curvature.analysis.geometry import curvature_edits, head_geometry, kind
from helpers import SMALL, same_weights, shaken

IDS = torch.arange(24).view(2, 12) % 20


def test_graph_distances_equal_networkxs():
    for ours, graph in ((graphs.tree(15), nx.balanced_tree(2, 3)), (graphs.cycle(9), nx.cycle_graph(9))):
        assert (ours.numpy() == nx.floyd_warshall_numpy(graph)).all()


def test_curvature_takes_the_sign_of_a_known_geometry():
    tree, ring = (graphs.fit_graph(g, {"zero": 0}, 2, steps=250) for g in (graphs.tree(31), graphs.cycle(32)))
    assert tree.effective_curvature.max() < -1 and ring.effective_curvature.min() > 1


def test_kinds_and_the_habits_of_uniform_attention():
    assert "".join(kind(pd.Series([-0.11, -0.1, 0, 0.1, 0.11])).str[0]) == "hEEEs"
    table = head_geometry(archlab.build("geometric", vocab_size=20, distance_temperature=1e9, **SMALL), IDS)
    assert list(table.look_back) == pytest.approx([11 / 4] * 4)
    assert list(table.entropy) == pytest.approx([math.lgamma(13) / 12] * 4)


def test_edits_equal_editing_by_hand_and_leave_the_model_alone():
    model, twin = (shaken(archlab.build("geometric", vocab_size=20, **SMALL)) for _ in "ab")
    table = curvature_edits(model, IDS, IDS.flip(1)).set_index(["edit", "layer", "head"]).sort_index()
    assert same_weights(model, twin) and len(table) == 10
    twin.stack.blocks[1].attention.kernel.own.rho.data[0] *= -1
    change = twin.loss(IDS, IDS.flip(1)) - model.loss(IDS, IDS.flip(1))
    assert abs(change) > 1e-4 and table.loss_change["flipped", 1, 0] == pytest.approx(change.item(), abs=1e-5)


def test_repetition():
    assert repetition([1, 2, 2, 2, 1, 2], 2) == {
        "top_share": 4 / 6,
        "longest_run": 3,
        "distinct_ngrams": 3 / 5,
    }
