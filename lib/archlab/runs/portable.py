"""Taking a trained model out of archlab, as a graph of torch's own operations."""

import io
import json
import os
import warnings
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

import torch

from archlab.data.tokenizers import BpeTokenizer, Tokenizer
from archlab.errors import ArchlabError, first_line
from archlab.files import user_path, write_atomically
from archlab.model.copying import private_copy
from archlab.seeding import seeded, stream

_SCRIPT = '''\
"""Continue a prompt with the exported model: python generate.py "Once upon" 100"""

import json
import re
import sys
from pathlib import Path

import torch

here = Path(__file__).parent
model = torch.export.load(here / "model.pt2").module()  # token ids [1, WINDOW] -> logits [1, WINDOW, V]
WINDOW = {window}

{tokens}

ids = encode(sys.argv[1])
for _ in range(int(sys.argv[2]) if len(sys.argv) > 2 else 100):
    seen = ids[-WINDOW:]
    padded = torch.tensor([seen + [0] * (WINDOW - len(seen))])  # no token sees those after it
    with torch.no_grad():
        ids.append(int(model(padded)[0, len(seen) - 1].argmax()))
print(decode(ids))
'''
_NAMES = ("model.pt2", "generate.py", "tokens.json")
_LISTED = 'tokens = json.loads((here / "tokens.json").read_bytes())\n'
_TOKENS = {
    "char": f"{_LISTED}encode = lambda text: [tokens.index(x) for x in text]\n"
    'decode = lambda ids: "".join(tokens[i] for i in ids)',
    "word": f"{_LISTED}words = lambda text: re.findall(r'\\S+|\\n', text)\n"
    "encode = lambda text: [tokens.index(x) if x in tokens else 1 for x in words(text)]\n"
    'decode = lambda ids: re.sub(" ?\\n ?", "\\n", " ".join(tokens[i] for i in ids))',
    "byte": "encode = lambda text: list(text.encode())\n"
    'decode = lambda ids: bytes(ids).decode(errors="replace")',
    "bpe": 'from tokenizers import Tokenizer\n\ntokens = Tokenizer.from_file(str(here / "tokens.json"))\n'
    "encode = lambda text: tokens.encode(text, add_special_tokens=False).ids\ndecode = tokens.decode",
    "numbers": "encode = lambda text: [int(x) for x in text.split()]\n"
    'decode = lambda ids: " ".join(map(str, ids))',
}


def _graph(model: Any) -> bytes:
    """Checked on other tokens than it was traced with, since a branch on their values would be frozen."""
    model, saved = private_copy(model).cpu().eval(), io.BytesIO()
    traced, other = torch.randint(model.vocab_size, (2, 1, model.config.max_seq_len), generator=stream("out"))
    try:
        with (
            seeded("out", libraries=True),
            warnings.catch_warnings(action="ignore", category=FutureWarning),
            redirect_stderr(io.StringIO()),  # where torch prints the whole graph if it fails
        ):
            with torch.no_grad():
                # An empty table only rewrites the in-place operations, which autograd might refuse.
                program = torch.export.export(private_copy(model), (traced.clone(),)).run_decompositions({})
                expected = model(other)
            torch.export.save(program, saved)
            for mode in (torch.no_grad, torch.enable_grad):
                graph = torch.export.load(io.BytesIO(saved.getvalue())).module()
                with mode():
                    torch.testing.assert_close(graph(other), expected, atol=1e-4, rtol=1e-4)
    except Exception as error:
        raise ArchlabError(
            f"torch cannot write this model as a graph ({first_line(error)}); what it computes must not "
            "depend on the values of its tokens. Its weights are in the run's weights.safetensors"
        ) from error
    return saved.getvalue()


def export_model(model: Any, tokenizer: Any, folder: str | os.PathLike[str]) -> Path:
    if not isinstance(tokenizer, Tokenizer):
        raise ArchlabError("a parser cannot be exported; `archlab.annotate` writes its trees to a file")
    path = user_path(folder)
    if there := [name for name in _NAMES if os.path.lexists(path / name)]:
        raise ArchlabError(f"{path / there[0]} is there already; choose another folder")
    script = _SCRIPT.format(window=model.config.max_seq_len, tokens=_TOKENS[tokenizer.kind])
    files = {"model.pt2": _graph(model), "generate.py": script.encode()}
    if isinstance(tokenizer, BpeTokenizer):
        files["tokens.json"] = json.dumps(tokenizer.state).encode()
    elif tokenizer.kind in ("char", "word"):
        files["tokens.json"] = json.dumps(
            [tokenizer.decode([i]) for i in range(tokenizer.vocab_size)]
        ).encode()
    for name, content in files.items():
        write_atomically(path / name, content)
    return path
