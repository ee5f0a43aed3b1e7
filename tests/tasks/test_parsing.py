import gzip
import json
import os
import unicodedata
from pathlib import Path

import pytest
import torch
from udtools import udeval

import archlab
from archlab import ArchlabError, ArchlabWarning
from archlab.cli import main
from archlab.runs.job import Job
from archlab.runs.migrate import as_scored
from archlab.runs.parsers import parser_settings
from archlab.tasks.parsing.conllu import read_conllu
from archlab.tasks.parsing.grammar import generated_conllu
from archlab.tasks.parsing.task import ParsingTask
from archlab.tasks.parsing.treebank import load_treebank
from helpers import count_parameters, same_weights

REAL_DATA = Path(os.environ.get("ARCHLAB_DATA", "nowhere"))
SMALL = {"d_model": 32, "n_layers": 1, "steps": 40, "batch_size": 4, "device": "cpu"}
ODD = """\
# newdoc id = a	b
# text = Vámonos al 10 000 #1 _ 猫
1-2	Vámonos	_	_	_	_	_	_	_	_
1	Vamos	ir	VERB	v	Mood=Imp	0	root	0:root	_
2	nos	yo	PRON	_	_	1	obj:never-seen	1:obj	Gloss=us all
2.1	fue	ir	VERB	_	_	_	_	1:conj	CopyOf=1
3	10 000	10 000	NUM	_	_	1	unheard	1:obl	_
4	#1	#	SYM	_	_	3	nmod	3:nmod	_
5	_	_	X	_	_	3	det	_	_
6	猫\u2028é	猫	NOUN	_	_	1	punct	_	SpaceAfter=No

"""
GOOD = "1\tcats\t_\tNOUN\t_\t_\t2\tnsubj\t_\t_\n2\tpurr\t_\tVERB\t_\t_\t0\troot\t_\t_\n\n"


