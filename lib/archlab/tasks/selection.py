"""The data, network and task that a run's settings ask for."""

from typing import Any

from archlab.data.corpus import Corpus, DataConfig, load_corpus
from archlab.errors import ArchlabError
from archlab.model.transformer import make_language_model
from archlab.tasks.generated import CopyingTask, Generated, RecallTask, SortingTask
from archlab.tasks.language import LanguageTask
from archlab.tasks.own import OwnData, OwnTask
from archlab.tasks.parsing.lexicon import Lexicon
from archlab.tasks.parsing.network import Parser
from archlab.tasks.parsing.task import ParsingTask
from archlab.tasks.parsing.treebank import Treebank, load_treebank
from archlab.training.config import TrainingConfig
from archlab.training.loop import Task

Data = Corpus | Generated | OwnData | Treebank
# What each task reports beside its loss.
MEASURES = {
    "language": [],
    "recall": ["accuracy"],
    "copy": ["accuracy"],
    "own": ["accuracy"],
    "sort": ["accuracy", "kendall_tau", "exact_match"],
    "parse": ["uas", "las", "uas_no_punct", "las_no_punct", "gold_tags", "shared_sentences"],
}
_GENERATED: dict[str, Any] = {"recall": RecallTask, "copy": CopyingTask, "sort": SortingTask}


def load_data(source: Any, settings: TrainingConfig) -> Data:
    idle = [name for name in ("text_column", "train_files", "dtype") if getattr(settings, name) is not None]
    if idle and settings.task != "language":
        raise ArchlabError(f"{idle[0]} says how to read a corpus, and task={settings.task!r} reads none")
    if settings.task == "parse":
        return load_treebank(source, settings.tags, settings.encoding)
    if settings.task == "language":
        return load_corpus(source, **settings.model_dump(include=set(DataConfig.model_fields)))
    if part := settings.own("task"):
        return OwnData(part, settings.vocab_size or 0)
    return Generated(settings.task)


def make_task(data: Data, settings: TrainingConfig) -> Task:
    if isinstance(data, OwnData):
        return OwnTask(data, settings)
    if isinstance(data, Generated):
        return _GENERATED[data.name](settings)
    return ParsingTask(data, settings) if isinstance(data, Treebank) else LanguageTask(data, settings)


def make_parser(lexicon: Lexicon, settings: Any) -> Parser:
    sizes = lexicon.vocab_size, len(lexicon.labels)
    return Parser(settings.model, *sizes, lexicon.dropout, settings.encoder, settings.seed)


def make_model(data: Data, settings: Any) -> Any:
    if isinstance(data, Treebank):
        return make_parser(data.tokenizer, settings)
    return make_language_model(settings.model, data.vocab_size, settings.seed)
