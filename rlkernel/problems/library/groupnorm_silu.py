import torch
import torch.nn as nn
import torch.nn.functional as F


class Model(nn.Module):
    """Group normalisation followed by SiLU, as in a diffusion U-Net."""

    def __init__(self, groups: int, channels: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(groups, channels)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.silu(self.norm(x))


batch_size = 32  # cpu: 4
channels = 256  # cpu: 128
groups = 32
image_size = 64  # cpu: 32


def get_inputs() -> list:
    return [torch.randn(batch_size, channels, image_size, image_size)]


def get_init_inputs() -> list:
    return [groups, channels]
