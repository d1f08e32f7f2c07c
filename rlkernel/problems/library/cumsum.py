import torch
import torch.nn as nn


class Model(nn.Module):
    """The running sum of each row."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cumsum(x, dim=1)


rows = 4096  # cpu: 256
columns = 8192  # cpu: 4096


def get_inputs() -> list:
    return [torch.randn(rows, columns)]


def get_init_inputs() -> list:
    return []
