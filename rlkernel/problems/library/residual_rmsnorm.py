import torch
import torch.nn as nn


class Model(nn.Module):
    """Adds a residual, then applies RMS normalisation with a learned gain."""

    def __init__(self, columns: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(columns))

    def forward(self, x: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
        y = x + residual
        return y * torch.rsqrt(y.pow(2).mean(dim=1, keepdim=True) + 1e-6) * self.weight


rows = 8192  # cpu: 512
columns = 4096  # cpu: 1024


def get_inputs() -> list:
    return [torch.randn(rows, columns), torch.randn(rows, columns)]


def get_init_inputs() -> list:
    return [columns]
