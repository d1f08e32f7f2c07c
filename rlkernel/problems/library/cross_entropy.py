import torch
import torch.nn as nn
import torch.nn.functional as F


class Model(nn.Module):
    """The cross-entropy loss of each token."""

    def forward(self, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(logits, labels, reduction="none")


tokens = 4096  # cpu: 256
vocabulary = 32000  # cpu: 4000


def get_inputs() -> list:
    return [torch.randn(tokens, vocabulary), torch.randint(vocabulary, (tokens,))]


def get_init_inputs() -> list:
    return []
