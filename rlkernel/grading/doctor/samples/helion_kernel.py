"""Run in the sandbox by `rlkernel doctor`: the least that Helion has to compile."""

import helion
import helion.language as hl
import torch


@helion.kernel(config=helion.Config(block_sizes=[32]))
def fill(out: torch.Tensor) -> None:
    for tile in hl.tile(out.size(0)):
        out[tile] = 1.0


def run(device: str) -> None:
    fill(torch.empty(32, device=device))
