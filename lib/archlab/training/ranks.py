"""One run on several processes that `torchrun` started. Each takes some of every batch's rows.

All run the same program. The first alone scores, calls callbacks and writes, and tells the others the result.
"""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from archlab.errors import ArchlabError
from archlab.files import torchrun_rank

T = TypeVar("T")
_PATIENCE = timedelta(hours=12)  # the others wait while the first scores; torchrun ends them if it dies


@dataclass(frozen=True)
class Ranks:
    """The processes that share a run, as one of them sees it. By default it is alone."""

    rank: int = 0
    size: int = 1

    @property
    def first(self) -> bool:
        return self.rank == 0

    def from_first(self, work: Callable[[], T]) -> T:
        """Have the first do `work`, and give all its result, or its refusal."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [None, None]
        try:
            outcome[0] = work() if self.first else None
        except ArchlabError as error:
            outcome[1] = str(error)
        dist.broadcast_object_list(outcome, 0, device=torch.device("cpu"))
        if outcome[1] is not None:
            raise ArchlabError(outcome[1])
        result: T = outcome[0]
        return result

    def from_all(self, value: T) -> list[T]:
        found = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(found, value)
        return found

    def rows(self, batch: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """This process's."""
        return tuple(part.tensor_split(self.size)[self.rank] for part in batch)

    def add_up(self, loss: Tensor, weights: Sequence[Tensor]) -> Tensor:
        """Sum the loss and each gradient over the processes. A gradient that none of them has stays None."""
        if self.size == 1:
            return loss
        has = torch.tensor([weight.grad is not None for weight in weights], dtype=torch.uint8)
        dist.all_reduce(has, dist.ReduceOp.MAX)
        used = [weight for weight, anywhere in zip(weights, has.tolist(), strict=True) if anywhere]
        for weight in used:
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad.to_dense()
        parts: list[Any] = [loss, *(weight.grad for weight in used)]
        flat = torch.cat([part.flatten() for part in parts])  # one message in place of hundreds
        dist.all_reduce(flat)
        for part, total in zip(parts, flat.split([part.numel() for part in parts]), strict=True):
            part.copy_(total.view_as(part) if part.is_complex() else total.real.view_as(part))
        return loss

    def copy_first(self, tensors: Iterable[Tensor]) -> None:
        """State that each learned from its own rows becomes the first's, which is what a checkpoint holds."""
        for tensor in tensors if self.size > 1 else ():
            dist.broadcast(whole := tensor.detach().contiguous(), 0)
            tensor.detach().copy_(whole)


ALONE = Ranks()


@cache
def joined() -> Ranks:
    """Those that torchrun launched, once they are in touch. Each then has its own GPU as `cuda`."""
    if (rank := torchrun_rank()) is None or (ranks := Ranks(rank, int(os.environ["WORLD_SIZE"]))).size == 1:
        return ALONE
    gpus = torch.cuda.device_count()
    if gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
    if not dist.is_initialized():
        store, *_ = next(dist.rendezvous("env://", timeout=_PATIENCE))
        # Each notebook of a launch joins afresh, and must not find the addresses of the one before.
        launch = os.environ.get("TORCHELASTIC_RESTART_COUNT")
        store = dist.PrefixStore(
            f"archlab/{launch}/{store.add(f'archlab/{launch}/of {ranks.rank}', 1)}", store
        )
        apart = dist.is_nccl_available() and int(os.environ["LOCAL_WORLD_SIZE"]) <= gpus
        backend = "cpu:gloo,cuda:nccl" if apart else "gloo"
        dist.init_process_group(backend, None, _PATIENCE, ranks.size, ranks.rank, store)
    return ranks
