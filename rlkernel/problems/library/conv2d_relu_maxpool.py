import torch
import torch.nn as nn
import torch.nn.functional as F


class Model(nn.Module):
    """The first block of AlexNet: a convolution, a ReLU and overlapping max-pooling."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(in_channels, out_channels, kernel_size=11, stride=4, padding=2)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.max_pool2d(F.relu(self.conv(x), inplace=True), kernel_size=3, stride=2)


batch_size = 100  # cpu: 1
in_channels = 3
out_channels = 96
image_size = 224


def get_inputs() -> list:
    return [torch.randn(batch_size, in_channels, image_size, image_size)]


def get_init_inputs() -> list:
    return [in_channels, out_channels]
