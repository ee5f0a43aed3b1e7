"""Every value of an option, and every combination of pieces."""

import json
import warnings

import pandas as pd
import pytest
import torch.nn.functional as F

import archlab
from archlab import ArchlabError
from archlab.cli import main
from archlab.studies.ablation import _by_pieces
from helpers import TINY, flags, resolve
from null_ideas import FeedForward

QUICK = TINY | {
    "precision": "fp32",
    "seeds": 2,
    "workers": 1,
    "audit": False,
    "progress": False,
    "tune": False,
}


def leaky(x, slope=0.0):
    return F.leaky_relu(x, slope)


@pytest.mark.usefixtures("shared_store")
def test_each_value_is_trained_on_the_same_seeds_and_judged(text, tmp_path, only_svg):
    archlab.register("leaky", activation=leaky)
    found = archlab.ablate("leaky", {"slope": [0.0, 0.5, 1.0]}, text, **QUICK)
    table = found.table.set_index("variant")
    assert "slope" not in found.study.table and found.study.table.verdict.equals(found.table.verdict)
    assert list(table.slope) == ["0.0", "0.5", "1.0", ""] and table.verdict["baseline"] == "control"
    assert table.difference["slope=0.0"] == pytest.approx(0, abs=1e-6)
    runs = [archlab.train("leaky", text, slope=0.5, seed=s, precision="fp32", **TINY) for s in range(2)]
    assert table["mean"]["slope=0.5"] == pytest.approx(sum(run.val_loss for run in runs) / 2)
    assert list(table.behind_best.fillna(0)) == pytest.approx(list(table["mean"] - table["mean"].min()))
    found.confirm().export(tmp_path / "paper")
    assert "behind_best" in pd.read_csv(tmp_path / "paper" / "table.csv")
    assert "the best" in (tmp_path / "paper" / "verdicts.svg").read_text("utf-8")
    assert "slope=0.5" in repr(found)


@pytest.mark.usefixtures("shared_store")
def test_a_variant_comes_apart_into_its_parts_and_settings(text):
    archlab.register("three", activation=leaky, slope=0.5, norm="layer", dropout=0.1)
    found = archlab.ablate("three", corpus=text, **QUICK)
    assert len(found.table) == 8 and set(found.factors) == {"activation", "norm", "dropout"}
    whole = found.table.query("activation == 'on' and norm == 'on' and dropout == 'on'").variant.item()
    runs = found.study.runs.query("seed == 0").set_index("variant").run_id
    for label, name in ((whole, "three"), ("baseline", "baseline"), ("norm", "known-layer-norm")):
        assert runs[label] == archlab.train(name, text, precision="fp32", **TINY).id


@pytest.mark.usefixtures("shared_store")
def test_variants_combine_and_a_null_piece_adds_nothing(text):
    archlab.register("null", feed_forward=FeedForward)
    table = archlab.ablate(["null", "known-adamw"], corpus=text, **QUICK).table.set_index("variant")
    assert table["mean"]["null + known-adamw"] == pytest.approx(table["mean"]["known-adamw"], abs=1e-4)
    assert abs(table.difference["known-adamw"]) > 0.005


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["known-gelu"], "this has 1 .activation."),
        ([["known-gelu", "known-elu"]], "two of them set activation"),
        (["baseline", {"dropuot": [0, 0.1]}], "did you mean 'dropout'"),
        ([["baseline", "classic"], {"dropout": [0, 0.1]}], "one variant"),
        ([3], "unknown variant"),
        ([{"known-gelu": {"dropout": 0.5}, "classic": {}}], "by name"),
    ],
)
def test_a_mistake_is_refused(arguments, words):
    with pytest.raises(ArchlabError, match=words):
        archlab.ablate(*arguments, **QUICK)


@pytest.mark.usefixtures("shared_store")
def test_the_shell_ablates(text, capsys):
    common = [*flags(TINY | {"corpus": text, "seeds": 2, "workers": 1}), "--no-audit", "--no-tune"]
    main(["ablate", "baseline", "--vary", "activation=relu,gelu", "--json", *common])
    rows = json.loads(capsys.readouterr().out)["table"]
    assert [(row["activation"], row["verdict"] == "control") for row in rows] == [
        ("relu", True),
        ("gelu", False),
    ]
    main(["ablate", "known-gelu", "known-alibi", *common])
    assert "known-gelu + known-alibi" in capsys.readouterr().out


def test_two_variants_that_take_one_option_do_not_pass_it_to_each_other():
    def loss(logits, targets, slope=2.0):
        return slope * F.cross_entropy(logits.mT, targets)

    archlab.register("a", activation=leaky, slope=0.5)
    archlab.register("b", loss=loss)
    with pytest.raises(ArchlabError, match="both take the option slope"):
        archlab.ablate(["a", "b"], **QUICK)


@pytest.mark.parametrize("variant", ["poh-refine", "favor-local", "okadfa", ["favor", "known-swiglu"]])
def test_a_built_in_idea_has_only_cases_that_mean_something(variant):
    cases = _by_pieces(variant, {}, tuned=True)
    with warnings.catch_warnings(action="error"):
        found = [resolve(spec.pop("variant"), spec) for spec, _ in cases.values()]
    assert len(set(found)) == len(found) > 2 and not any("lr" in spec for spec, _ in cases.values())
