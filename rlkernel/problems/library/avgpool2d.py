import torch
import torch.nn as nn
import torch.nn.functional as F


class Model(nn.Module):
    """Overlapping average pooling, with zero padding that counts towards the average."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.avg_pool2d(x, kernel_size=3, stride=2, padding=1)


batch_size = 64  # cpu: 4
channels = 64  # cpu: 32
image_size = 128  # cpu: 64


def get_inputs() -> list:
    return [torch.randn(batch_size, channels, image_size, image_size)]


def get_init_inputs() -> list:
    return []
