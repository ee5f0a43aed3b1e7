"""Which task a run's settings ask for."""

from archlab.data.corpus import Corpus
from archlab.data.recall import Recall
from archlab.training.language import LanguageTask
from archlab.training.loop import Task
from archlab.training.recall import RecallTask
from archlab.training.settings import Settings

Data = Corpus | Recall


def make_task(data: Data, settings: Settings) -> Task:
    return RecallTask(settings) if isinstance(data, Recall) else LanguageTask(data, settings)
