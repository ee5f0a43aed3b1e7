"""Notebook 08. Nothing here registers a variant, so the one that was registered last is the reader's."""

from typing import Any, ClassVar

import pandas as pd
import torch
import torch.nn.functional as F
from IPython.display import display
from torch import Tensor, nn

from archlab.chapters.chapter import LARGE, QUICK, REFERENCE, WIDE, Chapter
from archlab.diagnostics.leaks import influence
from archlab.display import anatomy, charts, plots
from archlab.errors import ArchlabError
from archlab.model.slots import name_of
from archlab.runs.job import Job
from archlab.runs.train import build
from archlab.studies.audits import audited
from archlab.studies.compare import compare
from archlab.studies.script import Script
from archlab.studies.study import Study
from archlab.variant import registry
from archlab.variant.built_in import FAMILIES
from archlab.variant.registry import resolve

EXAMPLE = "smeared keys"  # the variant of the committed results
_SHOWN = ["variant", "lr", "mean", "difference", "ci_low", "ci_high", "verdict", "parameters"]
_FULL = {"rivals": list(FAMILIES), "recall": {"d_model": 64, "steps": 300, "batch_size": 32}, "asides": {}}
_TINY = {"d_model": 16, "n_heads": 2, "n_layers": 2, "max_seq_len": 16, "steps": 8}


