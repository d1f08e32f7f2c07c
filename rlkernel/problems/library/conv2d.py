import torch
import torch.nn as nn


class Model(nn.Module):
    """A strided convolution with large filters, as in the first layer of AlexNet."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(in_channels, out_channels, kernel_size=11, stride=4, padding=2)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.conv(x)


batch_size = 100  # cpu: 1
in_channels = 3
out_channels = 96
image_size = 224


def get_inputs() -> list:
    return [torch.randn(batch_size, in_channels, image_size, image_size)]


def get_init_inputs() -> list:
    return [in_channels, out_channels]
