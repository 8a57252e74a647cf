"""What DFlash 2 adds: convolutions along the block, and a selector that chains candidates."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class BlockConv(nn.Module):
    """A causal convolution before and after a sublayer; the input predicts part of each kernel."""

    def __init__(self, hidden: int, kernel: int, group: int) -> None:
        super().__init__()
        self.group = group
        identity = F.pad(torch.ones(2, 1, hidden), (0, 0, 0, kernel - 1))
        self.base_kernel = nn.Parameter(identity)
        self.kernel_projection = nn.Linear(hidden, 2 * kernel * hidden // group, bias=False)

    def forward(self, x: Tensor, sublayer: Callable[[Tensor], Tensor]) -> Tensor:
        """`x` is [..., block, hidden]."""
        base = self.base_kernel.unflatten(-1, (-1, self.group))
        kernels = base + self.kernel_projection(x).unflatten(-1, (*base.shape[:3], 1))
        before, after = kernels.unbind(-4)
        return self._convolve(sublayer(self._convolve(x, before)), after)

    @staticmethod
    def _convolve(x: Tensor, kernels: Tensor) -> Tensor:
        output = torch.zeros_like(x)
        for lag, kernel in enumerate(kernels.flatten(-2).unbind(-2)):
            output = output + kernel * F.pad(x, (0, 0, lag, 0))[..., : x.shape[-2], :]
        return output


class Selector(nn.Module):
    """Rescores each position's best candidates by how well they follow the token before."""

    def __init__(self, hidden: int, vocabulary: int, rank: int) -> None:
        super().__init__()
        self.predecessor_codebook = nn.Parameter(torch.randn(vocabulary, rank) * 0.02)
        self.successor_codebook = nn.Parameter(torch.randn(vocabulary, rank) * 0.02)
        self.hidden_projection = nn.Linear(hidden, rank, bias=False)

    def forward(self, hidden: Tensor, previous: Tensor, candidates: Tensor) -> Tensor:
        """What to add to the logits of `candidates` [..., k], given `previous` tokens [...]."""
        query = self.predecessor_codebook[previous] * self.hidden_projection(hidden)
        return torch.einsum("...r,...kr->...k", query, self.successor_codebook[candidates])
