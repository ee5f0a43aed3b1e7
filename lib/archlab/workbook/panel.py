"""The control panel: a whole study from a few menus and buttons. `background.py` carries that study out."""

import itertools
import re
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from types import FunctionType
from typing import Any

import ipywidgets as w
from IPython import get_ipython

from archlab.data import catalogue
from archlab.display.report import verbatim
from archlab.errors import WARNED_BY, ArchlabError, brief, unknown
from archlab.files import json_hash
from archlab.studies.compare import planned, time_to_compare
from archlab.studies.study import Study, load_study
from archlab.variant import registry
from archlab.variant.protocols import PROTOCOLS, USUAL_PROTOCOL, find_protocol
from archlab.workbook.background import Background
from archlab.workbook.widgets import button, row, show

_NUMBERS = {"steps": "steps", "d_model": "width", "n_layers": "layers", "seeds": "seeds", "runs": "runs"}
_POLL_SECONDS = 0.5
_WIDE = {"style": {"description_width": "5em"}}


def _as_code(value: Any) -> str:
    """A part goes by its name."""
    return value.__name__ if isinstance(value, type | FunctionType) else repr(value)


class Panel:
    """It shows the latest study that any panel began in this store, and keeps nothing of that itself."""

    _newest: "Panel | None" = None  # an older one has most likely been replaced, by a rerun of its cell

    def __init__(
        self, variants: Sequence[str], corpus: Any, protocol: str | None, settings: dict[str, Any]
    ) -> None:
        self._background, self._lock = Background(), threading.RLock()
        self._quiet = self._can_run = False
        self._refused: dict[str, Any] | None = None  # the `about` of a study that a refused Run has hidden
        self._shown: dict[str, Any] | None = None  # that of the one whose choices the controls took
        self._described: list[str] = []  # the identities of the variants whose time is on show
        self._opened: tuple[Any, Study | None] = None, None
        self.variants = w.SelectMultiple(description="variants", rows=6, **_WIDE)
        self._list_variants()
        self.variants.value = [*variants]
        self.corpus = w.Combobox(str(corpus or ""), description="corpus", continuous_update=False, **_WIDE)
        self.corpus.options = catalogue.names()
        self.corpus.placeholder = "a name or a path (optional)"
        # A menu whose value is None shows no text, so "" stands for no protocol.
        choices = [*((name, name) for name in PROTOCOLS), ("none: the default size", "")]
        self.protocol = w.Dropdown(options=choices, value=protocol or "", description="protocol", **_WIDE)
        self.numbers = {}
        for name, label in _NUMBERS.items():
            text = brief(settings.pop(name)) if isinstance(settings.get(name), int) else ""
            look = {"placeholder": "usual", "layout": {"width": "11em"}, **_WIDE}
            self.numbers[name] = w.Text(text, description=label, continuous_update=False, **look)
        self._settings = settings  # those that have no control
        self._where: dict[str, Any] = {"workers": settings.get("workers"), "cluster": settings.get("cluster")}
        self.worth = w.Checkbox(description="also find its worth in tokens (6 more runs)", indent=False)
        self._inputs = [self.variants, self.corpus, self.protocol, *self.numbers.values(), self.worth]
        for control in self._inputs:
            control.observe(self._describe, "value")

        self.run = button("Run", partial(self._press, self._run), button_style="primary")
        self.stop = button("Stop", self._stop)
        self.confirm = button("Confirm", partial(self._press, self._confirm))
        self.export = button("Export", partial(self._press, self._export))
        self.folder = w.Text("paper", description="to folder", **_WIDE)
        self.call, self.expected, self.waiting, self.answer = (w.HTML() for _ in range(4))
        self.heading, self.status, self.warnings, self.result = (w.HTML() for _ in range(4))
        self.curves = w.Image(layout={"display": "none", "align_self": "flex-start", "max_width": "100%"})
        self._describe()

    def _ipython_display_(self) -> None:
        choosing = row(self.variants, w.VBox([self.corpus, self.protocol, self.worth]))
        buttons = row(self.run, self.stop, self.confirm, self.export, self.folder)
        upper = choosing, row(*self.numbers.values()), self.call, self.expected, buttons
        lower = self.heading, self.status, self.warnings, self.curves, self.result
        show(w.VBox([*upper, self.waiting, self.answer, *lower]))
        Panel._newest = self
        self._before_a_cell()
        get_ipython().events.register("pre_run_cell", self._before_a_cell)
        get_ipython().events.register("post_run_cell", self._after_a_cell)
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        seen = None
        while True:
            time.sleep(_POLL_SECONDS)
            with suppress(OSError):  # no study has begun
                changed_at, busy = self._background.folder.stat().st_mtime_ns, self._background.busy
                if busy or (changed_at, busy) != seen:
                    seen = changed_at, busy
                    self.refresh()

    def _before_a_cell(self, *_: Any) -> None:
        self.waiting.value = verbatim("A cell is running, so a button may not answer until that has ended.")

    def _after_a_cell(self, *_: Any) -> None:
        self.waiting.value = ""
        self._list_variants()
        if self is not Panel._newest:
            return
        if self._background.busy:
            self._shown = None  # the cell may have registered its variants
            return self.refresh()
        with suppress(ArchlabError):
            if self._can_run and self._described == [*map(self._identity, self.variants.value)]:
                return
        self._describe()  # since the cell may have edited a variant, or mended a fault

    def _identity(self, name: str) -> str:
        """Another after any edit of the variant, or of a part that the panel gives to them all."""
        return json_hash(registry.look_up(name).with_parts(self._settings)[0].settings.identity())

    def _list_variants(self) -> None:
        """The user's own come first."""
        names = tuple(dict.fromkeys([*reversed(registry.REGISTERED), *registry.variants()]))
        if names != self.variants.options:
            self._set({self.variants: self.variants.value}, names)

    def _set(self, values: dict[w.Widget, Any], names: tuple[str, ...]) -> None:
        """Without timing a step after each change."""
        with self._lock:
            self._quiet, self.variants.options = True, names
            for control, value in values.items():
                control.value = [x for x in value if x in names] if control is self.variants else value
            self._quiet = False

    def arguments(self) -> tuple[list[str], dict[str, Any]]:
        """Those of `compare`, as the controls now stand."""
        keywords = self._settings | {"corpus": self.corpus.value.strip() or None}
        for name, box in self.numbers.items():
            if not re.fullmatch(r"\d{0,18}", text := box.value.strip()):
                raise ArchlabError(f"{box.description} should be a whole number or blank, not {brief(text)}")
            if text:
                keywords[name] = int(text)
        names = list(dict.fromkeys(["baseline", *self.variants.value]))
        keywords = {name: value for name, value in keywords.items() if value is not None}
        return names, {"protocol": self.protocol.value or None} | keywords

    def _as_python(self) -> str:
        names, keywords = self.arguments()
        listed = ", ".join([repr(names), *(f"{name}={_as_code(x)}" for name, x in keywords.items())])
        return f"study = archlab.compare({listed})" + "\nstudy.gain()" * self.worth.value

    def _describe(self, *_: Any) -> None:
        """Show the call that Run would make, and how long it should take, or else why it cannot run."""
        with self._lock:
            if self._quiet:
                return
            self._can_run, self._refused, self.call.value, self.answer.value = False, None, "", ""
            self.expected.value = verbatim("Reading the corpus, and timing a few steps…")
            unheard = WARNED_BY.set(lambda _: None)  # Run gives them
            try:
                self.call.value = verbatim(self._as_python())
                words = time_to_compare(*self.arguments(), self.worth.value) or "Its runs are stored already."
                self._can_run, self._described = True, [*map(self._identity, self.variants.value)]
            except ArchlabError as error:
                words = f"This cannot run: {error}"
            finally:
                WARNED_BY.reset(unheard)
            self.expected.value = verbatim(words)
            self.refresh()

    @property
    def study(self) -> Study | None:
        """The one on show, if it has finished, or else None."""
        background = self._background
        if not (study_id := background.text("study")) or background.about == self._refused:
            return None
        if self._opened[0] != (key := (study_id, background.about, background.status)):
            self._opened = key, None
            with suppress(ArchlabError):  # it has been deleted
                self._opened = key, load_study(study_id, **self._where)
        return self._opened[1]

    def refresh(self) -> None:
        """Show what the store now holds. A panel that is on show does this by itself."""
        with self._lock:
            background = self._background
            about, busy = background.about, background.busy
            if busy and about != self._shown:
                self._shown, self.answer.value = about, ""
                with suppress(KeyError, ValueError, ArchlabError):  # as another version may have written them
                    self._set(dict(zip(self._inputs, about["choices"], strict=True)), self.variants.options)
                    call = self._as_python()
                    self.call.value, self.expected.value = verbatim(call), ""
                    self._can_run = bool(self.variants.value)  # and Run says so, if it cannot
                    if call not in about["call"]:
                        self.expected.value = verbatim("These choices are not those of the study below.")
            hidden = not about or about == self._refused
            heading = f"{'Under way' if busy else 'The last study'}: {about.get('call')}"
            texts = {self.heading: heading, self.status: background.status}
            for box, text in (texts | {self.warnings: background.text("warnings")}).items():
                box.value = "" if hidden or not text else verbatim(text)
            self.result.value = "" if hidden else background.text("result")
            self.curves.value = b"" if hidden else background.read("curves")
            self.curves.layout.display = None if self.curves.value else "none"

            for control in self._inputs:
                control.disabled = busy
            self.run.disabled, self.stop.disabled = busy or not self._can_run, not busy
            self.export.disabled = busy or hidden or not background.read("study")
            confirmed = about.get("confirming") not in (None, background.text("study"))
            self.confirm.disabled = self.export.disabled or confirmed

    def _press(self, action: Callable[[], str], pressed: w.Button) -> None:
        """The second of two clicks finds its button disabled."""
        with self._lock:
            self.refresh()
            if pressed.disabled:
                return
            self.run.disabled = self.confirm.disabled = self.export.disabled = True
            self.answer.value = verbatim(f"{pressed.description}: working…")
            heard = WARNED_BY.set((warnings := list[str]()).append)
            try:
                answer = action()
            except Exception as error:  # left to ipywidgets, it would go to a log that nobody has open
                answer = f"{pressed.description} was refused: {error}"
            finally:
                WARNED_BY.reset(heard)
            self.refresh()
            lines = [answer, *(f"Warning: {x}" for x in dict.fromkeys(warnings))]
            self.answer.value = "".join(map(verbatim, filter(None, lines)))

    def _stop(self, _: Any) -> None:
        self._background.stop()
        self.refresh()

    def _finished(self) -> Study:
        return self.study or load_study(self._background.text("study"))  # which says what is wrong

    def _run(self) -> str:
        self._refused = self._background.about
        names, keywords = self.arguments()
        request = planned(names, keywords)
        about = {"button": "Run", "call": self._as_python(), "gain": self.worth.value, "at": time.time()}
        about |= {"choices": [x.value for x in self._inputs]}
        about |= {"variants": {x: self._identity(x) for x in names}}
        work = partial(Study.carry_out, request, self._where | {"progress": False})
        self._background.start(work, (entrant.job for entrant in request.entrants), about)
        return ""

    def _confirm(self) -> str:
        """The test data can be used once, so it is never spent on code that has been edited since."""
        study, about = self._finished(), self._background.about
        for name, identity in about["variants"].items():
            if not registry.is_variant(name):
                raise ArchlabError(f"run the cell that registers {name} first")
            if self._identity(name) != identity:
                raise ArchlabError(f"{name} has been edited since this study, so press Run first")
        call = about["call"] + "\nstudy = study.confirm()" * ("confirming" not in about)
        about |= {"button": "Confirm", "call": call, "gain": False, "at": time.time(), "confirming": study.id}
        self._background.start(partial(study.confirm, progress=False), study.jobs.values(), about, study.id)
        return ""

    def _export(self) -> str:
        path = self._finished().export(self.folder.value)
        aside = sorted(x.name for x in path.parent.glob("earlier-*"))
        kept = f" Earlier exports are kept in {', '.join(aside)} there." if aside else ""
        return f"Wrote {path}, with the figures and tables beside it.{kept}"


def panel(
    variants: Sequence[str] | str | None = None,
    corpus: Any = None,
    protocol: str | None = USUAL_PROTOCOL,
    **settings: Any,
) -> Panel:
    """Controls that run a study against `baseline`. The arguments are where they start.

    The variant is at first the one that you registered last. Any `settings` go to `compare`.
    """
    if protocol is not None:
        find_protocol(protocol)
    if not isinstance(corpus, str | None) and not hasattr(corpus, "__fspath__"):
        raise ArchlabError("the panel takes a corpus's name or path; for anything else, call compare")
    if variants is None:
        variants = next(reversed(registry.REGISTERED), "classic")
    most = len(registry.variants()) + 1  # so that an endless iterable ends
    chosen = [variants] if isinstance(variants, str) else [*itertools.islice(variants, most)]
    if stray := [name for name in chosen if name not in registry.variants()]:
        raise unknown("variant", stray[0], registry.variants())
    return Panel(chosen, corpus, protocol, settings)
