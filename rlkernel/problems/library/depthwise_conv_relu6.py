import torch
import torch.nn as nn
import torch.nn.functional as F


class Model(nn.Module):
    """A depthwise 3x3 convolution followed by ReLU6, as in MobileNet."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, kernel_size=3, padding=1, groups=channels)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.relu6(self.conv(x))


batch_size = 64  # cpu: 4
channels = 96  # cpu: 48
image_size = 112  # cpu: 56


def get_inputs() -> list:
    return [torch.randn(batch_size, channels, image_size, image_size)]


def get_init_inputs() -> list:
    return [channels]
