"""The output layer and its cross-entropy as one call, which the fast path can then take over."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.overrides import wrap_torch_function


@wrap_torch_function(lambda *tensors: tensors)
def _written_out(input: Tensor, linear_weight: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(input, linear_weight), target)


linear_cross_entropy: Any = getattr(F, "linear_cross_entropy", _written_out)  # torch has it from 2.13
