"""Input far past any limit is refused in one short line."""

import functools
import itertools
import json

import pytest

import archlab
from archlab.files import read_json
from archlab.model.generation import Sampling
from archlab.variant.settings import Settings
from archlab.workbook import saved_figures
from archlab.workbook.runner import parse_value
from helpers import TINY


def refusal(call, *arguments, **keywords):
    with pytest.raises(archlab.ArchlabError) as caught:
        call(*arguments, **keywords)
    assert len(str(caught.value)) < 1000
    return str(caught.value)


@pytest.mark.parametrize("options", [Settings, Sampling])
def test_no_setting_takes_a_number_that_torch_cannot_hold(options):
    for name, value in itertools.product(options.model_fields, (10**200, -(10**200), 10**5000, 1e300)):
        assert name in refusal(options.read, {name: value})


def test_the_limit_is_the_same_from_the_shell_and_leaves_room_for_seeds():
    assert "should be less than 9.2e+18" in refusal(Settings.read, {"d_model": str(2**63)})
    read = Settings.read({"seed": 2**128 - 1, "eval_tokens": 2**63 - 1, "grad_clip": 1e30})
    assert (read.seed, read.eval_tokens, read.grad_clip) == (2**128 - 1, 2**63 - 1, 1e30)


def test_seeds_are_read_no_further_than_their_limit():
    endless = itertools.count()
    for seeds in (10**30, 10**5000, range(10**9), range(10**30), endless, [0, 10**5000]):
        assert "seeds" in refusal(archlab.compare, ["baseline", "classic"], seeds=seeds, protocol=None)
    assert next(endless) == 10_001


def test_other_arguments_are_refused_too(text):
    size = TINY | {"steps": 2, "workers": 1}
    study = archlab.compare(["baseline", "classic"], text, 2, tune=False, audit=False, **size)
    assert "vocab_size" in refusal(archlab.build, vocab_size=10**400)
    assert "steps=" in refusal(study.report_card, steps=10**18)
    assert "unknown variant" in refusal(archlab.panel, map(str, itertools.count()))
    for call in (archlab.load_study, archlab.load_run, study.export, study.runs_of("classic")[0].export):
        assert "path" in refusal(call, 10**5000)
    assert "value=" in refusal(study.knock_out, "classic", value=10**200)
    assert "length" in refusal(study.runs_of("classic")[0].evaluate, length=10**5000)


@pytest.mark.parametrize(
    "name", ["size", "equal", "baseline", "score_length", "layers", "grid", "ladder", "runs", "flops"]
)
def test_no_argument_of_a_study_gives_a_raw_error(name):
    for value in (10**5000, functools.reduce(lambda inner, _: [inner], range(5000), [])):
        given = {"steps": [1, value]} if name in ("grid", "ladder") else value
        assert refusal(archlab.compare, ["baseline", "classic"], protocol=None, **{name: given})


def test_variants_and_runs_are_read_no_further_than_their_limit():
    assert "at most 100,000" in refusal(archlab.sweep, itertools.repeat({}))
    assert "at most 100,000" in refusal(archlab.compare, itertools.repeat("baseline"))
    assert "no text" in refusal(archlab.compare, {"baseline": {}, "a\udc80": {}}, protocol=None)


@pytest.mark.parametrize("depth", [101, 900, 200_000])
def test_deep_json_is_damage(text, tmp_path, depth):
    deep = "[" * depth + "]" * depth
    run = archlab.train(corpus=text, **TINY | {"steps": 1})
    record = run.path / "run.json"
    record.write_text(record.read_text().replace('"settings": {', f'"settings": {{"a": {deep},'))
    assert "run.json is damaged" in refusal(archlab.load_run, run.id)
    (tmp_path / saved_figures.INDEX).write_text(f'{{"a": {deep}}}')
    assert "is damaged" in refusal(saved_figures.redraw, tmp_path)


def test_json_up_to_the_limit_is_read():
    text = "[" * 99 + "1" + "]" * 99
    assert read_json(text) == json.loads(text)


def test_a_deep_value_from_the_shell_is_refused_or_taken_as_text():
    assert "lists" in refusal(parse_value, "[" * 50_000 + "]" * 50_000)
    assert parse_value("-" * 50_000 + "1") == "-" * 50_000 + "1"
