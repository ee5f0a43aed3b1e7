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
from archlab.display.theme import png
from archlab.errors import WARNED_BY, ArchlabError, brief, unknown
from archlab.notebook import SHOWN_BY
from archlab.studies.compare import compare, time_to_compare
from archlab.studies.live import LIVE, LiveRuns, StoppedError
from archlab.studies.study import Study
from archlab.variant import registry
from archlab.variant.protocols import PROTOCOLS, find_protocol
from archlab.workbook.background import in_background
from archlab.workbook.widgets import as_text, row

_NUMBERS = {
    "steps": "steps",
    "d_model": "width",
    "n_layers": "layers",
    "seeds": "seeds",
    "minutes": "minutes",
}
_REDRAW_SECONDS = 2.0
_WIDE = {"style": {"description_width": "5em"}}


class Panel:
    """`study` is the latest one that it finished, or None."""

    def __init__(
        self, variants: Sequence[str], corpus: Any, protocol: str | None, settings: dict[str, Any]
    ) -> None:
        self.study: Study | None = None
        self.variants = w.SelectMultiple(description="variants", rows=6, **_WIDE)
        self._list_variants()
        self.variants.value = [*variants]
        offered = ["embedded", *catalogue.CATALOGUE]
        hint = "a name or a path (optional)"
        self.corpus = w.Combobox(
            str(corpus or ""),
            options=offered,
            placeholder=hint,
            description="corpus",
            continuous_update=False,
            **_WIDE,
        )
        # A menu whose value is None shows no text, so "" stands for no protocol.
        choices = [*((name, name) for name in PROTOCOLS), ("none: the default size", "")]
        self.protocol = w.Dropdown(options=choices, value=protocol or "", description="protocol", **_WIDE)
        typed = {name: settings.pop(name) for name in _NUMBERS if isinstance(settings.get(name), int)}
        self.numbers = {
            name: w.Text(
                brief(typed[name]) if name in typed else "", description=label, placeholder="usual", **_WIDE
            )
            for name, label in _NUMBERS.items()
        }
        for box in self.numbers.values():
            box.continuous_update, box.layout.width = False, "11em"
        self.worth = w.Checkbox(description="also find its worth in tokens (6 more runs)", indent=False)
        self._settings, self._watch = settings, LiveRuns()
        self.run, self.stop = (
            w.Button(description="Run", button_style="primary"),
            w.Button(description="Stop"),
        )
        self.confirm, self.export = w.Button(description="Confirm"), w.Button(description="Export")
        self.folder = w.Text("paper", description="to folder", **_WIDE)
        self.call, self.expected, self.status, self.warnings, self.result = (w.HTML() for _ in range(5))
        self.curves = w.Image(layout={"display": "none", "align_self": "flex-start", "max_width": "100%"})
        self._inputs = [self.variants, self.corpus, self.protocol, *self.numbers.values(), self.worth]
        for control in self._inputs:
            control.observe(self._describe, "value")
        self.run.on_click(self._run)
        self.stop.on_click(self._stop)
        self.confirm.on_click(self._confirm)
        self.export.on_click(self._export)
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
        given: dict[str, Any] = {
            "corpus": self.corpus.value.strip() or None,
            "protocol": self.protocol.value or None,
        }
        for name, box in self.numbers.items():
            if not re.fullmatch(r"\d{0,18}", text := box.value.strip()):
                raise ArchlabError(f"{box.description} should be a whole number or blank, not {brief(text)}")
            given[name] = int(text) if text else None
        names = list(dict.fromkeys(["baseline", *self.variants.value]))
        chosen = (*self._settings.items(), *given.items())
        return names, {name: value for name, value in chosen if value is not None}

    def _describe(self, *_: Any) -> None:
        if self._listing:
            return
        self.expected.value = "Timing a few steps…"
        try:
            names, given = self.arguments()
            listed = ", ".join([repr(names), *(f"{name}={value!r}" for name, value in given.items())])
            self.call.value = as_text(
                f"study = archlab.compare({listed})" + "\nstudy.gain()" * self.worth.value
            )
            self.expected.value = as_text(time_to_compare(names, given, self.worth.value))
        except ArchlabError as error:
            self.expected.value = as_text(f"This cannot run: {error}")

    def _set_busy(self, busy: bool) -> None:
        for control in (*self._inputs, self.run):
            control.disabled = busy
        self.stop.disabled = not busy
        self.export.disabled = busy or self.study is None
        self.confirm.disabled = busy or self.study is None or self.study.split == "test"

    def _run(self, _: Any) -> None:
        def studied() -> Study:
            names, given = self.arguments()
            given["progress"] = False
            study: Study = compare(names, **given)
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
        self._watch.stop()
        self.status.value = as_text("Stopping after this step…")

    def _start(self, work: Callable[[], Study], button: str) -> None:
        self._set_busy(True)
        self._watch.begin()
        self.warnings.value = ""
        self.status.value = as_text("Reading the corpus, and auditing each variant…")
        self.thread = in_background(lambda: self._work(work, button), self._stop)

    def _warn(self, message: str) -> None:
        if (line := as_text(f"Warning: {message}")) not in self.warnings.value:
            self.warnings.value += line

    def _work(self, work: Callable[[], Study], button: str) -> None:
        LIVE.set(self._watch)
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
            outcome = f"Stopped. Press {button} to go on from here."
        except Exception as error:
            outcome = f"Not finished: {error}"
        self._set_busy(False)
        self.status.value = as_text(outcome)

    def _draw_until(self, done: threading.Event) -> None:
        last = False
        while not last:
            last = done.wait(_REDRAW_SECONDS)
            with suppress(ValueError):  # such as curves with no finite loss
                if len(curves := self._watch.curves()):
                    ended = (curves.step == curves.steps).sum()
                    self.status.value = as_text(
                        f"Training. Runs finished: {ended}; steps in all: {len(curves):,}."
                    )
                    self.curves.value, self.curves.layout.display = png(plots.curves(curves)), None

    def _export(self, _: Any) -> None:
        try:
            assert self.study is not None
            path = self.study.export(self.folder.value)
            aside = sorted(x.name for x in path.parent.glob("earlier-*"))
            kept = f" Earlier exports are kept in {', '.join(aside)} there." * bool(aside)
            self.status.value = as_text(f"Wrote {path}, with the figures and tables beside it.{kept}")
        except Exception as error:
            self.status.value = as_text(f"Not exported: {error}")


def panel(
    variants: Sequence[str] | str | None = None,
    corpus: Any = None,
    protocol: str | None = "screen",
    **settings: Any,
) -> Panel:
    """Controls that run a study against `baseline`. The arguments are where they start.

    The variant is at first the one that you registered last. Any `settings` go to `compare`.
    """
    if protocol is not None:
        find_protocol(protocol)
    if not isinstance(corpus, str | None) and not hasattr(corpus, "__fspath__"):
        raise ArchlabError("the panel takes a corpus's name or path; for anything else, call compare")
    chosen = [*registry.REGISTERED][-1:] or ["classic"] if variants is None else variants
    chosen = (
        [chosen] if isinstance(chosen, str) else [*itertools.islice(chosen, len(registry.variants()) + 1)]
    )
    if stray := [name for name in chosen if name not in registry.variants()]:
        raise unknown("variant", stray[0], registry.variants())
    return Panel(chosen, corpus, protocol, settings)
