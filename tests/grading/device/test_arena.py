import pytest
import torch

from rlkernel.grading.device.arena import Arena, Unportable
from rlkernel.grading.device.devices import Cpu


@pytest.fixture
def arena():
    arena = Arena(Cpu(), 1 << 20)
    yield arena
    arena.close()


def test_values_cross_with_their_strides_and_types(arena):
    transposed, labels = torch.randn(3, 5).T, torch.arange(4)
    first, (second, number), named = arena.read(arena.write([transposed, (labels, 2.5), {"a": None}], 0, 1 << 20))
    assert torch.equal(first, transposed) and first.stride() == transposed.stride()
    assert torch.equal(second, labels) and (number, named) == (2.5, {"a": None})


@pytest.mark.parametrize(
    "change", [{"offset": -512}, {"offset": 1 << 30}, {"shape": [1 << 40]}, {"strides": [-1]}, {"dtype": "torch.load"}]
)
def test_a_description_cannot_reach_outside(arena, change):
    with pytest.raises(Unportable):
        arena.read(arena.write(torch.ones(4), 0, 4096) | change)
