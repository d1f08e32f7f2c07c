"""Run in the sandbox by `rlkernel doctor`: the least that CuTe DSL has to compile."""

import cutlass.cute as cute
import torch
from cutlass.cute.runtime import from_dlpack


@cute.kernel
def fill_kernel(out: cute.Tensor) -> None:
    out[cute.arch.thread_idx()[0]] = 1.0


@cute.jit
def fill(out: cute.Tensor) -> None:
    fill_kernel(out).launch(grid=(1, 1, 1), block=(32, 1, 1))


def run(device: str) -> None:
    fill(from_dlpack(torch.empty(32, device=device)))
