"""What the commands share: flags made from settings, and printing."""

import json
import math
from collections.abc import Callable, Sequence
from typing import Any

import click

from archlab.files import read_json

json_flag = click.option("--json", "as_json", is_flag=True, help="Print JSON for a script to read.")
corpus_flag = click.option(
    "--corpus",
    help="A catalogue name, a file, a folder or hf:DATASET; the protocol's, or else embedded.",
)
protocol_flag = click.option(
    "--protocol", help="screen, standard or gpu: a size whose verdicts are checked against known results."
)
size_flag = click.option(
    "--size", help="tiny, small, base or large: a preset of d_model, n_layers and n_heads."
)


def pairs(
    context: click.Context | None, flag: click.Parameter, texts: Sequence[str]
) -> dict[str, Any] | None:
    """Each NAME=VALUE, with the value as a number, list or switch if it reads as one."""
    found: dict[str, Any] = {}
    for text in texts:
        from archlab.workbook.runner import parse_value

        name, equals, value = text.partition("=")
        if not (name and equals and value) or (name := name.replace("-", "_")) in found:
            raise click.BadParameter(
                f"{text!r} should be {flag.metavar}, with each name given once", param=flag
            )
        listed = str(flag.metavar).endswith(",B") and not (value.startswith("[") and "],[" not in value)
        found[name] = parse_value(f"[{value}]" if listed else value)
    return found or None


option_flag = click.option(
    "--option",
    "options",
    multiple=True,
    metavar="NAME=VALUE",
    callback=pairs,
    help="An option of your own part.",
)


class WithSettings(click.Command):
    """A command with a flag for each field of an Options class. pydantic does the parsing."""

    def __init__(self, *args: Any, fields: Callable[[], dict[str, Any]], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._fields = fields

    def get_params(self, ctx: click.Context) -> list[click.Parameter]:
        if self._fields is not dict:
            from archlab.model.slots import SLOTS

            for name, field in (fields := self._fields()).items():
                if name == "parts":  # a run's record of what the slots were given
                    continue
                flag = "--" + name.replace("_", "-")
                choices = [c for c in getattr(field.annotation, "__args__", ()) if isinstance(c, str)]
                choices = [c for c in choices if c != "own"] + ["FILE.py:NAME"] * (name in SLOTS)
                if name == "layers":
                    option = click.Option([flag], type=read_json, metavar="JSON", help=field.description)
                elif field.annotation is bool:
                    option = click.Option([f"{flag}/--no-{flag[2:]}"], default=None, help=field.description)
                else:
                    option = click.Option(
                        [flag], metavar="|".join(choices) or "VALUE", help=field.description
                    )
                self.params.append(option)
            for name, slot in SLOTS.items() if "layers" in fields else ():
                if name not in fields and (slot.in_network or "lr" in fields):
                    flag, text = "--" + name.replace("_", "-"), f"Your own {name.replace('_', ' ')}."
                    self.params.append(click.Option([flag], metavar="FILE.py:NAME", help=text))
            self._fields = dict
        return super().get_params(ctx)


def run_fields(*without: str) -> dict[str, Any]:
    from archlab.variant.settings import Settings

    return {name: field for name, field in Settings.model_fields.items() if name not in without}


def model_fields() -> dict[str, Any]:
    from archlab.model.config import ModelConfig

    return dict(ModelConfig.model_fields)


def sampling_fields() -> dict[str, Any]:
    from archlab.model.generation import Sampling

    return dict(Sampling.model_fields)


def given(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None}


def _plain(value: Any) -> Any:
    """JSON has no NaN or infinity, so those become null."""
    if hasattr(value, "to_dict"):
        value = value.to_dict("records")
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def show(as_json: bool, data: Any, text: str) -> None:
    click.echo(json.dumps(_plain(data), indent=1) if as_json else text)
