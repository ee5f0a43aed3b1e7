import json
import subprocess
import sys

import pytest

import archlab
from archlab.cli import main
from archlab.model.code import KNOWN
from helpers import ROOT, SMALL, TINY, flags
from null_ideas import NULL

SHORT = TINY | {"steps": 2}
LAYERS, NULLS = ROOT / "tests/own_layers.py", ROOT / "tests/null_ideas.py"


@pytest.fixture
def shell(capsys):
    def run(*arguments):
        try:
            main(list(map(str, arguments)))
            code = 0
        except SystemExit as stop:
            code = stop.code
        return code, *capsys.readouterr()

    return run


def test_train_runs_and_generate_agree_with_python(shell, text):
    assert "No runs yet" in shell("runs")[1] and json.loads(shell("runs", "--json")[1]) == []
    code, out, _ = shell(
        "train", "classic", "--corpus", text, "--no-bias", "--lr", "3e-3", *flags(TINY), "--json"
    )
    run = archlab.train("classic", text, bias=False, lr=3e-3, **TINY)
    assert (code, json.loads(out)["id"], json.loads(out)["val_loss"]) == (0, run.id, run.val_loss)
    (listed,) = json.loads(shell("runs", "--json")[1])
    assert "bias=false" in listed["changes"] and run.id in shell("runs")[1]
    out = shell(
        "generate", run.id[:6], "the ", "--top-k", 5, "--max-new-tokens", 30, "--stop", "s", "--json"
    )[1]
    assert json.loads(out)["text"] == run.generate("the ", 30, top_k=5, stop="s")


def test_train_says_what_it_measured(shell, text):
    out = shell("train", "--corpus", text, *flags(SHORT))[1]
    assert "perplexity" in out and "bits per byte (2 steps" in out
    assert "accuracy" in shell("train", "--task", "sort", *flags(SHORT))[1]


def test_audit_exits_with_its_verdict(shell):
    assert shell("audit", *flags(SMALL))[0] == 0
    code, out, _ = shell("audit", "classic", "--no-causal", "--json", *flags(SMALL))
    assert code == 1 and not json.loads(out)["passed"]


@pytest.mark.parametrize(("name", "code"), [("Plain", 0), ("Mixer", 0), ("MaskedMixer", 0), ("Leaky", 1)])
def test_audit_takes_a_class_in_a_file(shell, name, code):
    assert shell("audit", f"{LAYERS}:{name}", *flags(SMALL))[0] == code


def test_a_fault_in_the_file_is_one_line_with_its_place(shell, tmp_path):
    (tmp_path / "mine.py").write_text("import torch\n\nnn.Module\n")
    assert shell("audit", f"{tmp_path}/mine.py:Mine")[2].startswith(
        "error: mine.py fails at line 3: NameError"
    )


def test_a_class_in_a_file_is_compared_exported_and_sampled(shell, text, tmp_path, no_pictures):
    mine = f"{LAYERS}:Plain"
    options = ["--seeds", 2, "--workers", 1, "--no-tune", "--option", "sharpness=2", "--json"]
    options += flags(SMALL | {"protocol": None})
    out = shell(
        "compare", mine, "--corpus", text, "--ladder", "steps=2,4", "--export", tmp_path / "a", *options
    )[1]
    result = json.loads(out)
    assert [row["steps"] for row in result["table"]] == [2, 2, 4, 4] and result["trend"][0]["variant"] == mine
    assert (tmp_path / "a/report.html").exists() and (tmp_path / "a/steps=4/table.tex").exists()
    run = archlab.load_run(result["runs"][0]["run_id"])
    assert run.settings["parts"][0]["options"] == {"sharpness": 2}
    expected = run.generate("the", 9)
    KNOWN.clear()
    assert "--layer FILE.py:NAME" in shell("generate", run.id)[2]
    assert shell("generate", run.id, "the", "--max-new-tokens", 9, "--layer", mine)[1] == expected + "\n"


@pytest.mark.parametrize("slot", [slot for slot in list(NULL)[:10] if slot != "kernel"])
def test_a_part_in_a_file_is_the_run_that_python_gives(shell, slot, text):
    part = f"{NULLS}:{NULL[slot].__name__}"
    ways = [f"{slot}={part}"], ["baseline", f"--{slot.replace('_', '-')}", part]
    ids = {
        json.loads(shell("train", *way, "--corpus", text, "--json", *flags(SHORT))[1])["id"] for way in ways
    }
    assert ids == {archlab.train("baseline", text, **SHORT, **{slot: NULL[slot]}).id}


