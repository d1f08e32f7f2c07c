"""Run in the sandbox by `rlkernel doctor`: the least that TileLang has to compile."""

import tilelang
import tilelang.language as T
import torch

Row = T.Tensor((32,), "float32")


@T.prim_func
def fill(out: Row) -> None:  # type: ignore[valid-type]
    with T.Kernel(1, threads=32):
        T.fill(out, 1.0)


def run(device: str) -> None:
    tilelang.compile(fill)(torch.empty(32, device=device))
