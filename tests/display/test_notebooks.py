"""Notebook 08 with ideas that are not its example, and the committed results against their plans."""

import json
import re

import nbformat
import pandas as pd
import pytest

import archlab
from archlab.variant.built_in import PARSERS
from archlab.variant.protocols import PROTOCOLS
from archlab.variant.settings import Settings
from archlab.workbook import own_idea
from archlab.workbook.parse_tables import ParserView
from archlab.workbook.runner import read_profile, run_notebooks
from helpers import ROOT, TINY, prose

EXAMPLE = "smeared keys"
EIGHT = "notebooks/08_your_own_variant.ipynb"
SMALL = {
    "size": {"d_model": 8, "n_heads": 2, "n_layers": 1, "max_seq_len": 8, "score_tokens": 256},
    "steps": 4,
    "seeds": 2,
}
SMALL |= {"rivals": ["classic"], "workers": 1, "protocol": "screen"}
# It fills other slots than the example does, and one of them needs a twin.
IDEA = """
class Mine(nn.Module):
    def __init__(self, d_model, n_heads):
        super().__init__()
        self.out = nn.Linear(d_model, d_model)

    def forward(self, x):
        return self.out(F.pad(x, (0, 0, 1, 0))[:, :-1])

class Wavy(archlab.FeedForward):
    def forward(self, x):
        return self.out(self.up(x).sin())

archlab.register("my idea", mixer=Mine, feed_forward=Wavy)
"""


def run_eight(folder, edit, monkeypatch):
    notebook = nbformat.read(ROOT / EIGHT, 4)
    (cell,) = (cell for cell in notebook.cells if "your-idea" in cell.metadata.get("tags", ()))
    cell.source = edit(cell.source)
    (folder / "notebooks").mkdir()
    (folder / "figures").mkdir()
    (folder / "figures/reference").symlink_to(ROOT / "figures/reference")
    nbformat.write(notebook, folder / EIGHT)
    monkeypatch.chdir(folder)
    list(run_notebooks(["08"], "quick", SMALL))


def outputs(folder):
    """All but the controls, since the panel's menu rightly lists every variant that is registered."""
    cells = nbformat.read(next(folder.glob("figures/executed/quick/*.ipynb")), 4).cells
    shown = (output for cell in cells for output in cell.get("outputs", ()))
    return json.dumps(
        [x for x in shown if "application/vnd.jupyter.widget-view+json" not in x.get("data", ())]
    )


def test_notebook_08_gives_the_readers_verdict_and_not_the_examples(text, tmp_path, monkeypatch):
    # The example stays registered, as it does in a kernel that has already run it.
    own = f"{IDEA}text = {str(text)!r}"
    run_eight(tmp_path, lambda example: f"{example}\n{own}", monkeypatch)
    shown = outputs(tmp_path)
    assert "my idea" in shown and "smeared" not in shown and "committed reference" not in shown
    export = tmp_path / "figures/exports/quick/08_your_own_variant"
    runs = pd.read_csv(export / "runs.csv").set_index("variant")
    run = archlab.load_run(runs.run_id["my idea"].iloc[0])
    assert {part.name for part in run.read_settings().user_parts()} == {
        "Mine",
        "Wavy",
    } and "notes" in run.corpus
    assert "class Mine" in (export / "repeat.py").read_text() and "settles nothing" in shown
    for name in ("verdict", "grid", "ladder", "tasks", "all_variants"):
        assert "my idea" in {*pd.read_csv(tmp_path / f"figures/quick/08_your_own_variant/{name}.csv").variant}


def test_a_leak_in_the_examples_helper_stops_notebook_08_with_its_line_and_picture(tmp_path, monkeypatch):
    with pytest.raises(archlab.ArchlabError, match=r"fails the audit.*SmearedKeys.*x.roll"):
        run_eight(
            tmp_path, lambda cell: re.sub(r"return F.pad.*", "return x.roll(lag, -2)", cell), monkeypatch
        )
    assert 'alt=\\"The leak\\"' in outputs(tmp_path)


