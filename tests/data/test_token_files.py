"""nanoGPT's and llm.c's token files, against the ids that were written into them."""

import math
import pickle
from itertools import pairwise

import numpy as np
import pytest
import tokenizers
import torch
from hypothesis import given
from hypothesis import strategies as st

import archlab
from archlab.data import token_files
from helpers import TINY, prose, same_weights

pytestmark = pytest.mark.filterwarnings("ignore:the tokenizer of", "ignore:.*is already tokens")
IDS = np.random.default_rng(0).integers(0, 300, 4000)


def write(path, ids, kind="<u2", magic=None):
    path.parent.mkdir(exist_ok=True)
    header = np.array([magic, 1, len(ids)] + [0] * 253, "<i4").tobytes() if magic else b""
    path.write_bytes(header + np.asarray(ids).astype(kind).tobytes())
    return path


def splits(corpus):
    return [ids[:].tolist() for ids in (corpus.train, corpus.valid, corpus.test)]


@pytest.mark.parametrize("form", [("<u2",), ("<u4",), ("<i8",), ("<u2", 20240520), ("<u4", 20240801)])
def test_one_file_is_cut_like_a_text_and_never_copied(tmp_path, form):
    corpus = archlab.load_corpus(write(tmp_path / "mes données.bin", IDS, *form))
    assert splits(corpus) == [x.tolist() for x in np.split(IDS, [3600, 3800])]
    assert corpus.vocab_size == 300 and not list(corpus.folder.glob("*.ids"))


def test_shards_are_joined_and_held_out_splits_have_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(token_files, "_HELD_OUT", 100)
    for name, part in zip(("train_01", "train_02", "val_00"), np.split(IDS, [999, 3000]), strict=True):
        write(tmp_path / f"web/web_{name}.bin", part, magic=20240520)
    assert splits(archlab.load_corpus(tmp_path / "web")) == [
        x.tolist() for x in (IDS[:3000], IDS[-200:-100], IDS[-100:])
    ]
    alone = archlab.load_corpus(write(tmp_path / "all.bin", IDS))
    assert splits(alone) == [x.tolist() for x in np.split(IDS, [3800, 3900])]


@given(st.lists(st.integers(1, 199), unique=True, max_size=4), st.slices(200))
def test_pieces_index_like_one_array(tmp_path_factory, cuts, where):
    path, edges = write(tmp_path_factory.getbasetemp() / "a.bin", IDS[:200]), [0, *sorted(cuts), 200]
    tokens = token_files.Tokens([(path, 2 * a, b - a, 2) for a, b in pairwise(edges)])
    places = torch.arange(200).view(20, 10).flip(0)
    assert tokens[where].tolist() == IDS[:200][where].tolist()
    assert tokens[places].tolist() == IDS[places].tolist() and tokens[-1] == IDS[199]


def test_nanogpts_folder_trains_as_its_text_does(tmp_path, text, monkeypatch):
    symbols = sorted(set(prose()))
    ids = [symbols.index(x) for x in prose()]
    plain = archlab.load_corpus(text)
    write(tmp_path / "char/train.bin", ids[: len(plain.train)])
    write(tmp_path / "char/val.bin", ids[len(plain.train) :])
    (tmp_path / "char/meta.pkl").write_bytes(pickle.dumps({"itos": dict(enumerate(symbols))}))
    ours = archlab.train(corpus=tmp_path / "char", **TINY)
    monkeypatch.setenv("ARCHLAB_RUNS", str(tmp_path / "other"))
    theirs = archlab.train(corpus=plain, **TINY)
    assert same_weights(ours.model, theirs.model) and ours.generate("the", 9) == theirs.generate("the", 9)
    assert ours.bits_per_byte == pytest.approx(theirs.bits_per_byte, rel=0.01)


def test_with_no_tokenizer_it_trains_on_ids_and_an_edit_is_seen(tmp_path):
    path = write(tmp_path / "a.bin", IDS)
    with pytest.warns(archlab.ArchlabWarning, match="tokenizer='gpt2'"):
        run = archlab.train(corpus=path, **TINY | {"protocol": "screen"})
    assert math.isnan(run.bits_per_byte) and len(archlab.load_run(run.id).generate("1 2", 3).split()) == 5
    write(path, IDS[::-1])
    with pytest.raises(archlab.ArchlabError, match="no longer the text"):
        run.evaluate("test")


def test_bad_files_are_refused_with_the_cause(tmp_path):
    path = write(tmp_path / "a.bin", IDS, magic=20240520)
    for content, cause in [
        (path.read_bytes()[:-2], "should hold 4,000 tokens"),
        (path.read_bytes()[1025:], "odd number of bytes"),
        (b"PK\x03\x04\0\0", "a checkpoint"),
        (b"", "too small"),
    ]:
        path.write_bytes(content)
        with pytest.raises(archlab.ArchlabError, match=cause):
            archlab.load_corpus(path)
    write(path, IDS)
    for meta, cause in [({"itos": {0: "a"}}, "token id 299"), ({"itos": math.sqrt}, "only plain data")]:
        (tmp_path / "meta.pkl").write_bytes(pickle.dumps(meta))
        with pytest.raises(archlab.ArchlabError, match=cause):
            archlab.load_corpus(path)


