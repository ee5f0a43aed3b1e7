"""The dry run of the large profile, without its cost."""

import math
import re

import pytest

import archlab
from archlab.bench.large import dry_run, planned
from archlab.bench.workloads import write_wikitext
from archlab.variant.built_in import VARIANTS
from helpers import TINY, resolve


def test_every_notebook_and_built_in_variant_is_planned_with_valid_settings():
    plans = [*planned()]
    assert {notebook for notebook, _, _ in plans} == {f"0{n}" for n in range(1, 10)}
    assert {variant for _, variant, _ in plans} >= VARIANTS.keys()
    widths = {(notebook, resolve(variant, settings).d_model) for notebook, variant, settings in plans}
    assert {("04", 768), ("06", 512), ("07", 256), ("09", 384)} <= widths  # the published ones, and gpu's
    depths = {(notebook, resolve(variant, settings).n_layers) for notebook, variant, settings in plans}
    assert {("02", 2), ("03", 2)} <= depths and ("04", 128) in widths  # the sources' own tests


def test_a_dry_run_trains_the_whole_model_and_tries_a_shared_one_once(text):
    table = dry_run([("01", "baseline", TINY), ("02", "classic", TINY), ("03", "baseline", TINY)], str(text))
    vocab_size = archlab.load_corpus(text).vocab_size
    model = archlab.build("classic", vocab_size=vocab_size, **TINY)
    assert table.parameters[1] == sum(weight.numel() for weight in model.parameters())
    assert table.first_loss[1] == pytest.approx(math.log(vocab_size), abs=0.2)
    assert table.seconds[0] == table.seconds[2] != table.seconds[1]


def test_the_generated_wikitext_has_the_real_ones_layout(tmp_path):
    write_wikitext(tmp_path, share=0.001)
    text = (tmp_path / "wiki.train.tokens").read_text()
    assert len(re.findall(r"^ = \S+ = $", text, re.MULTILINE)) == 28
    assert len(text.split()) == pytest.approx(103_227, rel=0.02)
    assert archlab.load_corpus(tmp_path, "word").vocab_size == pytest.approx(268, abs=4)
