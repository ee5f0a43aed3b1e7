"""Named corpora: where they come from and how we know they are whole."""

import hashlib
import sys
import sysconfig
import tempfile
from dataclasses import dataclass
from importlib.util import decode_source
from pathlib import Path

from archlab.data.text import TextFile
from archlab.errors import ArchlabError, first_line
from archlab.files import data_dir, file_hash, json_hash, move, writing_to

EMBEDDED = "embedded"
_RETRIES = 3
# Of the standard library: what some installations lack, and what is generated or is mostly tables.
_LEFT_OUT = {"test", "tests", "idlelib", "tkinter", "turtle", "turtledemo", "lib2to3", "distutils"}
_LEFT_OUT |= {"ensurepip", "encodings", "pydoc_data"}


@dataclass(frozen=True)
class Download:
    url: str
    sha256: str


@dataclass(frozen=True)
class File:
    name: str
    download: Download  # the file itself, or a zip archive that holds it
    checksum: str | None = None  # "algorithm:digest" of an archive's member, where one is published

    @property
    def archived(self) -> bool:
        return self.download.url.endswith(".zip")


_SMALL_BYTES = 32 << 20
_GITHUB = "https://raw.githubusercontent.com"
_SHAKESPEARE = f"{_GITHUB}/karpathy/char-rnn/6f9487a6fe5b420b7ca9afb0d7c078e37c1d1b4e/data/tinyshakespeare"
_WIKITEXT_2 = (
    f"{_GITHUB}/pytorch/examples/d5678bc8ac0cdd79dbd5e44d4130271018bcec4e/word_language_model/data/wikitext-2"
)
_WIKITEXT_2_SUMS = {
    "train": "9e9fa1ad55b1c2c95b08e37dd8e653f638fac2c6de904b79e813611eefbc985f",
    "valid": "f0737ed31fc1329026e95cb8b98e19c2a182c39c240ab909dc31abf2f8af58e8",
    "test": "d790b833ef8cf03a90db7bf1271b7520b83c45ce07ba3c1a9699df81e239eca0",
}
_WIKITEXT_103 = Download(
    "https://wikitext.smerity.com/wikitext-103-v1.zip",
    "242ba0f20b329cfdf1ccc61e9e9e5b59becf189db7f7a81cd2a0e2fc31539590",
)

# One file is cut 90/5/5; three are the official train, validation and test splits.
CATALOGUE: dict[str, list[File]] = {
    "tinyshakespeare": [
        File(
            "input.txt",
            Download(
                f"{_SHAKESPEARE}/input.txt",
                "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed",
            ),
        )
    ],
    "wikitext-2": [
        File(f"wiki.{split}.tokens", Download(f"{_WIKITEXT_2}/{split}.txt", sha256))
        for split, sha256 in _WIKITEXT_2_SUMS.items()
    ],
    "wikitext-103": [
        File("wiki.train.tokens", _WIKITEXT_103, "sha1:b7497e2dfe77e72cfef5e3dbc61b7b53712ac211"),
        File("wiki.valid.tokens", _WIKITEXT_103),
        File("wiki.test.tokens", _WIKITEXT_103),
    ],
}


def _treebank(repository: str, code: str, *sums: str) -> list[File]:
    folder = f"{_GITHUB}/UniversalDependencies/{repository}/r2.16"
    names = (f"{code}-ud-{split}.conllu" for split in ("train", "dev", "test"))
    return [
        File(name, Download(f"{folder}/{name}", sha256)) for name, sha256 in zip(names, sums, strict=True)
    ]


# Universal Dependencies 2.16.
TREEBANKS: dict[str, list[File]] = {
    "ud-english-ewt": _treebank(
        "UD_English-EWT",
        "en_ewt",
        "3fb78e2b55482c8ee00caa653af436c88c9e5bc9a73ce26e4ae3ddc79d2b7e7b",
        "531a54ff90d6ab12201c5a50c3e78e6ddac4de69abc4bce5d275d3cd29efe2b6",
        "e266e515a0a7547657ed3d90d9ba46487d6bd251f27ad4269d4e8a427c8555cd",
    ),
    "ud-french-sequoia": _treebank(
        "UD_French-Sequoia",
        "fr_sequoia",
        "56424954edf9d20a4d1184e37bfe931fb7c64da82bf2a587b4f35b828d79d767",
        "a5138dc5e8886484c2f8919e97113f56b9e4329e5cf2a999c021d6ee45e8b45d",
        "a650e7a223fe191009ded17cedae740659449be20354bd68205c376de4ddef2d",
    ),
}


