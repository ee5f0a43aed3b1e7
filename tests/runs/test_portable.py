"""An exported model, called in every way that torch allows."""

import pytest
import torch
from torch import nn

import archlab
from helpers import TINY


class InPlace(nn.Module):
    """It saves memory when it needs no gradient, in ways that autograd refuses."""

    def __init__(self, d_model):
        super().__init__()
        self.mix = nn.Linear(d_model, d_model)

    def forward(self, x):
        y = self.mix(x)
        with torch.no_grad():
            scale = 1 + self.mix.weight.abs().mean()
        if torch.is_grad_enabled():
            return y.tanh() * scale
        for half in y.chunk(2, -1):
            half.tanh_()
        return y * scale


@pytest.mark.parametrize(
    ("variant", "settings"),
    [("gated-delta", {"max_seq_len": 40}), ("geometric", {}), ("baseline", {"feed_forward": InPlace})],
)
def test_the_logits_are_the_same_with_and_without_gradients(text, tmp_path, variant, settings):
    run = archlab.train(variant, text, **TINY | {"n_layers": 1} | settings)
    graph = torch.export.load(run.export(tmp_path / "out") / "model.pt2").module()
    ids = torch.arange(run.settings["max_seq_len"])[None] % 7
    expected = run.model(ids).detach()
    for mode in (torch.inference_mode, torch.no_grad, torch.enable_grad):
        with mode():
            torch.testing.assert_close(graph(ids), expected, atol=1e-5, rtol=1e-4)
    graph(ids).square().sum().backward()
    assert any(weight.grad is not None and weight.grad.any() for weight in graph.parameters())
