import json
import subprocess
import sys

import pytest

import archlab
from archlab.cli import main
from helpers import SMALL, TINY


def flags(settings):
    return [word for name, value in settings.items() for word in (f"--{name.replace('_', '-')}", str(value))]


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


def test_audit_exits_with_its_verdict(shell):
    assert shell("audit", *flags(SMALL))[0] == 0
    code, out, _ = shell("audit", "classic", "--no-causal", "--json", *flags(SMALL))
    assert code == 1 and not json.loads(out)["passed"]


def test_compare_confirms(shell, text):
    options = [
        "--seeds",
        2,
        "--workers",
        1,
        "--no-tune",
        "--tokenizer",
        "bpe",
        "--vocab-size",
        260,
        "--confirm",
        "--json",
        *flags(TINY),
    ]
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
        (["train", "classic", "--lr", 100, *flags(TINY)], "diverged"),
        (["generate", "abc"], "no run 'abc'"),
        (["compare", "baseline"], "at least two"),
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