def embedded_text() -> str:
    """The language reference that ships inside Python. It differs a little between Python versions."""
    from pydoc_data.topics import topics

    # Some topics quote others whole; a paragraph kept twice would leak into the held-out part.
    paragraphs = (paragraph for _, text in sorted(topics.items()) for paragraph in text.split("\n\n"))
    return "\n\n".join(dict.fromkeys(paragraph.strip("\n") for paragraph in paragraphs)) + "\n"


def python_source() -> str:
    """The standard library's modules, in a fixed shuffle so that the held-out ones are like the rest."""
    root = Path(sysconfig.get_path("stdlib"))
    modules = {}
    for top in sorted(sys.stdlib_module_names - _LEFT_OUT):
        for path in [*root.glob(f"{top}.py"), *(root / top).rglob("*.py")]:
            if not _LEFT_OUT.intersection((name := path.relative_to(root)).parts):
                modules[json_hash(name.as_posix())] = decode_source(path.read_bytes())
    if not modules:
        raise ArchlabError(f"the corpus python is the standard library's source, and {root} has none")
    return "\n".join(text for _, text in sorted(modules.items()))


IN_PYTHON = {EMBEDDED: embedded_text, "python": python_source}  # the corpora that need no download


def names() -> list[str]:
    return [*IN_PYTHON, *CATALOGUE]


def is_slow_to_open(name: str) -> bool:
    """Whether it is one of the catalogue's that needs a download, or is large."""
    paths = [data_dir() / name / file.name for file in CATALOGUE.get(name, ())]
    return not all(path.is_file() and path.stat().st_size < _SMALL_BYTES for path in paths)


def fetch(name: str) -> list[Path]:
    """A catalogue corpus's files in the data folder: downloaded if missing, and checked either way."""
    folder, files = data_dir() / name, (CATALOGUE | TREEBANKS)[name]
    for file in files:
        if not (folder / file.name).exists():
            _download(file, files, folder)
        _verify(file, folder)
    return [folder / file.name for file in files]


def _verify(file: File, folder: Path) -> None:
    checksum = file.checksum if file.archived else f"sha256:{file.download.sha256}"
    if checksum is None:
        return
    path, (algorithm, expected) = folder / file.name, checksum.split(":")
    if file_hash(path, algorithm) == expected:
        return
    # The same text with Windows line ends or a byte-order mark is still the corpus.
    digest = hashlib.new(algorithm)
    for block in TextFile(path):
        digest.update(block.encode())
    if digest.hexdigest() != expected:
        raise ArchlabError(
            f"{path} does not match the checksum of {folder.name}; move it away to download it again, "
            "or pass its path as the corpus to use it as your own text"
        )


def _download(file: File, files: list[File], folder: Path) -> None:
    import pooch

    url, missing = file.download.url, [other.name for other in files if not (folder / other.name).exists()]
    with writing_to(folder), tempfile.TemporaryDirectory(prefix=".download-", dir=folder) as scratch:
        registry, urls = {file.name: file.download.sha256}, {file.name: url}
        cache = pooch.create(scratch, "", registry=registry, urls=urls, retry_if_failed=_RETRIES)
        try:
            fetched = cache.fetch(
                file.name, pooch.Unzip() if file.archived else None, pooch.HTTPDownloader(timeout=30)
            )
        except (OSError, ValueError) as error:
            reason = "it fails its checksum" if isinstance(error, ValueError) else first_line(error)
            instead = 'pass corpus="python", which is on this machine, or ' * (folder.name in CATALOGUE)
            raise ArchlabError(
                f"could not download {url} ({reason}); to go on without a download, {instead}"
                f"put {', '.join(missing)} in {folder} or set ARCHLAB_DATA"
            ) from None
        for path in map(Path, fetched if file.archived else [fetched]):
            if path.name in missing:
                move(path, folder / path.name)
