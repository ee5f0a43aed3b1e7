"""The short convolution over the embeddings, against torch's."""

import pytest
import torch
import torch.nn.functional as F

import archlab
from archlab.model.forward_pass import Cache, Mask
from archlab.model.transformer import Lookback
from archlab.training.roles import by_role
from helpers import SMALL, shaken


@pytest.mark.parametrize(("reach", "length"), [(1, 5), (3, 7), (3, 2)])
def test_it_is_a_causal_convolution_with_or_without_a_cache(reach, length):
    torch.manual_seed(0)
    layer, x, cache = Lookback(4, reach), torch.randn(2, length, 4), Cache()
    taps = layer.out.weight.view(4, reach, 4).flip(1).transpose(1, 2)
    expected = x + F.conv1d(F.pad(x.mT, (reach, 0))[..., :-1], taps).mT
    torch.testing.assert_close(layer(x, Mask(True)), expected)
    for place in range(length):
        torch.testing.assert_close(layer(x[:, place, None], Mask(True), cache), expected[:, place, None])
        cache.advance(1)


@pytest.mark.parametrize("kind", ["padding_mask", "mask"])
def test_a_hidden_token_reaches_no_later_one(kind):
    model = shaken(archlab.build(vocab_size=9, embed_previous=2, **SMALL)).eval()
    ids, hidden = torch.tensor([[1, 2, 3, 4, 5], [1, 2, 8, 4, 5]]), torch.arange(5) == 2
    logits = model(ids, **{kind: hidden.expand(2 if kind == "padding_mask" else 5, 5)})
    torch.testing.assert_close(logits[0, 3:], logits[1, 3:])
    assert not torch.allclose(*model(ids)[:, 3])


def test_it_passes_the_audit_starts_at_nothing_and_trains_as_a_matrix():
    model, plain = (archlab.build(vocab_size=9, embed_previous=reach, **SMALL) for reach in (1, 0))
    ids = torch.tensor([[1, 2, 3]])
    assert torch.equal(model(ids), plain(ids)) and archlab.audit(model).passed
    assert model.lookback.out.weight in set(by_role(model)["matrix"])
