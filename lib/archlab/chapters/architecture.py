"""Notebook 01."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar

import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from archlab.chapters.chapter import COSTS, Chapter
from archlab.data.corpus import Corpus, load_corpus
from archlab.diagnostics.leaks import influence
from archlab.diagnostics.measures import attention_maps, breakdown
from archlab.display import anatomy, plots
from archlab.model.forward_pass import Mask
from archlab.model.positions import sinusoids
from archlab.runs.run import Run
from archlab.runs.train import build, train
from archlab.workbook.widgets import Explorer, TrainButton


class Architecture(Chapter):
    NOTEBOOK = "01_architecture"
    PLANS: ClassVar = {
        "quick": {"corpus": "embedded", "steps": 150, "size": {"d_model": 64, "n_layers": 2}},
        "reference": {"corpus": ["tinyshakespeare", "wikitext-2"], "steps": 600, "size": {}},
        "large": {"corpus": "wikitext-103", "steps": 20_000}
        | {"size": {"d_model": 256, "max_seq_len": 256, "batch_size": 64}},
    }

    @cached_property
    def corpora(self) -> list[Corpus]:
        chosen = self.amounts.get("tokenizer")
        names = self.amounts["corpus"]
        found = [load_corpus(x, chosen or ("word" if x.startswith("wikitext") else "char")) for x in names]
        sizes = (
            {"corpus": text.name, "tokenizer": text.config.tokenizer, "types": text.vocab_size}
            | {f"{split} tokens": len(text.ids(split)) for split in ("train", "valid", "test")}
            for text in found
        )
        self.table("corpora", pd.DataFrame(sizes))
        return found

    @property
    def settings(self) -> dict[str, Any]:
        steps = self.amounts["steps"]
        return {**self.amounts["size"], "steps": steps, "eval_every": max(1, steps // 10)}

    def show_cost(self, model: Any) -> None:
        parts = breakdown(model)
        assert parts.parameters.sum() == sum(weight.numel() for weight in model.parameters())
        size = "V={0}, d={d_model}, L={n_layers}, T={max_seq_len}".format(
            model.vocab_size, **vars(model.config)
        )
        self.figure("cost", anatomy.cost, parts, f"classic with {size}; no data")

    def show_positions(self, scores: Tensor) -> None:
        table = anatomy.grids({"sinusoidal: the vector added": sinusoids(48, 48), "rotary: q · k": scores})
        labels = {"x": ["feature", "key position"], "y": "position", "value": "value"}
        self.figure("positions", anatomy.heatmaps, table, "no data", **labels)

    def show_masks(self, padding: Tensor, window: Tensor) -> None:
        masks = {
            "causal": Mask(causal=True),
            "causal and padding": Mask(causal=True, padding=padding),
            "causal and a window": Mask(causal=True, custom=window),
        }
        table = anatomy.grids({name: mask.dense(*window.shape).squeeze() for name, mask in masks.items()})
        labels = {"x": "key position", "y": "query position", "value": "hidden (1) or seen (0)"}
        self.figure("masks", anatomy.heatmaps, table, "no data", **labels)

    def _curves(self, name: str, runs: list[tuple[str, Run]], of: str) -> None:
        history = pd.concat(run.history.assign(corpus=run.corpus, variant=label) for label, run in runs)
        self.figure(name, plots.curves, history[["corpus", "variant", "step", "loss", "val_loss"]], of)

    def show_training(self, runs: list[Run]) -> None:
        read_as = " and ".join(f"{text.name} by {text.config.tokenizer}" for text in self.corpora)
        names = [*zip(["baseline", "classic"] * len(runs), runs, strict=False)]
        self._curves("training", names, f"{read_as}, 1 seed, default learning rates")
        shown = ["corpus", "variant", "val_loss", "perplexity", "bits_per_byte", *COSTS]
        self.table("scores", pd.DataFrame(run.summary() for run in runs)[shown])

    def show_outside_check(self, seed: int) -> None:
        if "tinyshakespeare" not in self.amounts["corpus"]:
            return self.show_reference("nanogpt")
        self.keeps_its_size("nanoGPT's recipe", "corpus")
        nano = train("classic", "tinyshakespeare", norm="layer", bias=False, lr=1e-3, steps=2000, seed=seed)
        valid, test = nano.evaluate("valid")["loss"], nano.evaluate("test")["loss"]
        check = {"valid": valid, "test": test, "last tenth": (valid + test) / 2, "reported by nanoGPT": 1.88}
        self.numbers("nanogpt", pd.DataFrame([check]))

    def explore_heads(self, run: Run) -> Explorer:
        text = self.corpora[0]
        line = text.valid[:24]
        maps = attention_maps(run.model, line)
        assert not maps.triu(1).any()

        def heads(layer: int) -> pd.DataFrame:
            return anatomy.grids({f"layer {layer}, head {head}": x for head, x in enumerate(maps[layer])})

        labels: Any = {"x": "key", "y": "query", "value": "attention weight"}
        labels["ticks"] = [text.decode([i]) for i in line]
        self.save("attention", anatomy.heatmaps, heads(0), f"baseline on {text.name}, 1 seed", **labels)
        return Explorer(lambda layer: anatomy.heatmaps(heads(layer), **labels), layer=(range(len(maps)), 0))

    def designer(self, **choices: Any) -> TrainButton:
        text = self.corpora[0]
        explorer = Explorer(
            lambda **options: anatomy.cost(
                breakdown(build("classic", vocab_size=text.vocab_size, **options))
            ),
            **choices,
        )
        fixed = {"variant": "classic", "corpus": text, "steps": self.amounts["steps"]}
        return TrainButton(lambda: fixed | explorer.values)

    def show_cheating(self, pair: Mapping[str, Run]) -> None:
        self._curves("unmasked", [*pair.items()], f"{self.corpora[0].name}, 1 seed")

    @torch.no_grad()
    def honest_losses(self, pair: Mapping[str, Run]) -> pd.DataFrame:
        """Each model's loss on the last token of a window, which has no future to read."""
        valid, rows = self.corpora[0].valid.long(), []
        for name, run in pair.items():
            windows = valid.unfold(0, min(run.settings["max_seq_len"] + 1, len(valid)), 7)[:1000]
            last = torch.cat(
                [run.model.head(run.model.features(x[:, :-1])[:, -1]) for x in windows.split(50)]
            )
            honest = F.cross_entropy(last, windows[:, -1]).item()
            seeming = run.evaluate(audit=False)["loss"]
            rows.append({"model": name, "validation loss": seeming, "loss with no future to read": honest})
        return self.table("unmasked_scores", pd.DataFrame(rows)).round(3)

    def show_influence(self, pair: Mapping[str, Run]) -> None:
        text = self.corpora[0]
        moves = {name: influence(run.model, text.valid[:24], text.vocab_size) for name, run in pair.items()}
        table = anatomy.grids(
            {name: x.pivot_table("change", "changed", "position") for name, x in moves.items()}
        )
        labels = {"x": "position of the logits", "y": "token changed", "value": "largest change in a logit"}
        self.figure("influence", anatomy.heatmaps, table, f"{text.name}, 1 seed", **labels)
