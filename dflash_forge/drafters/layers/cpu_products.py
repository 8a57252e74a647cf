"""Float32 products on a CPU, arranged for the few rows of a block. BLAS is tuned for many."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

FEW_ROWS = 32


def lay_out_for_blocks(model: nn.Module, head: nn.Module | None = None) -> None:
    """Store matrices by column, which multiplies faster. A head is too tall to gain from that."""
    for module in model.modules():
        if type(module) is not nn.Linear or not _is_cpu_float32(module.weight):
            continue
        if module is not head:
            module.weight.data = module.weight.data.t().contiguous().t()
        elif module.bias is None and "forward" not in vars(module):  # accelerate may have its own
            module.forward = partial(head_product, head=module.weight)


def head_product(hidden: Tensor, head: Tensor) -> Tensor:
    """`F.linear`. With the head as the left factor, BLAS streams it instead of repacking it."""
    if not (_is_cpu_float32(head) and 1 < hidden.shape[:-1].numel() <= FEW_ROWS):
        return F.linear(hidden, head)
    return (head @ hidden.flatten(0, -2).T).T.contiguous().view(*hidden.shape[:-1], -1)


def _is_cpu_float32(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32
