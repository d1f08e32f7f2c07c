import torch
import torch.nn as nn


class Model(nn.Module):
    """A linear layer whose outputs pass through a sigmoid and are summed for each row."""

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.linear = nn.Linear(in_features, out_features)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.sigmoid(self.linear(x)).sum(dim=1)


rows = 32768  # cpu: 1024
in_features = 128  # cpu: 64
out_features = 1024  # cpu: 512


def get_inputs() -> list:
    return [torch.randn(rows, in_features)]


def get_init_inputs() -> list:
    return [in_features, out_features]