@pytest.fixture(scope="module")
def parser(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ARCHLAB_RUNS", str(tmp_path_factory.mktemp("runs")))
        return archlab.train_parser("generated", **SMALL)


@pytest.fixture
def save(tmp_path):
    def write(content, name="mes phrases é.conllu"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


def assert_official(parser, gold, tmp_path):
    archlab.annotate(parser, gold, tmp_path / "system.conllu")
    theirs = udeval.evaluate(*(udeval.load_conllu_file(str(p)) for p in (gold, tmp_path / "system.conllu")))
    ours = archlab.score_parser(parser, gold)
    assert 0 < ours["las"] < ours["uas"] < 100
    assert (ours["uas"], ours["las"]) == pytest.approx(
        (100 * theirs["UAS"].f1, 100 * theirs["LAS"].f1), abs=1e-9
    )


def test_scores_equal_the_official_scorers(parser, save, tmp_path):
    assert_official(parser, save(ODD + generated_conllu(80).replace("\tnsubj\t", "\tnsubj:pass\t")), tmp_path)


@pytest.mark.parametrize("name", ["ud-english-ewt/en_ewt", "ud-french-sequoia/fr_sequoia"])
def test_scores_equal_the_official_scorers_on_real_treebanks(name, tmp_path):
    dev, test = (REAL_DATA / f"{name}-ud-{split}.conllu" for split in ("dev", "test"))
    if not test.exists():
        pytest.skip("needs this treebank in ARCHLAB_DATA")
    assert_official(archlab.train_parser(dev, **SMALL), test, tmp_path)


def test_punctuation_can_be_left_out(parser, save):
    gold = save(generated_conllu(30).replace("\tpunct\t", "\tpunct:x\t") + ODD)
    found = read_conllu(save(archlab.annotate(parser, gold), "out.conllu"), True)
    pairs = [
        pair
        for a, b in zip(read_conllu(gold, True), found, strict=True)
        for pair in zip(a.words, b.words, strict=True)
    ]
    right = [word[6] == ours[6] for word, ours in pairs if not word[7].startswith("punct")]
    assert archlab.score_parser(parser, gold)["uas_no_punct"] == pytest.approx(100 * sum(right) / len(right))


@pytest.mark.parametrize("encoder", ["bilstm", "transformer", "poh"])
def test_each_encoder_learns_and_ignores_its_batch(encoder, save):
    run = archlab.train_parser("generated", encoder, **SMALL | {"steps": 80})
    assert run.evaluate("test")["las"] > 70 and run.corpus == "generated"
    alone = archlab.annotate(run, save(ODD))
    assert archlab.annotate(run.id, save(ODD + generated_conllu(20))).startswith(alone)
    ids = torch.randint(20, (1, 9, 8))
    padded = torch.cat([ids, torch.full((1, 4, 8), -1)], 1)
    torch.testing.assert_close(run.model(padded)[0][:, :9, :9], run.model(ids)[0], atol=1e-4, rtol=1e-4)


def test_the_encoders_are_of_matched_size():
    sizes = []
    for encoder in ("bilstm", "transformer", "poh"):
        bank, settings = parser_settings("generated", encoder, 1, device="cpu", precision="fp32")
        sizes.append(
            count_parameters(Job.read(settings.pop("variant"), bank, settings).trainer().model.stack)
        )
    assert max(sizes) < 1.01 * min(sizes)


def test_an_epoch_holds_each_sentence_once():
    job = Job.read("baseline", "generated", {"task": "parse", "batch_size": 2})
    task = ParsingTask(job.corpus, job.settings)
    for epoch in range(2):
        batches = [task.batch(epoch * task.batches_per_epoch + i)[1] for i in range(task.batches_per_epoch)]
        found = sorted(row[row >= 0].tolist() for heads in batches for row in heads)
        trees = job.corpus.trees("train")
        assert found == sorted(
            trees.heads[a : a + n].tolist() for a, n in zip(trees.starts, trees.lengths, strict=True)
        )
        assert max(heads.numel() for heads in batches) <= 128


def test_a_parser_resumes_exactly(parser):
    with pytest.raises(ZeroDivisionError):
        archlab.train_parser("generated", callbacks=[lambda _, row: 1 / (row["step"] - 33)], **SMALL)
    assert same_weights(archlab.train_parser("generated", **SMALL).model, parser.model)


def test_annotating_changes_two_columns_and_needs_no_trees(parser, save):
    def blanked(text):
        rows = [line.split("\t") for line in text.split("\n")]
        return "\n".join("\t".join([*r[:6], "_", "_", *r[8:]] if r[0].isdigit() else r) for r in rows)

    source = "# only a comment\n\n" + ODD + GOOD
    annotated = archlab.annotate(parser, save(blanked(source)))
    assert blanked(annotated) == blanked(source) and annotated == archlab.annotate(parser, save(source))
    archlab.annotate(parser, save(source.replace("\t0\troot", "\t-1\troot")), packed := save("", "out.gz"))
    assert gzip.decompress(packed.read_bytes()).decode() == annotated
    for sentence in read_conllu(save(annotated), True):  # which refuses anything but a tree with one root
        assert all((word[6] == "0") == (word[7] == "root") for word in sentence.words)


@pytest.mark.parametrize("positions", ["rotary", "learned"])
def test_a_very_long_sentence(save, positions):
    long = "".join(
        f"{i}\tcat\t_\tNOUN\t_\t_\t{i - 1}\t{'nmod' if i > 1 else 'root'}\t_\t_\n" for i in range(1, 701)
    )
    run = archlab.train_parser(
        save(long + "\n" + GOOD * 4), "transformer", positions=positions, **SMALL | {"steps": 2}
    )
    assert len(read_conllu(save(archlab.annotate(run, save(long))), True)[0].words) == 700


SAVED = {
    "CRLF and a BOM": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "no last blank line": lambda text: text.rstrip(),
    "more blank lines": lambda text: "\n" + text.replace("\n\n", "\n \t\n\n"),
    "trailing spaces": lambda text: text.replace("_\n", "_ \t\n"),
    "joined files": lambda text: text.replace("\n\n", "\n\n\ufeff"),
}


@pytest.mark.parametrize("how", SAVED)
def test_a_file_as_people_save_it(parser, save, how):
    text = generated_conllu(5) + ODD
    clean, other = save(text), save(SAVED[how](text), "other.conllu")
    assert load_treebank(other).hash == load_treebank(clean).hash
    assert archlab.annotate(parser, other) == archlab.annotate(parser, clean)


def test_decomposed_accents_are_the_same_words(save):
    assert (
        load_treebank(save(unicodedata.normalize("NFD", ODD * 5))).hash == load_treebank(save(ODD * 5)).hash
    )


@pytest.mark.parametrize(
    ("bad", "line", "cause"),
    [
        (GOOD.replace("\t", " "), 4, "tabs, not spaces"),
        (GOOD.replace("\troot", ""), 5, "this has 9"),
        (GOOD.replace("purr", ""), 5, "column 2 is empty"),
        (GOOD.replace("2\tpurr", "3\tpurr"), 5, "ID should be 2"),
        (GOOD[:-1] + GOOD, 6, "blank line missing"),
        (GOOD.replace("\t2\tnsubj", "\t7\tnsubj"), 4, "from 0 to 2"),
        (GOOD.replace("\t2\tnsubj", "\t²\tnsubj"), 4, "from 0 to 2"),
        (GOOD.replace("\t2\tnsubj", "\t_\tnsubj"), 4, "need a HEAD"),
        (GOOD.replace("\t2\tnsubj", "\t0\tnsubj"), 5, "second root"),
        ("# note\n" + GOOD.replace("\t0\troot", "\t1\troot"), 5, "cycle"),
        ("".join(f"{i}\ta\t_\t_\t_\t_\t0\tx\t_\t_\n" for i in range(1, 5002)), 5004, "at most 5,000"),
    ],
    ids=range(11),
)
def test_a_malformed_line_is_named(save, bad, line, cause):
    with pytest.raises(ArchlabError, match=f"mes phrases é.conllu, line {line}: .*{cause}"):
        archlab.train_parser(save(GOOD + bad))


def test_the_ways_to_give_splits_and_shared_sentences(save, tmp_path):
    files = {"train": save(GOOD * 40, "x-train.conllu"), "dev": save(ODD, "x-dev.conllu")}
    assert list(load_treebank(files).splits) == ["train", "valid"]
    files["test"] = save(GOOD * 2 + ODD, "x-test.conllu")
    assert load_treebank(tmp_path).hash == load_treebank(files).hash
    assert [len(trees.lengths) for trees in load_treebank(files["train"]).splits.values()] == [36, 2, 2]
    run = archlab.train(corpus=files, task="parse", **SMALL | {"steps": 2})
    assert [archlab.load_run(run.id).evaluate(s)["shared_sentences"] for s in ("valid", "test")] == [0, 2]


def test_tags_are_used_only_when_asked_for_and_present(parser, save):
    bare = save("".join(GOOD.replace(tag, "_").replace(other, "_") for tag, other in [("NOUN", "VERB")] * 4))
    with pytest.warns(ArchlabWarning, match="has none"):
        assert not archlab.score_parser(parser, bare)["gold_tags"]
    assert not archlab.train_parser(bare, **SMALL | {"steps": 2}).evaluate()["gold_tags"]
    blind, text = archlab.train_parser("generated", tags=False, **SMALL), generated_conllu(9)
    assert archlab.score_parser(blind, save(text)) == archlab.score_parser(
        blind, save(text.replace("DET", "X"))
    )


def test_the_shell(save, tmp_path, capsys):
    bank, flags = save(generated_conllu(60)), ["--d-model", "16", "--n-layers", "1", "--steps", "5"]
    main(["parse", "train", str(bank), "--test", str(save(ODD, "t.conllu")), *flags, "--json"])
    trained = json.loads(capsys.readouterr().out)
    main(["parse", "score", trained["id"], str(tmp_path / "t.conllu"), "--no-punctuation"])
    said = capsys.readouterr().out
    assert f"UAS {trained['scores']['test']['uas_no_punct']:.2f}" in said
    assert "gold tags, punctuation not scored); 0 of 1 sentences" in said
    main(["parse", "annotate", trained["id"], str(bank)])
    assert capsys.readouterr().out == archlab.annotate(trained["id"], bank)


def test_mistakes(parser, save, text):
    source = save(GOOD)
    for call, cause in [
        (lambda: archlab.annotate(parser, source, source), "is the input"),
        (lambda: archlab.annotate(parser, save("", "empty.conllu")), "no sentences"),
        (
            lambda: archlab.annotate(archlab.train(corpus=text, **SMALL | {"steps": 1}), source),
            "not a parser",
        ),
        (lambda: archlab.annotate(parser, source, source.parent), "no plain file"),
        (lambda: archlab.annotate(parser, GOOD), "not its text"),
        (lambda: archlab.train_parser({"train": [source]}), "not a list"),
        (lambda: archlab.train_parser(load_treebank("generated"), tags=False), "loaded with its tags"),
        (lambda: parser.generate("the"), "is a parser"),
        (lambda: archlab.train_parser(source), "too few"),
        (lambda: archlab.train_parser("generate"), "did you mean 'generated'"),
        (lambda: archlab.train_parser(encoder="lstm"), "did you mean 'bilstm'"),
        (lambda: archlab.train_parser(routing="soft"), "BiLSTM"),
        (lambda: archlab.train(corpus=text, encoder="bilstm"), "only for task='parse'"),
    ]:
        with pytest.raises(ArchlabError, match=cause):
            call()
    assert source.read_text() == GOOD


def test_passages_that_training_has_too_are_not_scored_and_short_sentences_are(save):
    sentences = [f"{block}\n\n" for block in generated_conllu().strip().split("\n\n")]
    train = save("".join(sentences[:100]) + GOOD, "train.conllu")
    dev = save(GOOD + ODD + "".join(sentences[20:40]) + ODD, "dev.conllu")
    treebank = load_treebank({"train": train, "dev": dev})
    scores = archlab.train_parser(treebank, **SMALL).evaluate("valid")
    assert (scores["sentences"], scores["shared_sentences"], scores["left_out_sentences"]) == (3, 1, 20)
    assert "20 valid sentence(s) repeat the training text" in treebank.caveat
    assert len(as_scored(treebank, treebank.whole.hash).trees("valid").lengths) == 23
    with pytest.raises(ArchlabError, match="the whole valid split"):
        load_treebank({"train": train, "dev": train})
