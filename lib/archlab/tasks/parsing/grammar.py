"""A small generated treebank, for trying the parser offline. Its scores say nothing about real language."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, field

_WORDS = {
    "DET": "the a every this",
    "ADJ": "old small green quiet clever",
    "NOUN": "cat farmer river letter garden teacher boat window",
    "VERB": "sees finds paints follows carries",
    "ADV": "often slowly never",
}
_OF_NOUNS, _OF_VERBS = "of with", "near after with"  # "with" is ambiguous, so no parser gets every arc


@dataclass(eq=False)
class _Word:
    form: str
    tag: str
    label: str
    before: list["_Word"] = field(default_factory=list)
    after: list["_Word"] = field(default_factory=list)

    def in_order(self, head: "_Word | None" = None) -> Iterator[tuple["_Word", "_Word | None"]]:
        for word in [*self.before, self, *self.after]:
            yield from [(self, head)] if word is self else word.in_order(self)


def generated_conllu(sentences: int = 600) -> str:
    dice = random.Random(0)

    def word(tag: str, label: str, forms: str = "") -> _Word:
        choices = (forms or _WORDS[tag]).split()
        return _Word(choices[int(dice.random() * len(choices))], tag, label)  # random() alone is stable

    def noun(label: str, depth: int, prepositions: str = "") -> _Word:
        head = word("NOUN", label)
        head.before = [word("ADP", "case", prepositions)] if prepositions else []
        head.before += [word("DET", "det"), *(word("ADJ", "amod") for _ in range(2) if dice.random() < 0.25)]
        if depth and dice.random() < 0.25:
            head.after.append(noun("nmod", depth - 1, _OF_NOUNS))
        elif depth and dice.random() < 0.2:
            head.after.append(clause("acl:relcl", depth - 1, word("PRON", "nsubj", "that")))
        return head

    def clause(label: str, depth: int, subject: _Word) -> _Word:
        verb = word("VERB", label)
        verb.before = [subject, *[word("ADV", "advmod")] * (dice.random() < 0.3)]
        verb.after = [noun("obj", depth), *[noun("obl", 0, _OF_VERBS)] * (dice.random() < 0.4)]
        return verb

    lines = []
    for number in range(1, sentences + 1):
        root = clause("root", 2, noun("nsubj", 1))
        root.after.append(word("PUNCT", "punct", "."))
        pairs = list(root.in_order())
        place = {None: 0} | {one: index for index, (one, _) in enumerate(pairs, 1)}
        lines.append(f"# sent_id = generated-{number}")
        lines += [
            f"{place[w]}\t{w.form}\t_\t{w.tag}\t_\t_\t{place[head]}\t{w.label}\t_\t_" for w, head in pairs
        ]
        lines.append("")
    return "\n".join(lines) + "\n"
