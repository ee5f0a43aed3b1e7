"""A diagonal state-space layer, which can stand in a block where the feed-forward does."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from archlab.errors import ArchlabError
from archlab.model.forward_pass import Mask

_CHUNK = 32
_FORGOTTEN = -60.0  # exp of less than this would soon be denormal, which some processors are slow at


def scan(u: Tensor, rate: Tensor) -> Tensor:
    """h_n = exp(rate)·h_(n−1) + u_n for u [S, B, T] and rate [S] ≤ 0, with no loop over positions.

    Each chunk is one product with a triangle of decays. The chunks' ends obey a recurrence of their own.
    """
    (states, rows, length), size = u.shape, min(u.shape[-1], _CHUNK)
    places = torch.arange(size, device=u.device)
    decay = (rate[:, None, None] * (places - places[:, None]).clamp_min(0)).clamp_min(_FORGOTTEN).exp().triu()
    h = (F.pad(u, (0, -length % size)).reshape(states, -1, size) @ decay).view(states, rows, -1, size)
    if length > size:
        before = F.pad(scan(h[..., :-1, -1], rate * size), (1, 0))
        fading = (rate[:, None] * (places + 1)).clamp_min(_FORGOTTEN).exp()
        h = h.addcmul(before[..., None], fading[:, None, None, :])
    return h.flatten(2)[..., :length]


class StateSpace(nn.Module):
    """h_n = exp(ΔA) ⊙ h_(n−1) + Δ ⊙ Bx_n and y_n = Ch_n + D ⊙ x_n. B is `up`, C is `out` and D is `skip`."""

    raw_inputs = True

    def __init__(self, d_model: int, *, ssm_states: int) -> None:
        super().__init__()
        self.up = nn.Linear(d_model, ssm_states, bias=False)
        self.out = nn.Linear(ssm_states, d_model, bias=False)
        self.skip = nn.Parameter(torch.zeros(d_model))
        # A starts at −1 and Δ from 0.03 to 3, so that states remember from one token to about thirty.
        self.decay = nn.Parameter(torch.ones(ssm_states).expm1().log())
        self.interval = nn.Parameter(torch.logspace(-1.5, 0.5, ssm_states).expm1().log())

    def forward(self, x: Tensor, mask: Mask) -> Tensor:
        """[B, T, D] -> [B, T, D]. A padded token adds nothing to the state."""
        return self.forward_cached(x, mask, {})

    def forward_cached(self, x: Tensor, mask: Mask, state: dict[str, Tensor]) -> Tensor:
        if mask.custom is not None:
            raise ArchlabError("a state-space layer sums over all earlier tokens, so it takes no custom mask")
        subset = mask.subset
        u = subset.spread(self.up(x)) if subset else self.up(x)
        if mask.padding is not None:
            u = u.masked_fill(mask.padding[:, -u.shape[1] :, None], 0.0)
        with torch.autocast(x.device.type, enabled=False):
            interval = F.softplus(self.interval) + 1e-4
            u = (u * interval).permute(2, 0, 1)
            length = u.shape[-1]
            u = torch.cat([state["h"], u], -1) if state else u
            h = scan(u, -interval * F.softplus(self.decay))[..., -length:]
            state["h"] = h[..., -1:]
        h = h.permute(1, 2, 0).contiguous()
        return self.out(subset.gather(h) if subset else h).addcmul(x, self.skip)
