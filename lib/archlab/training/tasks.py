"""The data, network and task that a run's settings ask for."""

from typing import Any

from archlab.data.corpus import Corpus, DataConfig, load_corpus
from archlab.data.generated import Generated
from archlab.data.lexicon import Lexicon
from archlab.data.treebank import Treebank, load_treebank
from archlab.models.language_model import LanguageModel
from archlab.models.parser import Parser
from archlab.training.generated import RecallTask, SortingTask
from archlab.training.language import LanguageTask
from archlab.training.loop import Task
from archlab.training.parsing import ParsingTask
from archlab.training.settings import Settings

Data = Corpus | Generated | Treebank
# What each task reports beside its loss.
MEASURES = {
    "language": [],
    "recall": ["accuracy"],
    "sort": ["accuracy", "kendall_tau", "exact_match"],
    "parse": ["uas", "las", "uas_no_punct", "las_no_punct", "gold_tags", "shared_sentences"],
}


def load_data(source: Any, settings: Settings) -> Data:
    if settings.task == "parse":
        return load_treebank(source, settings.tags, settings.encoding)
    if settings.task == "language":
        return load_corpus(source, **settings.model_dump(include=set(DataConfig.model_fields)))
    return Generated(settings.task)


def make_task(data: Data, settings: Settings) -> Task:
    if isinstance(data, Generated):
        return RecallTask(settings) if data.name == "recall" else SortingTask(settings)
    return ParsingTask(data, settings) if isinstance(data, Treebank) else LanguageTask(data, settings)


def make_parser(lexicon: Lexicon, settings: Settings) -> Parser:
    sizes = lexicon.vocab_size, len(lexicon.labels)
    return Parser(settings.model, *sizes, lexicon.dropout, settings.encoder, settings.seed)


def make_model(data: Data, settings: Settings) -> LanguageModel | Parser:
    if isinstance(data, Treebank):
        return make_parser(data.tokenizer, settings)
    return LanguageModel(settings.model, data.vocab_size, settings.seed)
