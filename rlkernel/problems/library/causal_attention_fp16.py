import torch
import torch.nn as nn
import torch.nn.functional as F


class Model(nn.Module):
    """Causal scaled dot-product attention, in half precision."""

    def forward(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        return F.scaled_dot_product_attention(query, key, value, is_causal=True)


batch_size = 8  # cpu: 1
heads = 16  # cpu: 2
length = 2048  # cpu: 192
head_size = 128  # cpu: 64


def get_inputs() -> list:
    return [torch.randn(batch_size, heads, length, head_size, dtype=torch.float16) for _ in range(3)]


def get_init_inputs() -> list:
    return []
