import torch
import torch.nn as nn


class Model(nn.Module):
    """Softmax along long rows."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.softmax(x, dim=1)


rows = 4096  # cpu: 128
columns = 65536  # cpu: 8192


def get_inputs() -> list:
    return [torch.randn(rows, columns)]


def get_init_inputs() -> list:
    return []