def test_a_file_can_register_a_variant_or_show_its_slot(shell, text, tmp_path):
    for name, width in (("a", 1), ("b", 2)):
        (tmp_path / f"{name}.py").write_text(
            "import archlab\nfrom torch import nn\n"
            f"def wide(d, d_ff): return nn.Sequential(nn.Linear(d, {width}), nn.Linear({width}, d))\n"
            "class Vague(nn.Linear):\n    def __init__(self, dim, hidden): super().__init__(dim, dim)\n"
            "archlab.register('mine', layers=[{'feed_forward': wide}, {}])\n"
        )
    common = "--corpus", text, "--json", *flags(SHORT)
    a, b, again = (json.loads(shell("train", f"{tmp_path}/{x}.py:mine", *common)[1]) for x in "aba")
    assert a["id"] == again["id"] and b["parameters"] == a["parameters"] + 33
    layers = json.dumps([{"feed_forward": f"{tmp_path}/a.py:wide"}, {}])
    assert json.loads(shell("train", "--layers", layers, *common)[1])["id"] == a["id"]
    assert shell("generate", a["id"], "the", "--layer", f"{tmp_path}/a.py:mine")[0] == 0
    assert "Vague may be a mixer or a block" in shell("audit", f"{tmp_path}/a.py:Vague", *flags(SMALL))[2]
    assert "say which slot" in shell("audit", f"{tmp_path}/a.py:wide")[2]
    found = json.loads(shell("train", f"{NULLS}:MuonAndAdamW", *common)[1])
    assert [part["slot"] for part in found["settings"]["parts"]] == ["optimizer"]


def test_init_writes_a_workbook_and_replaces_nothing(shell, tmp_path):
    book = tmp_path / "mon cahier é"
    assert shell("init", book)[0] == shell("init", book)[0] == 0
    assert [path.name for path in sorted(book.glob("notebooks/*"))] == sorted(
        p.name for p in ROOT.glob("notebooks/*.ipynb")
    )
    assert (book / "docs/findings.md").exists() and list(book.glob("figures/reference/*/claims.csv"))
    (edited := book / "notebooks/05_statistical_validation.ipynb").write_text("mine")
    (book / "notebooks/01_architecture.ipynb").unlink()
    code, _, err = shell("init", book)
    assert code == 1 and edited.name in err and edited.read_text() == "mine"
    assert not (book / "notebooks/01_architecture.ipynb").exists()


def test_compare_confirms(shell, text):
    settings = SHORT | {"seeds": 2, "workers": 1, "tokenizer": "bpe", "vocab_size": 260}
    options = ["--no-tune", "--no-audit", "--confirm", "--json", *flags(settings)]
    result = json.loads(shell("compare", "classic", "baseline", "--corpus", text, *options)[1])
    assert result["split"] == "test" and len(result["runs"]) == 4
    assert result["table"][1]["verdict"] == "control" and result["table"][1]["difference"] is None


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["train", "--d-modle", 8], "--d-model"),
        (["train", "--d-model", 30], "not divisible"),
        (["train", "--steps", "many"], "steps='many'"),
        (["train", "basline"], "did you mean 'baseline'"),
        (["train", "--corpus", "absent.txt"], "no text file"),
        (["train", "--corpus", "~draft.txt"], "no text file"),
        (["train", "classic", "--lr", 100, *flags(TINY)], "diverged"),
        (["generate", "abc"], "no run 'abc'"),
        (["compare", "baseline", "--protocol", "none"], "at least two"),
        (["audit", "absent.py:Mine"], "no Python file at"),
        (["audit", f"{LAYERS}:Plian"], "did you mean 'Plain'"),
        (["audit", LAYERS], "name a class in that file too"),
        (["audit", f"{LAYERS}:Plain", "--option", "sharpnes=2"], "did you mean 'sharpness'"),
        (["compare", f"{LAYERS}:Plain", "--grid", "sharpness"], "should be NAME=A,B"),
        (["compare", f"{LAYERS}:Leaky", *flags(TINY)], "fails the audit"),
        (["compare", "baseline", "classic", "--export", LAYERS], "is a file"),
        (["compare", "baseline", "classic", "--runs", 4, "--flops", 1e9], "a budget has one unit"),
        (["compare", "baseline", "classic", "--protocol", "standrad"], "did you mean 'standard'"),
        (["bench", "stpe"], "did you mean 'step'"),
        (["trian"], "No such command"),
    ],
)
def test_a_mistake_is_one_line_and_a_failing_exit(shell, arguments, words):
    code, out, err = shell(*arguments)
    assert code != 0 and out == "" and words in err and len(err.splitlines()) == 1


def test_help_and_judge_do_not_load_torch():
    code = "import sys, archlab.cli; archlab.judge; archlab.cli.main(['--help']); "
    code += "sys.exit('torch' in sys.modules)"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0 and "figures" in result.stdout
