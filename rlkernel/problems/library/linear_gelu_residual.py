import torch
import torch.nn as nn
import torch.nn.functional as F


class Model(nn.Module):
    """A linear layer with GELU and a residual as its epilogue."""

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.linear = nn.Linear(in_features, out_features)

    def forward(self, x: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
        return F.gelu(self.linear(x)) + residual


rows = 16384  # cpu: 512
in_features = 256  # cpu: 128
out_features = 2048  # cpu: 512


def get_inputs() -> list:
    return [torch.randn(rows, in_features), torch.randn(rows, out_features)]


def get_init_inputs() -> list:
    return [in_features, out_features]