class WrappingKeys(nn.Module):
    """A planted leak: `roll` hands the first position the last token's key."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, (k + k.roll(1, -2)) / 2, v, attn_mask=~mask)


class PlainKernel(nn.Module):
    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        return (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(mask, -torch.inf).softmax(-1) @ v


class PlainMixer(nn.Module):
    def __init__(self, d_model: int, n_heads: int) -> None:
        super().__init__()
        self.n_heads, self.qkv, self.out = (
            n_heads,
            nn.Linear(d_model, 3 * d_model),
            nn.Linear(d_model, d_model),
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.n_heads, -1)).permute(2, 0, 3, 1, 4)
        return self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class YourOwnVariant(Chapter):
    NOTEBOOK = "08_your_own_variant"
    PLANS: ClassVar = {
        "quick": QUICK
        | {"steps": 60, "seeds": 3, "few_seeds": 2, "audit": True, "rivals": ["classic", "tied"]}
        | {"size": {"d_model": 64, "n_layers": 2}, "asides": _TINY | {"audit": False, "seeds": 2}}
        | {"recall": _TINY | {"recall_pairs": 4, "audit": False, "seeds": 2}},
        "reference": REFERENCE
        | _FULL
        | {"steps": 200, "size": {"d_model": 128, "n_layers": 2}, "rival_size": {"d_model": 64}},
        "large": LARGE | _FULL | {"size": WIDE},
    }

    @property
    def idea(self) -> str:
        if not registry.REGISTERED:
            raise ArchlabError(
                "no variant is registered; end the cell of section 1 with archlab.register(...)"
            )
        return [*registry.REGISTERED][-1]

    @property
    def leads_with_reference(self) -> bool:
        return False

    def committed(self, file: str) -> Any:
        """Those results are the example's, and would only mislead beside another idea's."""
        return super().committed(file) if self.idea == EXAMPLE else None

    def use(self, text: Any) -> None:
        """Say what is under test, from here on."""
        self.text = self.overrides(corpus=text or self.amounts["corpus"])["corpus"]
        vars(self).pop("data", None)
        self.changed += ["corpus"] * (text is not None and "corpus" not in self.changed)
        recipe = registry.look_up(self.idea)
        pieces = [f"{slot}={name_of(part)}" for slot, part in recipe.filled()]
        pieces += [f"{name}={value!r}" for name, value in {**recipe.options, **recipe.changes}.items()]
        print(f"Your idea is {self.idea!r} ({', '.join(pieces) or 'no change'}). The text is {self.text!r}.")

    def _fitted(self, size: dict[str, Any]) -> dict[str, Any]:
        """With the idea's own sizes in place of the notebook's, and room for all its `layers`."""
        if not registry.REGISTERED:
            return size
        recipe = registry.look_up(self.idea)
        deep = (
            {"n_layers": len(recipe.changes.get("layers", ()))}
            if len(recipe.changes.get("layers", ())) > size.get("n_layers", 0)
            else {}
        )
        return (
            size | deep | {name: x for name, x in recipe.changes.items() if name in size and name != "task"}
        )

    @property
    def settings(self) -> dict[str, Any]:
        return self._fitted(super().settings)

    @property
    def aside(self) -> dict[str, Any]:
        """The budget of the further questions, which `quick` asks of much smaller models."""
        given: Any = {name: self.amounts[name] for name in ("steps", "seeds") if name in self.changed}
        return self._fitted({**self.budget, **self.amounts["asides"], **given, **self.resized})

    def audit(self) -> None:
        """Raises an error, after showing the report, if the idea fails."""
        display(audited(self.idea, Job.read(self.idea, self.text, self.settings)))

    def show_leak(self) -> None:
        shape = {name: x for name, x in self.settings.items() if name not in ("tokenizer", "vocab_size")}
        models = {"a planted leak": ("baseline", {"kernel": WrappingKeys}), self.idea: (self.idea, {})}
        moves = {
            name: influence(build(variant, vocab_size=65, zero_init=False, **shape, **its), ids, 65)
            for name, (variant, its) in models.items()
            for ids in [torch.arange(min(12, shape.get("max_seq_len", 12)))]
        }
        table = anatomy.grids(
            {name: x.pivot_table("change", "position", "changed") for name, x in moves.items()}
        )
        labels = {"x": "token changed", "y": "prediction at", "value": "largest change in a logit"}
        self.figure(
            "leak", anatomy.heatmaps, table, "untrained models; all above the diagonal must be grey", **labels
        )

    def from_panel(self, panel: Any) -> Study | None:
        """Its study, if that is of the idea and the text as they now stand."""
        study, now = panel.study, Script().add({self.idea: {"variant": self.idea}}, {})
        if study is None or self.idea not in study.jobs:
            return None
        job, then = study.jobs[self.idea], study.request.script.lines.values()
        codes = [
            [x.code for x in its.user_parts()] for its in (job.settings, resolve(self.idea, {}).settings)
        ]
        same_text = "corpus" not in self.changed or job.corpus.origin == self.data.origin
        return study if codes[0] == codes[1] and {*now.lines.values()} <= {*then} and same_text else None

    def keep(self, study: Study, protocol: str) -> None:
        """Save the verdict's figure. The larger profiles also run the study that the panel offers."""
        self.save("verdict", plots.verdicts, study.table, self.tested(study))
        if self.profile != "quick":
            corpus = self.text if "corpus" in self.changed else None
            found = compare(["baseline", self.idea], corpus, protocol=protocol, **self.where)
            self.table("standard", found.table)
            display(found)

    def show_blends(self, study: Study) -> None:
        """Only for a part that has the example's `blend`."""
        weights = study.runs_of(self.idea)[0].model.named_parameters()
        if blends := [x for name, x in weights if name.endswith(".blend") and x.ndim == 4]:
            table = pd.DataFrame(
                {"layer": layer, "head": head, "lag": lag, "share": share}
                for layer, blend in enumerate(blends)
                for lag, shares in enumerate(blend.softmax(0).flatten(1).tolist())
                for head, share in enumerate(shares)
            )
            view = {"x": "lag", "y": "share", "by": "head", "across": "layer"}
            self.result("blends", charts.lines, table, f"{self.scale(study)}, 1 seed", **view)

    @property
    def grid(self) -> dict[str, list[Any]]:
        """The idea's first whole-number option, as it is and doubled; if it has none, the weight decay."""
        recipe = registry.look_up(self.idea)
        values = {name: recipe.options.get(name, x.default) for name, x in recipe.arguments().items()}
        whole = ({name: [x, 2 * x]} for name, x in values.items() if type(x) is int and x > 0)
        return next(whole, {"weight_decay": [0.05, 0.1]})

    def show_grid(self, study: Study) -> None:
        self.result("grid", plots.tuning, study.tuning, f"{self.scale(study)}, the tuning seed")

    def show_ladder(self) -> None:
        budget = self.aside
        steps = budget.pop("steps")
        rungs = {"steps": [max(1, steps // 2), max(2, steps), 2 * max(2, steps)]}
        ladder = self.confirmed(compare(["baseline", self.idea], ladder=rungs, **budget))
        caption = f"{self.scale(ladder.first, 'd={d_model}, L={n_layers}')}, {self.sample(ladder.first)}"
        self.result("ladder", plots.ladder, ladder.table, caption)
        self.numbers("trend", ladder.trend)

    def show_tasks(self, study: Study) -> None:
        self.keeps_its_size("Recall")
        task = self._fitted({**self.how, **self.amounts["recall"], "task": "recall", "n_layers": 1})
        found = {"recall": self.confirmed(compare(["baseline", self.idea], **task))}
        longer = 4 * study.settings["baseline"]["max_seq_len"]
        with self.if_possible():
            found[f"text, {longer} tokens a window"] = study.at_length(longer)
        table = pd.concat(its.table.assign(corpus=name) for name, its in found.items())
        caption = "recall at d={d_model}, L={n_layers}, {steps} steps".format(**task)
        self.result("tasks", plots.verdicts, table, f"{caption}; {self.tested(study)}")

    def show_harness(self) -> None:
        plain: Any = {"plain kernel": {"kernel": PlainKernel}, "plain mixer": {"mixer": PlainMixer}}
        table = self.confirmed(compare(plain, **self.aside)).table.dropna(subset="twin")
        columns = ["twin", "twin_difference", "twin_ci_low", "twin_ci_high", "twin_verdict"]
        self.numbers("harness", table[["variant", *columns]])

    def show_combined(self, pairs: dict[str, dict[str, Any]]) -> None:
        tables = []
        for label, spec in pairs.items():
            study = compare({spec["variant"]: {}, label: spec}, baseline=spec["variant"], **self.aside)
            table = self.confirmed(study).table
            tables.append(table[table.variant == label].assign(control=spec["variant"]))
        self.numbers("combined", pd.concat(tables)[["control", *_SHOWN]])

    def show_field(self) -> None:
        names = list(dict.fromkeys(["baseline", self.idea, *self.amounts["rivals"]]))
        budget = self._fitted(self.aside | self.amounts.get("rival_size", {}) | self.resized)
        field = self.confirmed(compare(names, **budget), self.amounts["few_seeds"])
        table = field.timed_table.drop(columns="train_seconds")
        table["family"] = table.variant.map(FAMILIES).fillna("notebook 08")
        self.result("all_variants", plots.loss_by_cost, table, self.tested(field))
