import torch
import torch.nn as nn
import torch.nn.functional as F


class Model(nn.Module):
    """The cosine of the angle between matching rows."""

    def forward(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return F.cosine_similarity(a, b, dim=1)


rows = 32768  # cpu: 1024
columns = 1024  # cpu: 512


def get_inputs() -> list:
    return [torch.randn(rows, columns), torch.randn(rows, columns)]


def get_init_inputs() -> list:
    return []
