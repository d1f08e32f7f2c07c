import torch
import torch.nn as nn


class Model(nn.Module):
    """A linear recurrence over time: each step blends the state with its input, as its gate says."""

    def forward(self, gate: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        keep = torch.sigmoid(gate)
        state = torch.zeros_like(x[0])
        states = []
        for step in range(x.shape[0]):
            state = keep[step] * state + (1 - keep[step]) * x[step]
            states.append(state)
        return torch.stack(states)


steps = 128  # cpu: 64
batch_size = 64  # cpu: 8
width = 2048  # cpu: 512


def get_inputs() -> list:
    return [torch.randn(steps, batch_size, width), torch.randn(steps, batch_size, width)]


def get_init_inputs() -> list:
    return []
