import torch
import torch.nn as nn


class Model(nn.Module):
    """The logarithm of the sum of exponentials of each row."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.logsumexp(x, dim=1)


rows = 8192  # cpu: 512
columns = 8192  # cpu: 2048


def get_inputs() -> list:
    return [torch.randn(rows, columns)]


def get_init_inputs() -> list:
    return []
