"""The code that the notebooks show is the library's, and an edit to it is trained."""

import ast
import symtable
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

import archlab
from archlab.ideas.curvature.analysis import geometry, graphs
from archlab.ideas.favor.analysis import similarity
from archlab.variant.protocols import PROTOCOLS
from helpers import TINY, shaken
from notebook_cells import NOTEBOOKS, code_cells

# Large weights and no zeros at the start, so that an edit shows within a few steps.
SHORT = TINY | {"steps": 3, "init_std": 0.3, "zero_init": False, "score_tokens": 64, "progress": False}
SHORT |= {"precision": "fp32"}


# A notebook, its variant and the library's, and an edit that a reader might make.
CASES = {
    "my-decoder": ("01", {"variant": "baseline"}, " / q.shape[-1] ** 0.5", ""),
    "my-rotary": ("01", {"variant": "baseline"}, "base=100", "base=3"),
    "my-feedback": ("02", {"variant": "favor-twin", "learning_rule": "hybrid"}, "top.grad @ B.T", "top.grad"),
    "my-penalty": ("02", {"variant": "favor-ortho"}, ".square().sum()", ".abs().sum()"),
    "my-favor": ("03", {"variant": "favor"}, ".exp() / len(omega)", ".relu() / len(omega)"),
    "my-geometric": ("04", {"variant": "geometric"}, "half.asinh()) / root", "half.asinh()) ** 2 / root"),
}


@pytest.mark.parametrize("name", CASES)
def test_shown_code_trains_as_the_librarys_does_until_it_is_edited(name, run_cells, text, capsys):
    number, library, old, new = CASES[name]
    ids = torch.arange(16)[None] % 7

    def distance_from_library():
        ours, theirs = (archlab.train(corpus=text, **x, **SHORT).model for x in ({"variant": name}, library))
        return (ours(ids) - theirs(ids)).abs().mean().item()

    run_cells(number)
    said = capsys.readouterr().out
    assert "agrees with" in said and "differs from" not in said
    unedited = distance_from_library()
    run_cells(number, old, new)
    assert capsys.readouterr().out.count("differs from") == 1
    assert unedited < 1e-3 < distance_from_library()


