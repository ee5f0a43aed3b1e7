"""Which parameters are decayed. With a gradient of 0, decay alone moves a weight."""

import pytest
import torch
from torch import nn

import archlab
from archlab.training.optimizers import Optimizers
from archlab.training.roles import by_role, parameter_groups
from helpers import SMALL, resolve

SHAPES = {"row": (1, 16), "wide": (1, 1, 16), "by_head": (1, 2, 1, 1), "column": (16, 1), "one": (1, 1)}


class Marked(nn.Module):
    def __init__(self, d_model):
        super().__init__()
        self.gains = nn.ParameterDict({name: torch.ones(shape) for name, shape in SHAPES.items()})
        self.norm = nn.LayerNorm((2, 8))
        self.layer, self.free_layer, self.listed_layer, self.whole = (nn.Linear(16, 16) for _ in range(4))
        for name in ("table", "rates", "poles", "listed", "listed_not", "own_bias_table"):
            self.register_parameter(name, nn.Parameter(torch.ones(4, 4)))
        self.rates._no_weight_decay = self.free_layer.weight._no_weight_decay = True
        self.whole._no_weight_decay, self.poles._optim = True, {"weight_decay": 0.0}

    def no_weight_decay(self):
        return {"listed", "listed_layer", "absent"}

    def no_weight_decay_keywords(self):
        return {"bias_table"}

    def forward(self, x):
        return self.layer(x)


@pytest.mark.parametrize("slot", ["feed_forward", "mixer"])
@pytest.mark.parametrize("optimizer", ["muon", "adamw", "sgd", torch.optim.AdamW])
def test_only_unmarked_matrices_are_decayed(slot, optimizer):
    given = SMALL | {slot: Marked, "optimizer": optimizer, "weight_decay": 0.5, "device": "cpu"}
    model, settings = archlab.build(vocab_size=8, **given), resolve("baseline", given)
    part = next(module for module in model.modules() if type(module).__name__ == "Marked")
    for weight in model.parameters():
        weight.data.fill_(1.0)
        weight.grad = torch.zeros_like(weight)
    Optimizers(model, settings, model.code).step(0.1, lambda: 0.0, torch.zeros(()))
    moved = {name for name, weight in part.named_parameters() if (weight != 1).any()}
    assert moved == {"layer.weight", "table", "listed_not"}


def test_a_marked_matrix_keeps_its_role_and_rate():
    model = archlab.build(vocab_size=8, feed_forward=Marked, **SMALL)
    part, groups = model.stack.blocks[0].feed_forward.own, parameter_groups(model, resolve("baseline", {}))
    found = {
        x: (group["role"], group["lr"], group["weight_decay"]) for group in groups for x in group["params"]
    }
    assert len(found) == sum(len(group["params"]) for group in groups) == len([*model.parameters()])
    assert found[part.layer.weight] == ("matrix", 0.02, 0.05)
    assert found[part.free_layer.weight] == ("matrix", 0.02, 0.0)
    assert found[part.rates] == ("other", 0.008, 0.0)
    assert found[part.gains["wide"]] == ("vector", 0.012, 0.0)


def test_a_table_is_an_embedding_in_a_kernel_too():
    class Tabled(nn.Module):
        def __init__(self, n_heads, head_dim):
            super().__init__()
            self.table = nn.Embedding(4, head_dim)

        def forward(self, q, k, v, mask):
            return v + self.table.weight[0]

    model = archlab.build(vocab_size=8, kernel=Tabled, **SMALL)
    assert model.stack.blocks[0].attention.kernel.own.table.weight in set(by_role(model)["embedding"])
