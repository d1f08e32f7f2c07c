import torch
import torch.nn as nn
import torch.nn.functional as F


class Model(nn.Module):
    """The mean Huber loss of each row."""

    def forward(self, prediction: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        return F.huber_loss(prediction, target, reduction="none", delta=1.0).mean(dim=1)


rows = 8192  # cpu: 512
columns = 4096  # cpu: 1024


def get_inputs() -> list:
    return [torch.randn(rows, columns), torch.randn(rows, columns)]


def get_init_inputs() -> list:
    return []
