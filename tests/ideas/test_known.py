"""The gallery of known results, and the record that is measured on it."""

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from scipy import stats

import archlab
from archlab.ideas.known import IDEA, parts
from archlab.ideas.known.analysis import plots
from archlab.ideas.known.analysis.results import RESULTS, choose, effect, scored, summary
from archlab.studies.record import records
from helpers import ROOT, SMALL, TINY, python, resolve


def test_every_row_differs_from_its_control_and_every_variant_has_a_row():
    assert len(RESULTS) >= 14 and all(resolve(x.variant, {}) != resolve(x.control, {}) for x in RESULTS)
    assert {name for x in RESULTS for name in (x.variant, x.control)} == {"baseline", *IDEA.gallery}


@pytest.mark.parametrize("name", IDEA.gallery)
def test_a_variant_keeps_the_baselines_recipe_in_all_but_its_change(name):
    ours, usual = (resolve(variant, {}).model_dump() for variant in (name, "baseline"))
    assert {key for key in usual if ours[key] != usual[key]} <= {*IDEA.gallery[name], "parts", "layer"}


def test_swiglu_has_the_baselines_parameters():
    ours, usual = (archlab.build(name, vocab_size=9, d_model=96) for name in ("known-swiglu", "baseline"))
    assert sum(map(torch.numel, ours.parameters())) == pytest.approx(
        sum(map(torch.numel, usual.parameters())), rel=0.002
    )


def test_linear_attention_is_its_recurrence():
    q, k, v = torch.randn(3, 2, 2, 6, 4, generator=torch.Generator().manual_seed(0))
    keys = 1 + F.elu(k)
    state = (keys[..., None] * v[..., None, :]).cumsum(2)
    expected = ((1 + F.elu(q))[..., None] * state).sum(-2) / ((1 + F.elu(q)) * keys.cumsum(2)).sum(-1, True)
    torch.testing.assert_close(parts.LinearAttention()(q, k, v, torch.ones(6, 6).triu(1).bool()), expected)


def test_multi_query_heads_share_one_key_and_one_value():
    layer = archlab.build("known-multi-query", vocab_size=9, **SMALL).stack.blocks[0].attention.own
    q, k, v = layer.heads(torch.randn(1, 5, SMALL["d_model"]))
    assert (
        torch.equal(k[:, 0], k[:, 1]) and torch.equal(v[:, 0], v[:, 1]) and not torch.equal(q[:, 0], q[:, 1])
    )


def test_signum_steps_by_the_sign_of_its_momentum():
    weight = torch.zeros(2, requires_grad=True)
    optimizer = parts.Signum([{"params": [weight], "weight_decay": 0.0}], lr=0.5)
    for gradient in ([10.0, -1.0], [-1.0, 3.0]):
        weight.grad = torch.tensor(gradient)
        optimizer.step()
    assert weight.tolist() == [-1.0, 0.0]


def test_a_stored_run_opens_in_a_new_process_with_no_code_given(text):
    run = archlab.train("known-swiglu", text, **TINY)
    written = run.generate("the", 5)
    code = f"import archlab; assert archlab.load_run({run.id!r}).generate('the', 5) == {written!r}"
    assert python(code).wait() == 0


def test_a_user_may_take_a_gallery_name():
    archlab.register("known-gelu", activation="relu2")
    assert resolve("known-gelu", {}).activation == "relu2" and archlab.variants().count("known-gelu") == 1


def test_a_change_that_the_baseline_has_is_measured_by_taking_it_away(text):
    quick = TINY | {
        "corpus": text,
        "seeds": 3,
        "tune": False,
        "audit": False,
        "workers": 1,
        "progress": False,
    }
    quick |= {"lr": 1e-3, "margin": 0}
    assert RESULTS[0].pair == ("baseline", "known-adamw")
    study = archlab.compare(RESULTS[0].pair, **quick)
    row, without = effect(RESULTS[0], study, "toy"), study.table.iloc[1]
    assert (row["ci_low"], row["measured"]) == (-without.ci_high, -without.difference)
    assert {row["verdict"], without.verdict} == {"better", "worse"}


def test_rows_are_chosen_by_number():
    assert choose(None) == [*RESULTS] and choose(2) == choose([2]) == [RESULTS[2]]
    with pytest.raises(archlab.ArchlabError, match="so there is no -1"):
        choose([0, -1])


def test_the_summary_counts_signs_only_where_they_are_clear():
    table = pd.DataFrame(
        {"published": [-0.05, -0.02, 0.005, 0.1], "measured": [-0.2, 0.001, -0.01, 0.08], "change": [*"abcd"]}
    ).assign(
        kind=["better", "better", "same", "worse"], protocol="screen", corpus="x", ci_low=-0.3, ci_high=0.3
    )
    table["verdict"] = ["better", "equivalent", "better", "worse"]
    assert [*scored(table).agrees] == [False, False, False, True]  # too far, the wrong sign, a false alarm
    found = summary(table).iloc[0]
    assert (found.rows, found.signed, found.right_sign, found.near) == (4, 3, 2, 3)
    assert found.rank_correlation == pytest.approx(stats.spearmanr(table.published, table.measured)[0])
    assert len(plots.agreement(table).axes) == 1


def test_the_record_that_goes_with_verdicts_is_that_of_the_committed_table():
    table = pd.read_csv(ROOT / "figures" / "reference" / "09_known_results" / "agreement.csv")
    assert records() == summary(table).set_index("protocol").to_dict("index")
    published = {x.change: (x.published, x.kind) for x in RESULTS}
    assert all(published[x.change] == (x.published, x.kind) for x in table.itertuples())
