"""The README's and the tutorial's code runs as pasted, and no link in the docs is dead."""

import re
import runpy
from functools import partial

import pytest

import archlab
from helpers import ROOT, TINY

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", ["README.md", "docs/tutorial.md"])
def test_the_example_runs(page, text, tmp_path, monkeypatch, capsys, no_pictures):
    small = TINY | {
        "corpus": text,
        "tokenizer": "char",
        "seeds": 2,
        "tune": False,
        "audit": False,
        "workers": 1,
    }
    monkeypatch.setattr(archlab, "compare", partial(archlab.compare, **small), raising=False)
    monkeypatch.chdir(tmp_path)
    (script := tmp_path / "pasted.py").write_text(
        "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.S)), "utf-8"
    )
    runpy.run_path(str(script))
    assert re.search(r"swiglu.*baseline.*nats", capsys.readouterr().out)
    assert "class SwiGLU" in (tmp_path / "paper/repeat.py").read_text("utf-8")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    dead = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                dead.append(f"{page.name}: {path}#{anchor}")
    assert dead == []
