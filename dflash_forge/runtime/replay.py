"""Exact greedy acceptance from a trace, at the cost of drafter passes alone.

The output head is most of a drafter's cost, and a draft is refuted by any one token that outscores
the right one. So each block is first held against the few tokens that the text uses, which bounds
its accepted run from above. Only the blocks on the resulting path meet the whole head; where that
shortens a run, the path is followed again from there.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from dflash_forge.progress import Progress, silent
from dflash_forge.runtime.trace import Trace
from dflash_forge.variants.dflash.model import Drafter, required

GROUP_TOKENS = 8192  # of the sequences that are replayed together
HEAD_ROWS = 256  # positions per pass through the whole head


@torch.inference_mode()
def replay(
    drafter: Drafter,
    trace: Trace,
    layers: Sequence[int],
    *,
    indices: Sequence[int] | None = None,
    progress: Progress = silent,
) -> list[list[int]]:
    """The length of every step that live greedy decoding would take, for each sequence."""
    trace.require_layers(layers)
    indices = range(len(trace.rollouts)) if indices is None else indices
    steps: dict[int, list[int]] = {}
    for group in _groups(trace, indices):
        progress("Replaying the trace", len(steps), len(indices))
        steps.update(zip(group, _Replay(drafter, trace, group, layers).run(), strict=True))
    return [steps[index] for index in indices]


def _groups(trace: Trace, indices: Sequence[int]) -> Iterator[list[int]]:
    group: list[int] = []
    for index in sorted(indices, key=lambda index: len(trace.rollouts[index].tokens)):
        if group and (len(group) + 1) * len(trace.rollouts[index].tokens) > GROUP_TOKENS:
            yield group
            group = []
        group.append(index)
    if group:
        yield group


@dataclass
class _Block:
    accepted: int
    unchecked: Tensor | None  # hidden states of the accepted drafts, while that is only a bound


class _Replay:
    def __init__(
        self, drafter: Drafter, trace: Trace, indices: list[int], layers: Sequence[int]
    ) -> None:
        self.drafter, like = drafter, drafter.fc.weight
        self.rollouts = [trace.rollouts[index] for index in indices]
        projected = [drafter.fc(trace.features(index, layers).to(like)) for index in indices]
        self.context = drafter.context(pad_sequence(projected, batch_first=True))
        padding = [0] * drafter.block_size
        texts = [torch.tensor(rollout.tokens + padding) for rollout in self.rollouts]
        self.tokens = pad_sequence(texts, batch_first=True).to(like.device)
        self.limits = self.tokens.new_tensor([rollout.limit for rollout in self.rollouts])
        ids = drafter.target_ids(torch.arange(len(drafter.head), device=like.device))
        used = torch.isin(ids, self.tokens)
        self.rival_ids, self.rival_head = ids[used], drafter.head[used]
        self.blocks: list[dict[int, _Block]] = [{} for _ in indices]

    def run(self) -> list[list[int]]:
        while True:
            self._extend_paths()
            paths = [list(self._path(row)) for row in range(len(self.rollouts))]
            doubted = [
                (row, anchor, block)
                for row, path in enumerate(paths)
                for anchor in path
                if (block := self.blocks[row][anchor]).unchecked is not None
            ]
            if not doubted:
                return [
                    [blocks[anchor].accepted + 1 for anchor in path]
                    for blocks, path in zip(self.blocks, paths, strict=True)
                ]
            self._check(doubted)

    def _path(self, row: int) -> Iterator[int]:
        """The anchors that decoding would visit; the first is the token from the prefill."""
        anchor = self.rollouts[row].prompt_length
        while anchor < len(self.rollouts[row].tokens) - 1:
            yield anchor
            anchor += self.blocks[row][anchor].accepted + 1

    def _extend_paths(self) -> None:
        """Draft, for all sequences together, each block on a path that has not been drafted."""
        gaps = [self._gaps(row) for row in range(len(self.rollouts))]
        while wanted := {row: at for row, gap in enumerate(gaps) if (at := next(gap, None))}:
            self._draft(wanted)

    def _gaps(self, row: int) -> Iterator[int]:
        return (anchor for anchor in self._path(row) if anchor not in self.blocks[row])

    def _draft(self, wanted: dict[int, int]) -> None:
        drafter = self.drafter
        rows, anchors = self.tokens.new_tensor([list(wanted), list(wanted.values())])
        seen = max(wanted.values())
        context = [(keys[rows, :, :seen], values[rows, :, :seen]) for keys, values in self.context]
        blocks = drafter.blocks(self.tokens[rows, anchors][:, None])
        hidden = drafter(context, blocks, anchors[:, None], self.limits[rows])[:, 0]
        ahead = anchors[:, None] + 1 + torch.arange(hidden.shape[1], device=hidden.device)
        bounds = self._unrefuted(hidden, self.tokens[rows[:, None], ahead]).cumprod(-1).sum(-1)
        for (row, anchor), bound, states in zip(
            wanted.items(), bounds.tolist(), hidden, strict=True
        ):
            # The step's last token is always the target's own.
            bound = min(bound, len(self.rollouts[row].tokens) - anchor - 2)
            self.blocks[row][anchor] = _Block(bound, states[:bound] if bound else None)

    def _unrefuted(self, hidden: Tensor, truth: Tensor) -> Tensor:
        is_truth = self.rival_ids == truth[..., None]
        logits = self.drafter.logits(hidden, self.rival_head)
        better = logits > (logits * is_truth).sum(-1, keepdim=True)
        spec = self.drafter.spec
        candidates = required(spec, "selector_top_k") if self.drafter.candidate_selector else 1
        unrefuted: Tensor = is_truth.any(-1) & (better.sum(-1) < candidates)
        return unrefuted

    def _check(self, doubted: list[tuple[int, int, _Block]]) -> None:
        hidden = torch.cat(
            [block.unchecked for *_, block in doubted if block.unchecked is not None]
        )
        places = [(row, at + j) for row, at, block in doubted for j in range(block.accepted)]
        rows, positions = self.tokens.new_tensor(places).T
        # Along an accepted run, the draft before each one is the text's own token.
        pieces = zip(
            hidden.split(HEAD_ROWS), self.tokens[rows, positions].split(HEAD_ROWS), strict=True
        )
        chosen = torch.cat([self.drafter.choose(*piece) for piece in pieces])
        right = (chosen == self.tokens[rows, positions + 1]).tolist()
        start = 0
        for *_, block in doubted:
            run, start = right[start : start + block.accepted], start + block.accepted
            block.accepted, block.unchecked = [*run, False].index(False), None
