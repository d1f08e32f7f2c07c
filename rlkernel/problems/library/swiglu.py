import torch
import torch.nn as nn
import torch.nn.functional as F


class Model(nn.Module):
    """The gate of a SwiGLU feed-forward layer."""

    def forward(self, gate: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        return F.silu(gate) * value


rows = 8192  # cpu: 512
columns = 4096  # cpu: 1024


def get_inputs() -> list:
    return [torch.randn(rows, columns), torch.randn(rows, columns)]


def get_init_inputs() -> list:
    return []
