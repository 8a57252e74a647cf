"""What DFlash 2 adds: convolutions along the block, and a selector that chains candidates."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dflash_forge.config.model import ResolvedConfig
from dflash_forge.drafters.decoder import BlockLayer, KeysValues, Rotation
from dflash_forge.drafters.dflash.model import DFlashModel
from dflash_forge.drafters.model import (
    Pick,
    Proposal,
    Vocabulary,
)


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


class ConvLayer(BlockLayer):
    def __init__(self, spec: ResolvedConfig) -> None:
        super().__init__(spec)
        sizes = spec.hidden_size, spec["conv_kernel_size"], spec["conv_group_size"]
        self.attention_conv, self.mlp_conv = BlockConv(*sizes), BlockConv(*sizes)

    def attend(self, x: Tensor, context: KeysValues, rotate: Rotation, mask: Tensor) -> Tensor:
        attend = partial(super().attend, context=context, rotate=rotate, mask=mask)
        output: Tensor = self.attention_conv(x, attend)
        return output

    def feed_forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.mlp_conv(x, self.mlp)
        return output


class DFlash2Model(DFlashModel):
    layer_class = ConvLayer
    takes_first_of_equals = False  # topk leaves their order open
    fills_trees = False
    shortlist_size: int

    def __init__(self, spec: ResolvedConfig, vocabulary: Vocabulary) -> None:
        super().__init__(spec, vocabulary)
        self.candidate_selector = Selector(spec.hidden_size, spec.vocab_size, spec["selector_rank"])
        self.shortlist_size = min(spec["selector_top_k"], len(self.head))

    def choose(self, hidden: Sequence[Tensor], previous: Sequence[Tensor]) -> Tensor:
        states = torch.cat(list(hidden))
        logits, ids = self._shortlist(states)
        scores = logits + self.candidate_selector(states, torch.cat(list(previous)), ids)
        return ids.gather(-1, scores.argmax(-1, keepdim=True))[..., 0]

    def propose(self, hidden: Tensor, anchor: Tensor, pick: Pick) -> Proposal:
        logits, ids = self._shortlist(hidden)
        chain, distributions = [anchor], []
        for state, scores, candidates in zip(hidden, logits, ids, strict=True):
            scores = scores + self.candidate_selector(state[None], chain[-1], candidates[None])
            index, distribution = pick(scores)
            chain.append(candidates[index])
            distributions.append(distribution)
        return self.vocabulary.proposal(torch.cat(chain)[1:], distributions, ids)

    def _shortlist(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The candidates at each position: their logits, and the target's ids for them."""
        logits, rows = self.logits(hidden).topk(self.shortlist_size)
        return logits, self.target_ids(rows)
