import torch
import torch.nn as nn


class Model(nn.Module):
    """The product of two square matrices, in half precision."""

    def forward(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return torch.matmul(a, b)


size = 4096  # cpu: 192


def get_inputs() -> list:
    return [torch.randn(size, size, dtype=torch.float16) for _ in range(2)]


def get_init_inputs() -> list:
    return []