def test_the_large_profile_of_depth_as_time_on_small_files_of_wikitexts_format(tmp_path, run_cells):
    (corpus := tmp_path / "wikitext-103").mkdir()
    for seed, split in enumerate(("train", "valid", "test")):
        articles = (
            f" \n = Part {n} = \n \n " + prose(6, 9 * seed + n).replace(".\n", " . ") for n in range(9)
        )
        (corpus / f"wiki.{split}.tokens").write_text("a <unk> @-@ cat \n".join(articles), "utf-8")
    size = {"d_model": 8, "n_heads": 2, "n_layers": 2, "max_seq_len": 4, "batch_size": 8, "vocab_size": 280}
    size |= {"score_tokens": 256, "eval_tokens": 32}
    given = f"profile, corpus, size, steps, seeds, workers = 'large', {str(corpus)!r}, {size}, 4, 2, 1"
    untuned = "options = dict(protocol=None, ", "options = dict(protocol=None, tune=False, audit=False, "
    notebook = run_cells("07", *untuned, parameters=given, until=[])
    carries = pd.read_csv(notebook.page.folder / "claims.csv").iloc[-1]
    assert "WikiText-103" in carries.statement and carries.scale.startswith("wikitext-103 by bpe")
    loss = notebook.pictured["equal_shape"].set_index("variant")["mean"]
    assert carries.measured == pytest.approx(loss["time-indexed"] - loss["baseline"], abs=1e-4)
    assert carries.outcome != "not run"


def test_a_study_is_current_only_for_the_idea_and_the_text_that_it_trained(text):
    archlab.register("mine", activation=lambda x: x.sin(), dropout=0.1)
    study = archlab.compare(["baseline", "mine"], text, 2, tune=False, audit=False, workers=1, **TINY)
    assert own_idea.is_current(study, "mine", None) and own_idea.is_current(study, "mine", text)
    assert not own_idea.is_current(study, "mine", "embedded") and not own_idea.is_current(None, "mine", text)
    archlab.register("plain", base="mine")
    for edit in ({"dropout": 0.2}, {"dropout": 0.0}, {"activation": lambda x: x.cos()}):
        archlab.register("mine", base="plain", **edit)
        assert not own_idea.is_current(study, "mine", text)


def test_an_ideas_own_sizes_replace_the_notebooks():
    archlab.register("mine", layers=[{}, {}, {"attention": "favor"}], n_heads=8, dropout=0.1)
    assert own_idea.latest() == "mine"
    assert own_idea.fitted("mine", {"n_layers": 2, "n_heads": 2}) == {"n_layers": 3, "n_heads": 8}


def test_a_typed_sentence_is_cut_as_a_treebank_cuts_it():
    run = archlab.train_parser(steps=1, d_model=8, n_layers=1, progress=False)
    view = ParserView(run, run.data())
    tree = view.tree_of_text("I don’t think it's Ann's.")
    assert [*tree.form] == ["I", "do", "n't", "think", "it", "'s", "Ann", "'s", "."]
    assert (tree["head"] == 0).sum() == 1 and "gold_head" not in tree
    with pytest.raises(archlab.ArchlabError, match="from 1 to 30 words"):
        view.tree_of_text(" ")


STATED = {
    "corpus": r"([\w-]+) by (?:char|byte|bpe|word)",
    "tokenizer": r" by (char|byte|bpe|word)",
    "d_model": r"\bd=(\d+)",
    "n_layers": r"\bL=(\d+)",
    "n_heads": r"\bH=(\d+)",
    "max_seq_len": r"\bT=(\d+)",
    "batch_size": r", batch (\d+)",
    "steps": r", (\d+) steps",
}
# The tables whose number of seeds each of a plan's keys decides.
SEEDED = {
    "source_seeds": ["source_scores"],
    "recipe_seeds": ["source_recipes"],
    "sorting_seeds": ["sorting"],
    "standard_seeds": ["standard", "standard_scores", "standard_halting", "standard_recall"],
    "routing_seeds": ["standard_routing_scores"],
    "standard_sorting_seeds": ["standard_sorting"],
    "linear_recall_seeds": ["standard_linear_recall"],
}
EWT_BATCHES = 217  # in an epoch of that treebank, which the tests do not download


def stated_size(scale):
    return {key: found[1] for key, pattern in STATED.items() if (found := re.search(pattern, scale))}


