"""The files of a pretrained model or tokenizer, from its folder or by its Hugging Face name."""

import json
import os
from pathlib import Path
from typing import Any

import tokenizers

from archlab import files
from archlab.data.tokenizers import BpeTokenizer, Tokenizer
from archlab.errors import ArchlabError, first_line
from archlab.files import user_path

Name = str | os.PathLike[str]
_FULL_NAMES = {"gpt2": "openai-community/gpt2", "distilgpt2": "distilbert/distilgpt2"}
_END_OF_TEXT = "<|endoftext|>"


def pretrained_tokenizer(name: Name) -> Tokenizer:
    """From a Hugging Face name, a folder or a `tokenizer.json`. It has `.encode(text)` and `.decode(ids)`."""
    is_file = isinstance(name, str | os.PathLike) and user_path(name).is_file()
    path = user_path(name) if is_file else find_file(name, "tokenizer.json", "vocab.json")
    state = read_json(path)
    merges = find_file(path.parent if is_file else name, "merges.txt") if path.name == "vocab.json" else None
    try:
        state = _from_merges(state, merges) if merges else state
        # These suit batches for one model. They would cut a corpus short, or change it on every reading.
        state |= {"truncation": None, "padding": None}
        state["model"] |= {"dropout": None} if state["model"].get("dropout") else {}
        return BpeTokenizer(state)
    except Exception as error:  # the tokenizers library raises nothing narrower
        raise ArchlabError(f"{path} is not a tokenizer: {first_line(error)}") from None


def _from_merges(vocabulary: dict[str, int], merges: Path) -> dict[str, Any]:
    """GPT-2's own layout, which is older than `tokenizer.json`."""
    lines = merges.read_text("utf-8-sig").splitlines()
    pairs: Any = [tuple(line.split()) for line in lines if line.strip() and not line.startswith("#version")]
    model = tokenizers.ByteLevelBPETokenizer(vocabulary, pairs)
    model.add_special_tokens([_END_OF_TEXT] if _END_OF_TEXT in vocabulary else [])
    return dict(json.loads(model.to_str()))


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = files.read_json(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ArchlabError(f"cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise ArchlabError(f"{path} should hold a JSON object")
    return content


def find_file(name: Name, *choices: str) -> Path:
    """The first of these files that the checkpoint has."""
    if not isinstance(name, str | os.PathLike):
        raise ArchlabError(f"a checkpoint is a Hugging Face name or a folder, not a {type(name).__name__}")
    folder = user_path(name)
    if folder.is_dir():
        path = next((folder / choice for choice in choices if (folder / choice).is_file()), None)
    elif folder.exists():
        raise ArchlabError(f"{name} is a file; give the folder that holds config.json and the weights")
    elif isinstance(name, str) and not (name[:1] in ".~" or folder.anchor or folder.suffix == ".json"):
        path = _download(name, choices)
    else:
        raise ArchlabError(f"there is no folder or file {name}")
    if path is None:
        raise ArchlabError(f"{name} has no {' or '.join(choices)}")
    return path


def _download(name: str, choices: tuple[str, ...]) -> Path | None:
    import huggingface_hub  # it comes with tokenizers

    failure = None
    for file in choices:
        try:
            return Path(huggingface_hub.hf_hub_download(_FULL_NAMES.get(name, name), file))
        except Exception as error:  # its errors come from several HTTP libraries
            offline = isinstance(error, huggingface_hub.errors.LocalEntryNotFoundError)
            if offline or not isinstance(error, huggingface_hub.errors.EntryNotFoundError):
                failure = failure or f"fetching its {file} from Hugging Face failed: {first_line(error)}"
                if not offline:  # or else a later choice may be in the cache
                    break
    if failure:
        raise ArchlabError(f"{name!r} is not a folder, and {failure}")
    return None
