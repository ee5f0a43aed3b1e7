"""The measure of memory, against allocations whose sizes are known."""

import torch

from archlab.diagnostics.resources import peak_mib

CPU = torch.device("cpu")


def tensor_of(mib):
    return torch.empty(mib * 2**20, dtype=torch.uint8)


def test_the_peak_is_the_most_that_is_held_at_once():
    def work():
        kept = tensor_of(1)
        tensor_of(4)
        return kept, tensor_of(2)

    assert peak_mib(work, CPU) == 5


def test_freeing_a_tensor_of_an_earlier_measurement_does_not_lower_the_peak():
    cache = []
    assert peak_mib(lambda: cache.append(tensor_of(2)), CPU) == 2
    assert peak_mib(lambda: (cache.clear(), tensor_of(3)), CPU) == 3