@pytest.mark.parametrize(("kernel", "attention"), [("GatedDelta", "delta"), ("Taylor", "taylor")])
def test_the_shown_linear_kernels_are_the_librarys_with_any_weights(kernel, attention, run_cells):
    choices = {"kernel": getattr(run_cells("03"), kernel)}, {"attention": attention}
    ours, theirs = (shaken(archlab.build(vocab_size=9, d_model=16, n_layers=1, **x)) for x in choices)
    ids = torch.arange(32)[None] % 9
    torch.testing.assert_close(ours(ids), theirs(ids), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("causal", [False, True])
def test_the_maps_give_the_attn_sim_of_the_table_however_few_tokens_they_show(causal, run_cells):
    notebook = run_cells("03")
    kernel, (q, k, _) = notebook.Favor(64, 256), similarity.gaussian_heads(1.0, 64, 128)
    maps = similarity.maps(kernel, q, k, notebook.Mask(causal), shown=24)
    measured = similarity.on_gaussians(kernel, 1.0, causal=causal)["attn_sim"]
    assert f"FAVOR+, AttnSim {measured:.3f}" in {*maps.panel} and maps.row.max() == 23


def test_a_readers_distance_has_curvature_paths_from_any_start(run_cells, text):
    run_cells("04")
    run = archlab.train("my-geometric", text, curvature_start="negative", diagnostics_every=2, **SHORT)
    paths = geometry.curvature_paths(run, torch.arange(8)[None])
    assert {0, 3} <= {*paths.step} and {*paths.start} == {"negative"} and (paths.curvature < 0).all()


def test_the_graphs_are_fitted_with_the_readers_seeds_and_distance(run_cells):
    def fitted(notebook):
        return graphs.fit_graph(graphs.tree(7), {"": 0}, notebook.fit_seeds, kernel=notebook.Curved, steps=5)

    assert [*fitted(run_cells("04", "seeds = None", "seeds = [3, 8]")).seed] == [3, 8]
    library = graphs.fit_graph(graphs.tree(7), {"": 0}, 1, steps=5).misfit[0]
    assert fitted(run_cells("04")).misfit[0] == pytest.approx(library, rel=1e-3)
    assert fitted(run_cells("04", *CASES["my-geometric"][2:])).misfit[0] != pytest.approx(library, rel=0.01)


def test_the_train_button_takes_all_the_notebooks_settings_under_its_own_controls():
    (cell,) = (cell for cell in code_cells("01") if "TrainButton(" in cell.source)
    names = {"text": "mine", "seed": 3, "settings": {"steps": 7, "batch_size": 5, "d_model": 256}}
    names |= {
        "Explorer": lambda *_, **__: SimpleNamespace(values={"d_model": 32}),
        "TrainButton": lambda f: f,
    }
    exec(cell.source, names)
    wanted = {"variant": "classic", "corpus": "mine", "seed": 3, "steps": 7, "batch_size": 5, "d_model": 32}
    assert names["button"]() == wanted


@pytest.mark.parametrize(
    ("number", "old", "new"),
    [("06", ".softmax(-1)", ".sigmoid()"), ("07", "speed=1000", "speed=10"), ("09", "F.silu", "F.gelu")],
)
def test_the_shown_code_is_the_librarys_until_it_is_edited(number, old, new, run_cells, capsys):
    run_cells(number)
    assert "agrees with the library's" in capsys.readouterr().out
    run_cells(number, old, new)
    assert "differs from the library's" in capsys.readouterr().out


def test_the_shown_verdict_is_the_librarys_for_one_rival(run_cells):
    verdict, random, seen = run_cells("05").verdict, np.random.default_rng(0), set()
    runs = pd.DataFrame({"variant": [*"aaaabbbb"], "seed": [*range(4)] * 2})
    for effect in np.linspace(-0.06, 0.06, 40):
        for margin in (0, 0.02):
            control, rival = random.normal([[0], [effect]], 0.007, (2, 4))
            seen.add(found := verdict(rival, control, margin))
            assert found == archlab.judge(runs.assign(score=[*control, *rival]), "a", margin).verdict[0]
    assert len(seen) == 4


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("rows = None", "rows = [1, 3, 8]"),
        ("steps = None\nprotocols = None", "steps = 8\nprotocols = 'standard'"),
    ],
)
def test_toy_runs_never_bear_the_name_of_a_protocol(old, new, run_cells):
    (label,) = run_cells("09", old, new).sizes
    assert label not in PROTOCOLS


def read_from_outside(scope):
    own = {x.get_name() for x in scope.get_symbols() if x.is_referenced() and x.is_global()}
    return own.union(*map(read_from_outside, scope.get_children()))


@pytest.mark.parametrize("number", NOTEBOOKS)
def test_no_cell_rebinds_a_name_that_an_earlier_cell_would_read_when_run_again(number):
    scopes = [symtable.symtable(cell.source, "cell", "exec") for cell in code_cells(number)]
    bound = [{x.get_name() for x in scope.get_symbols() if x.is_assigned()} for scope in scopes]
    for place, scope in enumerate(scopes):
        assert not (read_from_outside(scope) - bound[place]) & set().union(*bound[place + 1 :])


def changed_in_place(cell):
    """The names whose values a cell alters, such as `names` in `names.remove(x)` or `names += more`."""
    for node in ast.walk(ast.parse(cell.source)):
        method = getattr(getattr(node, "func", None), "attr", None)
        if method in ("remove", "pop", "append", "extend", "insert", "clear"):
            yield ast.unparse(node.func.value)
        elif isinstance(node, ast.AugAssign):
            yield ast.unparse(node.target)


@pytest.mark.parametrize("number", NOTEBOOKS)
def test_no_cell_alters_a_value_that_another_cell_made(number):
    for cell in code_cells(number):
        made = {
            target.id
            for node in ast.walk(ast.parse(cell.source))
            if isinstance(node, ast.Assign)
            for target in ast.walk(node.targets[0])
            if isinstance(target, ast.Name) and isinstance(target.ctx, ast.Store)
        }
        assert {*changed_in_place(cell)} <= made, cell.source
