"""What a reader must know before trusting a verdict."""

from collections.abc import Iterator, Mapping

import pandas as pd
from torch import nn

from archlab.models.parts.survey import throwaway
from archlab.models.parts.user_part import user_parts
from archlab.runs.train import Job
from archlab.tasks.selection import make_model
from archlab.training.roles import by_role


def of_parts(job: Job) -> Iterator[str]:
    """Ways in which a user's part is not trained as its control is."""
    if not job.code:
        return
    with throwaway():
        model = make_model(job.corpus, job.settings)
    settings, plain = job.settings, set(by_role(model)["other"])
    for part in user_parts(model):
        if part.place in model.survey.loud:
            yield (
                f"the output of {part.part.name} does not start at 0 as its control's does, which "
                "alone can move a short run by 0.04 nats; pass zero_init=False to start both alike"
            )
        # Weights as large as one of the control's, which the user did not leave to AdamW on purpose.
        for _, module in part.theirs():
            silent = not (hasattr(module, "parameter_roles") or hasattr(part.own, "parameter_roles"))
            silent &= not hasattr(part.own, "optimizers") and not isinstance(module, nn.Linear | nn.Embedding)
            for name, weight in module.named_parameters(recurse=False):
                large = (
                    weight in plain
                    and weight.numel() >= settings.d_model**2
                    and settings.d_model in weight.shape
                )
                if silent and large and settings.optimizer == "muon" and not settings.own("optimizer"):
                    yield (
                        f"AdamW trains {type(module).__name__}.{name}, while Muon trains its control's "
                        "matrices; give it a role in `parameter_roles`"
                    )
    mixers = [layer.own("mixer") or layer.own("block") for layer in settings.each_layer()]
    if settings.positions == "rotary" and all(part and not part.positioned for part in mixers):
        yield "no layer asks for `rotate`, so the model has no positions while its control has rotary ones"


def of_twins(
    table: pd.DataFrame, twins: Mapping[str, str], jobs: Mapping[str, Job]
) -> Iterator[tuple[str, str]]:
    """Beating or matching a twin proves little if the twin is weak."""
    rows = table.set_index("variant")
    for label, twin in twins.items():
        if rows.verdict[twin] == "worse":
            if rows.twin_verdict[label] in ("better", "equivalent"):
                gap = rows.difference[twin]
                yield (
                    label,
                    f"its twin {twin} is {gap:.2f} nats worse than the control, so matching it proves little",
                )
        elif _gave_up_positions(jobs[label]) and (rows.verdict[twin] != "equivalent"):
            yield (
                label,
                (
                    f"its twin {twin} lacks baseline's rotary positions and is much weaker, so "
                    "beating it proves little; ask for `rotate` in your forward, or list baseline too"
                ),
            )


def _gave_up_positions(job: Job) -> bool:
    part = job.settings.own("mixer") or job.settings.own("block")
    return bool(part and not part.positioned)
