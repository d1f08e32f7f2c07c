import torch
import torch.nn as nn


class Model(nn.Module):
    """The product of two square matrices."""

    def forward(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return torch.matmul(a, b)


size = 4096  # cpu: 384


def get_inputs() -> list:
    return [torch.randn(size, size), torch.randn(size, size)]


def get_init_inputs() -> list:
    return []