def fitted(path):
    made = tokenizers.ByteLevelBPETokenizer()
    made.train_from_iterator([prose()], 300, special_tokens=["<|endoftext|>"], show_progress=False)
    made.save(str(path))
    return made


def test_tokens_beside_their_text_are_read_only_by_the_tokenizer_that_made_them(tmp_path, text):
    made, folder = fitted(named := tmp_path / "named.json"), tmp_path / "both"
    ids = made.encode(prose(300, 1)).ids
    write(folder / "train.bin", ids)
    (folder / "input.txt").write_bytes(text.read_bytes())
    assert archlab.load_corpus(folder).hash == archlab.load_corpus(text).hash
    assert archlab.load_corpus(folder, named).train[:].tolist() == ids[: len(ids) * 9 // 10]
    with pytest.warns(archlab.ArchlabWarning, match="no word tokenizer is fitted"):
        archlab.load_corpus(folder / "train.bin", "word")

    symbols = sorted(set(prose()))  # as in nanoGPT's shakespeare_char
    write(folder / "train.bin", [symbols.index(x) for x in prose(300, 2)])
    (folder / "meta.pkl").write_bytes(pickle.dumps({"itos": dict(enumerate(symbols))}))
    corpus = archlab.load_corpus(folder)
    assert corpus.decode(corpus.train[:99]) == prose(300, 2)[:99]
    for other in (named, "bpe"):
        assert archlab.load_corpus(folder, other).hash == archlab.load_corpus(text, other).hash
    with pytest.raises(archlab.ArchlabError, match="come with their own tokenizer"):
        archlab.load_corpus(folder / "train.bin", named)


@pytest.mark.parametrize("kind", ["<u2", "<u4", "<i8"])
@pytest.mark.parametrize("size", [4, 65, 300, 50_257, 262_145, 1_000_000])
def test_the_width_of_ids_is_found(tmp_path, kind, size):
    size, rng = min(size, np.iinfo(kind).max * 7 // 8), np.random.default_rng(size)
    ids = (size * rng.random(4000) ** (8 if size > 2**16 else 1)).astype(int)  # common tokens have low ids
    assert splits(archlab.load_corpus(write(tmp_path / "a.bin", ids, kind)))[0] == ids[:3600].tolist()


@pytest.mark.parametrize(
    ("ids", "dtype"), [(IDS % 65, "uint8"), (IDS % 256, np.uint8), (np.r_[2**21, IDS[1:]], torch.int32)]
)
def test_an_unclear_width_is_refused_until_it_is_given(tmp_path, ids, dtype):
    path = write(tmp_path / "a.bin", ids, "<i4" if dtype is torch.int32 else "u1")
    with pytest.raises(archlab.ArchlabError, match="unclear; set dtype"):
        archlab.load_corpus(path)
    assert splits(archlab.load_corpus(path, dtype=dtype))[0] == ids[:3600].tolist()


@pytest.mark.parametrize("kind", ["uint16", "uint32"])
@pytest.mark.parametrize(("keys", "values"), [(100, 10), (100, 2), (50_257, 4), (65_536, 10)])
def test_large_and_small_ids_in_turn_are_never_read_as_wider_ones(tmp_path, kind, keys, values):
    rng = np.random.default_rng(0)
    ids = np.stack([rng.integers(10, keys, 2000), rng.integers(0, values, 2000)], 1).ravel()
    with pytest.raises(archlab.ArchlabError, match="unclear; set dtype"):
        archlab.load_corpus(path := write(tmp_path / "a.bin", ids, kind))
    assert splits(archlab.load_corpus(path, dtype=kind))[0] == ids[:3600].tolist()


def test_widths_that_disagree_are_refused(tmp_path):
    write(tmp_path / "mixed/train.bin", IDS)
    write(tmp_path / "mixed/val.bin", IDS[::-1], "<u4")
    with pytest.raises(archlab.ArchlabError, match="different widths"):
        archlab.load_corpus(tmp_path / "mixed")
    with pytest.raises(archlab.ArchlabError, match="another size for dtype='uint32'"):
        archlab.load_corpus(write(tmp_path / "a.bin", IDS, magic=20240520), dtype="uint32")
    with pytest.raises(archlab.ArchlabError, match="set dtype"):
        archlab.load_corpus(write(tmp_path / "padded.bin", np.r_[-100, IDS], "<i4"))


def test_no_caption_says_that_token_files_were_read_by_char(tmp_path):
    corpus = archlab.load_corpus(write(tmp_path / "web.bin", IDS))
    study = archlab.compare(["baseline", "classic"], corpus, 2, tune=False, audit=False, workers=1, **TINY)
    for page in (corpus._repr_html_(), archlab.load_study(study.id)._repr_html_()):
        assert "web.bin (token files)" in page and "read by" not in page


def test_a_text_named_bin_is_still_a_text(text):
    assert archlab.load_corpus(text).hash == archlab.load_corpus(text.rename(text.with_suffix(".bin"))).hash
