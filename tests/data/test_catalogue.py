import hashlib
import inspect
import io
import textwrap
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

import archlab
from archlab.data import catalogue
from archlab.data.catalogue import CATALOGUE, Download, File
from archlab.files import data_dir
from helpers import prose

BODY = prose().encode()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        status, promised, body = self.server.first.pop() if self.server.first else self.server.reply
        self.send_response(status)
        if promised is not None:
            self.send_header("Content-Length", str(promised))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("pooch.core.time", SimpleNamespace(sleep=lambda seconds: None))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.first, server.reply = 0, [], (200, len(BODY), BODY)
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        download = Download(f"{server.url}/input.txt", hashlib.sha256(BODY).hexdigest())
        catalogue.CATALOGUE["toy"] = [File("input.txt", download)]
        yield server
        server.shutdown()


def test_a_corpus_is_downloaded_once(server, text):
    assert (
        archlab.load_corpus("toy").hash == archlab.load_corpus("toy").hash == archlab.load_corpus(text).hash
    )
    assert server.requests == 1
    assert [path.name for path in (data_dir() / "toy").iterdir()] == ["input.txt"]


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ((200, len(BODY), BODY[:999]), "Connection broken"),
        ((200, None, BODY[:999]), "fails its checksum"),
        ((200, len(BODY), BODY.upper()), "fails its checksum"),
        ((404, 0, b""), "404 Client Error"),
    ],
    ids=["cut-short", "cut-short-silently", "wrong-file", "missing"],
)
def test_a_bad_download_leaves_nothing_and_the_next_try_works(server, reply, message):
    good, server.reply = server.reply, reply
    with pytest.raises(archlab.ArchlabError, match=f"{message}.*put input.txt in .*toy or set ARCHLAB_DATA"):
        archlab.load_corpus("toy")
    assert not list((data_dir() / "toy").iterdir())
    server.reply = good
    assert archlab.load_corpus("toy").name == "toy"


def test_a_failed_download_is_tried_three_more_times(server):
    server.first = [(503, 0, b""), (429, 0, b""), (200, len(BODY), BODY[:999])]
    assert archlab.load_corpus("toy").name == "toy" and server.requests == 4


def test_files_already_there_are_checked_and_never_overwritten(server, text):
    path = data_dir() / "toy" / "input.txt"
    path.parent.mkdir(parents=True)
    path.write_bytes(b"\xef\xbb\xbf" + BODY.replace(b"\n", b"\r\n"))
    assert archlab.load_corpus("toy").hash == archlab.load_corpus(text).hash
    path.write_bytes(BODY[:2000])
    with pytest.raises(archlab.ArchlabError, match="does not match the checksum of toy"):
        archlab.load_corpus("toy")
    assert path.read_bytes() == BODY[:2000] and server.requests == 0


def test_an_archive_in_wikitext_103s_layout_is_fetched_once_for_all_splits(server):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for split, body in (("train", BODY), ("valid", b" the cat \n"), ("test", b" a dog sees \n")):
            archive.writestr(f"wikitext-103/wiki.{split}.tokens", body)
    server.reply = (200, None, content.getvalue())
    download = Download(f"{server.url}/all.zip", hashlib.sha256(content.getvalue()).hexdigest())
    member_sum = f"sha1:{hashlib.sha1(BODY).hexdigest()}"
    catalogue.CATALOGUE["toy"] = [
        File(real.name, download, real.checksum and member_sum) for real in CATALOGUE["wikitext-103"]
    ]
    corpus = archlab.load_corpus("toy", "word")
    assert (len(corpus.valid), len(corpus.test), server.requests) == (3, 4, 1)


def test_the_embedded_corpus_needs_no_files_and_repeats_no_paragraph():
    corpus = archlab.load_corpus()
    train = corpus.decode(corpus.train)
    held_out = [part for part in corpus.decode(corpus.valid).split("\n\n") if len(part) > 200]
    assert len(train) > 200_000 and not data_dir().exists()
    assert held_out and not any(f"\n\n{part}\n\n" in train for part in held_out)


def test_the_python_corpus_is_the_standard_library_and_needs_no_download():
    corpus = archlab.load_corpus("python", tokenizer="byte")
    text = (
        corpus.decode(corpus.train) + corpus.decode(corpus.ids("valid")) + corpus.decode(corpus.ids("test"))
    )
    assert inspect.getsource(textwrap.dedent) in text and "class TestCase" in text
    assert "import torch" not in text
    assert len(corpus.train) > 6_000_000  # bytes, of which a run of standard reads about so many


def test_a_corpus_that_cannot_be_fetched_offers_the_python_one(server):
    server.reply = 404, 0, b""
    with pytest.raises(archlab.ArchlabError, match='pass corpus="python"'):
        archlab.load_corpus("toy")
