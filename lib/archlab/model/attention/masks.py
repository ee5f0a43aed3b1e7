from dataclasses import dataclass

import torch
from torch import Tensor

from archlab.errors import ArchlabError


@dataclass(frozen=True)
class Mask:
    """Which keys a query may not see. True means hidden, as in `nn.MultiheadAttention`.

    The parts stay apart so that a kernel can honour `causal` and `padding` without a T x S tensor.
    """

    causal: bool = False
    padding: Tensor | None = None  # [B, S]
    custom: Tensor | None = None  # broadcasts against [B, H, T, S]
    bias: Tensor | None = None  # added to the scores, by a kernel that `takes_bias`

    def __post_init__(self) -> None:
        for part in (self.padding, self.custom):
            if part is not None and (kind := getattr(part, "dtype", type(part).__name__)) != torch.bool:
                raise ArchlabError(f"a mask must be boolean, in a tensor with True = hidden, not {kind}")

    def hidden_keys(self, k: Tensor) -> Tensor | None:
        """The padding, as booleans that broadcast against k [B, H, S, Dh]."""
        if self.padding is None:
            return None
        if self.padding.shape not in ((len(k), k.shape[-2]), (1, k.shape[-2])):
            raise ArchlabError(
                f"a mask does not fit: padding must be [B, S] = {[len(k), k.shape[-2]]}, "
                f"not {list(self.padding.shape)}"
            )
        return self.padding[:, None, :, None]

    def dense(self, n_queries: int, n_keys: int, device: torch.device | None = None) -> Tensor:
        """Booleans that broadcast against [B, H, T, S]. The queries are the last T of the S positions."""
        hidden = torch.full((n_queries, n_keys), self.causal, device=device).triu(n_keys - n_queries + 1)
        try:
            if self.padding is not None:
                hidden = hidden | self.padding[:, None, None, :]
            return hidden if self.custom is None else hidden | self.custom
        except (RuntimeError, IndexError):
            raise ArchlabError(
                f"a mask does not fit {n_queries} queries and {n_keys} keys: padding must be [B, S] "
                "and a custom mask must broadcast against [B, H, T, S]"
            ) from None
