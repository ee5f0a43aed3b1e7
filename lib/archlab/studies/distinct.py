"""Refusing two variants that were asked to differ, and come to the same thing."""

from collections.abc import Collection, Mapping, Sequence
from itertools import combinations, permutations
from typing import Any

import pandas as pd

from archlab.errors import ArchlabError
from archlab.runs.job import Job
from archlab.studies.lineup import Specs, recipe_of
from archlab.studies.tuning import Search
from archlab.variant.idle import MAY_BE_IDLE, idle_among
from archlab.variant.recipe import recorded_parts
from archlab.variant.settings import Settings

# These choose how a run is worked out or watched, so it is no fault that they leave its result alone.
_NEUTRAL = {"fast", "learning_rule", "diagnostics_every", "eval_every", "eval_tokens", "device"}


def _differences(one: Job, other: Job) -> set[str] | None:
    """The settings and options that tell two jobs apart. None if their parts do."""
    found, parts = [], []
    for job in (one, other):
        values = job.settings.identity()
        recorded = recorded_parts(values)
        options = {
            (name, index): x for index, part in enumerate(recorded) for name, x in part.pop("options").items()
        }
        parts.append([values.pop(name, None) for name in ("parts", "layers")])
        found.append({(name, -1): x for name, x in values.items()} | options)
    ours, theirs = found
    differing = {key[0] for key in {*ours, *theirs} if ours.get(key, ...) != theirs.get(key, ...)}
    return differing if parts[0] == parts[1] else None


def check_requests_differ(
    searches: Sequence[Search], specs: Specs, shared: Mapping[str, Any], controls: Collection[str], tune: bool
) -> None:
    """Before training. The same request under two labels is a deliberate repeat, and is let be."""
    recipes = {label: recipe_of(spec, shared)[0] for label, spec in specs.items()}
    for one, other in permutations(searches, 2):
        if one.label in controls or one.point != other.point:
            continue
        if (differing := _differences(one.job, other.job)) is None:
            continue
        differing -= {"diagnostics_every", *["lr"] * (tune and not one.fixed and not other.fixed)}
        if not differing <= MAY_BE_IDLE or not all(
            differing == idle_among(differing, recipes[x.label], x.job.settings).keys() for x in (one, other)
        ):
            continue
        ours, theirs = (recipes[x.label].settings for x in (one, other))
        levelled = [
            name
            for name, field in Settings.model_fields.items()
            if name in shared.keys() - {"lr", *specs[one.label], *specs[other.label]}
            and ours.get(name, field.default) != theirs.get(name, field.default)
        ]
        if levelled or differing:
            cause = (
                f"this study gives both the same {levelled[0]}; give it only to those that should have it"
                if levelled
                else f"they differ only in {min(differing)}, which has no effect on either; leave one out"
            )
            raise ArchlabError(f"{one.label} and {other.label} come to the same thing, since {cause}")


def check_results_differ(searches: Mapping[str, Search], runs: pd.DataFrame) -> None:
    """After training, which shows what nothing could before.

    An option of a user's part may be meant to change only its speed, so that is told and not refused.
    """
    scores = runs.pivot_table(index="seed", columns="variant", values="score", aggfunc="last")
    for one, other in combinations([x for label, x in searches.items() if label in scores], 2):
        paired = scores[[one.label, other.label]].dropna()
        if len(paired) < 2 or (paired[one.label] != paired[other.label]).any():
            continue
        if (differing := _differences(one.job, other.job)) and not differing & _NEUTRAL:
            same = f"the very same loss as {one.label} on every seed, so {' and '.join(sorted(differing))}"
            if differing & {
                name for x in (one, other) for p in x.job.settings.user_parts() for name in p.options
            }:
                other.note(f"it has {same} changed nothing in what it computes")
            else:
                raise ArchlabError(
                    f"{other.label} has {same} had no effect at this size; leave one of them out"
                )
