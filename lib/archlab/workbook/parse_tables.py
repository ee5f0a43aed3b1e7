"""A trained parser's trees, as the tables that `text_plots.tree` draws."""

import re
import time
from functools import cached_property

import pandas as pd

from archlab.errors import ArchlabError
from archlab.runs.run import Run
from archlab.tasks.parsing.conllu import DEPREL, FORM, HEAD, Sentence
from archlab.tasks.parsing.task import predict
from archlab.tasks.parsing.treebank import Treebank, read_splits

_MOST_WORDS = 30  # that one picture can hold
# English treebanks cut "don't" into "do" and "n't", and "it's" into "it" and "'s".
_WORD = re.compile(r"\w+(?=n't\b)|n't\b|'(?:s|m|d|re|ve|ll)\b|\w+|[^\w\s]", re.IGNORECASE)


class ParserView:
    """A parser's run, with the treebank that it learned from."""

    def __init__(self, run: Run, treebank: Treebank) -> None:
        self.run, self.treebank = run, treebank

    @cached_property
    def sentences(self) -> dict[str, list[Sentence]]:
        """Those of each split."""
        return read_splits(self.treebank.origin)[2]

    def words_per_second(self) -> float:
        """How fast it parses the test split on this machine."""
        model, trees = self.run.model, self.treebank.trees("test")
        began = time.perf_counter()
        predict(model, self.treebank.tokenizer, trees)
        return len(trees.heads) / (time.perf_counter() - began)

    def tree(self, sentence: Sentence) -> pd.DataFrame:
        """DataFrame[form, head, label, gold_head, gold_label] for one of the treebank's sentences."""
        return self._parse(sentence).assign(gold_head=sentence.heads, gold_label=sentence.column(DEPREL))

    def tree_of_text(self, text: str) -> pd.DataFrame:
        """DataFrame[form, head, label]. Each word takes the tags that it first had in training, if any."""
        forms = _WORD.findall(text.replace("’", "'"))
        if not 1 <= len(forms) <= _MOST_WORDS:
            raise ArchlabError(f"type from 1 to {_MOST_WORDS} words")
        seen = {word[FORM]: word for sentence in self.sentences["train"][::-1] for word in sentence.words}
        words = []
        for number, form in enumerate(forms, 1):
            tags = seen.get(form, ["_"] * HEAD)[FORM + 1 : HEAD]
            words.append([str(number), form, *tags, "_", "_", "_", "_"])
        return self._parse(Sentence(words=words))

    def _parse(self, sentence: Sentence) -> pd.DataFrame:
        lexicon = self.treebank.tokenizer
        heads, labels, _ = predict(self.run.model, lexicon, lexicon.encode([sentence], trees=False))
        return pd.DataFrame({"form": sentence.column(FORM), "head": heads, "label": labels})
