import torch
import torch.nn as nn
import torch.nn.functional as F


class Model(nn.Module):
    """Scales and shifts each column, applies a leaky ReLU, and clamps the result."""

    def __init__(self, columns: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.randn(columns))
        self.shift = nn.Parameter(torch.randn(columns))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = F.leaky_relu(x * self.scale + self.shift, negative_slope=0.1)
        return y.clamp(-1.0, 2.0)


rows = 8192  # cpu: 512
columns = 4096  # cpu: 1024


def get_inputs() -> list:
    return [torch.randn(rows, columns)]


def get_init_inputs() -> list:
    return [columns]
