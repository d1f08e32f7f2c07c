import torch
import torch.nn as nn


class Model(nn.Module):
    """Layer normalisation over all but the batch dimension."""

    def __init__(self, normalized_shape: tuple[int, ...]) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(list(normalized_shape))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.norm(x)


batch_size = 16
channels = 64  # cpu: 16
height = 256  # cpu: 64
width = 256  # cpu: 64


def get_inputs() -> list:
    return [torch.randn(batch_size, channels, height, width)]


def get_init_inputs() -> list:
    return [(channels, height, width)]
