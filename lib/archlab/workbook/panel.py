"""The control panel: a whole study from a few menus and buttons."""

import itertools
import re
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import ipywidgets as w
from IPython import get_ipython
from IPython.display import display

from archlab.data import catalogue
from archlab.display import plots
from archlab.display.report import verbatim
from archlab.display.theme import png
from archlab.errors import WARNED_BY, ArchlabError, brief, unknown
from archlab.progress import SHOWN_BY
from archlab.studies.compare import compare, time_to_compare
from archlab.studies.live import LIVE, LiveRuns, StoppedError
from archlab.studies.study import Study
from archlab.variant import registry
from archlab.variant.protocols import PROTOCOLS, USUAL_PROTOCOL, find_protocol
from archlab.workbook.widgets import button, in_background, row

_NUMBERS = {"steps": "steps", "d_model": "width", "n_layers": "layers", "seeds": "seeds", "runs": "runs"}
_REDRAW_SECONDS = 2.0
_WIDE = {"style": {"description_width": "5em"}}


class Panel:
    """`study` is the latest one that it finished, or None."""

    def __init__(
        self, variants: Sequence[str], corpus: Any, protocol: str | None, settings: dict[str, Any]
    ) -> None:
        self.study: Study | None = None
        self._live = LiveRuns()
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
        self.worth = w.Checkbox(description="also find its worth in tokens (6 more runs)", indent=False)
        self._inputs = [self.variants, self.corpus, self.protocol, *self.numbers.values(), self.worth]
        for control in self._inputs:
            control.observe(self._describe, "value")

        self.run = button("Run", self._run, button_style="primary")
        self.stop = button("Stop", self._stop)
        self.confirm = button("Confirm", self._confirm)
        self.export = button("Export", self._export)
        self.folder = w.Text("paper", description="to folder", **_WIDE)
        self.call, self.expected, self.status, self.warnings, self.result = (w.HTML() for _ in range(5))
        self.curves = w.Image(layout={"display": "none", "align_self": "flex-start", "max_width": "100%"})
        self._set_busy(False)
        self._describe()
        if shell := get_ipython():
            shell.events.register("post_run_cell", self._list_variants)

    def _ipython_display_(self) -> None:
        choosing = row(self.variants, w.VBox([self.corpus, self.protocol, self.worth]))
        buttons = row(self.run, self.stop, self.confirm, self.export, self.folder)
        upper = choosing, row(*self.numbers.values()), self.call, self.expected
        display(w.VBox([*upper, buttons, self.status, self.warnings, self.curves, self.result]))

    def _list_variants(self, *_: Any) -> None:
        """The user's own come first. This runs after every cell, so a new one appears at once."""
        names = tuple(dict.fromkeys([*reversed(registry.REGISTERED), *registry.variants()]))
        if names != self.variants.options:
            chosen, self._listing = [name for name in self.variants.value if name in names], True
            self.variants.options = names
            self.variants.value = chosen
        self._listing = False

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

    def _describe(self, *_: Any) -> None:
        """Show the call that Run would make, and how long it should take."""
        if self._listing:
            return
        self.expected.value = "Timing a few steps…"
        try:
            names, keywords = self.arguments()
            listed = ", ".join([repr(names), *(f"{name}={value!r}" for name, value in keywords.items())])
            gain = "\nstudy.gain()" if self.worth.value else ""
            self.call.value = verbatim(f"study = archlab.compare({listed}){gain}")
            self.expected.value = verbatim(time_to_compare(names, keywords, self.worth.value))
        except ArchlabError as error:
            self.expected.value = verbatim(f"This cannot run: {error}")

    def _set_busy(self, busy: bool) -> None:
        for control in (*self._inputs, self.run):
            control.disabled = busy
        self.stop.disabled = not busy
        self.export.disabled = busy or self.study is None
        self.confirm.disabled = busy or self.study is None or self.study.split == "test"

    def _run(self, _: Any) -> None:
        def studied() -> Study:
            names, keywords = self.arguments()
            keywords["progress"] = False
            study: Study = compare(names, **keywords)
            self.study = study  # which can be exported even if the rest is stopped
            if self.worth.value:
                study.gain()
            return study

        self.study, self.result.value = None, ""
        self._start(studied, "Run")

    def _confirm(self, _: Any) -> None:
        if self.study:
            self._start(self.study.confirm, "Confirm")

    def _stop(self, *_: Any) -> None:
        self._live.stop()
        self.status.value = verbatim("Stopping after this step…")

    def _start(self, work: Callable[[], Study], pressed: str) -> None:
        self._set_busy(True)
        self._live.begin()
        self.warnings.value = ""
        self.status.value = verbatim("Reading the corpus, and auditing each variant…")
        self.thread = in_background(lambda: self._work(work, pressed), self._stop)

    def _warn(self, message: str) -> None:
        if (line := verbatim(f"Warning: {message}")) not in self.warnings.value:
            self.warnings.value += line

    def _work(self, work: Callable[[], Study], pressed: str) -> None:
        LIVE.set(self._live)
        WARNED_BY.set(self._warn)
        SHOWN_BY.set(lambda found: setattr(self.result, "value", found._repr_html_()))
        done = threading.Event()
        (drawing := threading.Thread(target=self._draw_until, args=[done], daemon=True)).start()
        try:
            try:
                study = work()
            finally:  # before the card times its steps
                done.set()
                drawing.join()
            self.study, self.result.value, outcome = study, study._repr_html_(), "Finished."
        except (StoppedError, KeyboardInterrupt):
            outcome = f"Stopped. Press {pressed} to go on from here."
        except Exception as error:
            outcome = f"Not finished: {error}"
        self._set_busy(False)
        self.status.value = verbatim(outcome)

    def _draw_until(self, done: threading.Event) -> None:
        last = False
        while not last:
            last = done.wait(_REDRAW_SECONDS)
            with suppress(ValueError):  # such as curves with no finite loss
                if len(curves := self._live.curves()):
                    ended = (curves.step == curves.steps).sum()
                    self.status.value = verbatim(
                        f"Training. Runs finished: {ended}; steps in all: {len(curves):,}."
                    )
                    self.curves.value, self.curves.layout.display = png(plots.curves(curves)), None

    def _export(self, _: Any) -> None:
        try:
            assert self.study is not None
            path = self.study.export(self.folder.value)
            aside = sorted(x.name for x in path.parent.glob("earlier-*"))
            kept = f" Earlier exports are kept in {', '.join(aside)} there." if aside else ""
            self.status.value = verbatim(f"Wrote {path}, with the figures and tables beside it.{kept}")
        except Exception as error:
            self.status.value = verbatim(f"Not exported: {error}")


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