def planned_sizes(plan):
    """Each whole size at which a plan trains, with the defaults that it leaves unsaid."""
    usual = {name: Settings.model_fields[name].default for name in STATED if name != "corpus"}
    main = usual | plan["settings"]
    for corpus in plan.get("corpora") or [main["corpus"]]:
        yield main | {"corpus": corpus}
        yield from (main | {"corpus": corpus} | plan[x] for x in ("lenses", "rival_size") if x in plan)
    yield usual | {"corpus": PROTOCOLS["standard"].corpus} | PROTOCOLS["standard"].settings
    if "source" in plan:
        yield usual | plan["source"]
    if "longer" in plan:
        yield usual | plan["source"] | {"steps": plan["longer"] * plan["source"]["steps"]}
    if "parser" in plan:
        yield PARSERS["poh"] | {"steps": EWT_BATCHES * plan["parser"]["epochs"]}
    for task in {"sorting", "recall", "linear_recall"} & plan.keys():
        yield from (usual | {"d_model": 64, "n_layers": depth} | plan[task] for depth in (1, 2))


def mismatches(folder, plan):
    """The captions, claims and tables that state a size or a number of seeds which the plan does not have."""
    figures = json.loads((folder / "figures.json").read_text("utf-8"))
    tables = {path.stem: pd.read_csv(path) for path in folder.glob("*.csv")}
    scales = [(name, figure["caption"]) for name, figure in figures.items()]
    scales += [("claims", x) for x in tables["claims"].scale.dropna()] if "claims" in tables else []
    sizes = [{name: str(x) for name, x in size.items()} for size in planned_sizes(plan)]
    for name, scale in scales:
        for part in scale.split("; "):
            stated = stated_size(part)
            trained = "d_model" in stated and stated.keys() & {"corpus", "steps"}
            if trained and not any(stated.items() <= size.items() for size in sizes):
                yield name
        counts = ["sorting_seeds"] if scale.startswith("sorting") else ["study_seeds", "seeds", "few_seeds"]
        if (fresh := re.search(r"(\d+) fresh seeds", scale)) and int(fresh[1]) not in map(plan.get, counts):
            yield name
    for key in SEEDED.keys() & plan.keys():
        counts = {tables[name].seed.nunique() for name in SEEDED[key] if "seed" in tables.get(name, ())}
        yield from [key] * (counts != {plan[key]})
    if "penalty_seeds" in plan and plan["penalty_seeds"] not in {*tables["claims"].seeds}:
        yield "penalty_seeds"
    if "rivals" in plan and {*tables["all_variants"].variant} != {EXAMPLE, *plan["rivals"]}:
        yield "rivals"
    for name, table in tables.items():
        if {"verdict", "steps"} <= {*table} and "rung" not in table:
            controls = table[table.verdict == "control"].steps.astype(int).astype(str)
            yield from [name] * (not controls.isin([size["steps"] for size in sizes]).all())


FOLDERS = sorted(ROOT.glob("figures/reference/0[2-8]_*"))


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda path: path.name)
def test_committed_results_have_the_sizes_that_their_notebook_would_run(folder):
    plan = read_profile(ROOT / "notebooks" / f"{folder.name}.ipynb", "reference")
    assert not [*mismatches(folder, plan)]
    changes = [{"settings": plan["settings"] | other} for other in ({"steps": 301}, {"n_layers": 7})]
    changes += [{"corpora": ["other"]}, {"study_seeds" if "study_seeds" in plan else "seeds": 6}]
    if "source" in plan:
        changes += [{"source": plan["source"] | {"batch_size": 5}}]
    changes += [{key: 19} for key in plan if key in (*SEEDED, "penalty_seeds", "longer")]
    changes += [{"parser": {"epochs": 3}}] * ("parser" in plan)
    changes += [{"rivals": [*plan.get("rivals", ()), "other"]}] * ("rivals" in plan)
    for change in changes:
        assert [*mismatches(folder, plan | change)], f"a plan with {change} would pass too"


def test_no_claim_rests_on_a_trained_model_smaller_than_both_its_sources_and_standard():
    claims = pd.concat(map(pd.read_csv, ROOT.glob("figures/reference/*/claims.csv"))).dropna(subset="scale")
    standard = PROTOCOLS["standard"].settings
    trained = claims[claims.scale.str.contains(" steps") & ~claims.at_source_scale]
    trained = trained[~trained.scale.str.startswith("graphs of")]  # these fit one head, and train no model
    assert len(trained) > 15
    for claim in trained.itertuples():
        width, depth, steps = (int(stated_size(claim.scale)[x]) for x in ("d_model", "n_layers", "steps"))
        assert width**2 * depth >= standard["d_model"] ** 2 * standard["n_layers"], claim.statement
        assert steps >= standard["steps"], claim.statement
        if "treebank" not in claim.scale:  # the parsers are wider than `standard`, and have one block fewer
            assert width >= standard["d_model"] and depth >= standard["n_layers"], claim.statement
