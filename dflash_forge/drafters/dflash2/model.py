"""What DFlash 2 adds: convolutions along the block, and a selector that chains candidates."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dflash_forge.config.model import ResolvedConfig
from dflash_forge.drafters.dflash.model import BlockReplay, DFlashModel
from dflash_forge.drafters.model import DecoderLayer, Pick, Proposal, ReplayDrafts, Vocabulary


class BlockConv(nn.Module):
    """A causal convolution before and after a sublayer; the input predicts part of each kernel."""

    def __init__(self, hidden: int, kernel: int, group: int) -> None:
        super().__init__()
        self.group = group
        identity = F.pad(torch.ones(2, 1, hidden), (0, 0, 0, kernel - 1))
        self.base_kernel = nn.Parameter(identity)
        self.kernel_projection = nn.Linear(hidden, 2 * kernel * hidden // group, bias=False)

    def forward(self, x: Tensor, sublayer: nn.Module, *args: Any) -> Tensor:
        """`x` is [..., block, hidden]."""
        base = self.base_kernel.unflatten(-1, (-1, self.group))
        kernels = base + self.kernel_projection(x).unflatten(-1, (*base.shape[:3], 1))
        before, after = kernels.unbind(-4)
        return self._convolve(sublayer(self._convolve(x, before), *args), after)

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


class ConvLayer(DecoderLayer):
    def __init__(self, config: ResolvedConfig, attention: nn.Module, mlp: nn.Module) -> None:
        super().__init__(config, attention, mlp)
        sizes = config.hidden_size, config["conv_kernel_size"], config["conv_group_size"]
        self.attention_conv, self.mlp_conv = BlockConv(*sizes), BlockConv(*sizes)

    def forward(self, x: Tensor, *attention_args: Any) -> Tensor:
        x = x + self.attention_conv(self.input_layernorm(x), self.self_attn, *attention_args)
        output: Tensor = x + self.mlp_conv(self.post_attention_layernorm(x), self.mlp)
        return output


class DFlash2Model(DFlashModel):
    layer_class = ConvLayer
    fills_trees = False

    def __init__(self, config: ResolvedConfig, vocabulary: Vocabulary) -> None:
        super().__init__(config, vocabulary)
        self.candidate_selector = Selector(
            config.hidden_size, config.vocab_size, config["selector_rank"]
        )
        self.shortlist_size = min(config["selector_top_k"], len(self.head))

    def replaying(self, features: Sequence[Tensor], texts: Tensor) -> ReplayDrafts:
        return _SelectorReplay(self, features, texts)

    def propose(self, hidden: Tensor, anchor: Tensor, pick: Pick) -> Proposal:
        logits, ids = self.shortlist(hidden)
        chain, distributions = [anchor], []
        for state, scores, candidates in zip(hidden, logits, ids, strict=True):
            scores = scores + self.candidate_selector(state[None], chain[-1], candidates[None])
            index, distribution = pick(scores)
            chain.append(candidates[index])
            distributions.append(distribution)
        return self.proposal(torch.cat(chain)[1:], distributions, ids)

    def shortlist(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The candidates at each position: their logits, and the target's ids for them."""
        logits, rows = self.logits(hidden).topk(self.shortlist_size)
        return logits, self.target_ids(rows)


class _SelectorReplay(BlockReplay):
    drafter: DFlash2Model
    takes_first_of_equals = False  # topk leaves their order open

    def choose(self, states: Sequence[Tensor], previous: Sequence[Tensor]) -> Tensor:
        hidden = torch.cat(list(states))
        logits, ids = self.drafter.shortlist(hidden)
        scores = logits + self.drafter.candidate_selector(hidden, torch.cat(list(previous)), ids)
        return ids.gather(-1, scores.argmax(-1, keepdim=True))[..., 0]

    def may_choose(self, states: Tensor, tokens: Tensor) -> Tensor:
        logits = self.drafter.logits(states, self.used_head)
        return self.ranks_within(logits, tokens, self.drafter.shortlist_size)
