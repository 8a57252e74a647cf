"""Exact greedy acceptance from a trace, at the cost of drafter passes alone.

Each block first gets the proposer's cheap test, which bounds its accepted run from above. Only the
blocks on the resulting path are drafted in full; where that shortens a run, the path is followed
again from there.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from dflash_forge.core.findings import Finding, error
from dflash_forge.core.progress import Progress, silent
from dflash_forge.drafters.dflash.model import DFlashModel
from dflash_forge.drafters.model import DraftModel
from dflash_forge.measure.score import Score
from dflash_forge.measure.trace import Trace

GROUP_TOKENS = 8192  # of the sequences that are replayed together
CHECKED_BLOCKS, TREE_BLOCKS = 32, 8  # per pass through the whole head

Place = tuple[int, int]  # a text's index, and an anchor's position in it


class FiniteCheck:
    """The answer stays on the drafter's device until it is asked for, so no loop waits for it."""

    def __init__(self) -> None:
        self._finite: Tensor | bool = True

    def see(self, values: Tensor) -> None:
        self._finite = values.isfinite().all() & self._finite

    @property
    def findings(self) -> list[Finding]:
        if self._finite:
            return []
        return [
            error(
                "drafter-not-finite",
                "The drafter's output holds NaN or infinity, so those drafts mean nothing.",
                "Look for damaged weights with `dflash-forge inspect --scan`. If there are none, "
                "check the config's scales and norm epsilon.",
            )
        ]


@torch.inference_mode()
def replay(
    drafter: DraftModel,
    trace: Trace,
    layers: Sequence[int],
    indices: Sequence[int] | None = None,
    progress: Progress = silent,
) -> Score:
    """Every step that live greedy decoding would take, on all the texts or on some."""
    trace.require_layers(layers)
    indices = range(len(trace.texts)) if indices is None else indices
    steps: dict[int, list[int]] = {}
    finite = FiniteCheck()
    for group in groups(trace, indices):
        report = partial(progress, "Replaying the trace", len(steps), len(indices))
        report()
        replayed = _Replay(drafter, trace, group, layers, finite).run(report)
        steps.update(zip(group, replayed, strict=True))
    texts, lengths = [trace.texts[i] for i in indices], [steps[i] for i in indices]
    return Score.of_steps(texts, lengths, drafter.drafts_per_step, *finite.findings)


@torch.inference_mode()
def accepted_at(
    drafter: DraftModel, trace: Trace, layers: Sequence[int], places: Collection[Place]
) -> dict[Place, int]:
    """The drafts that would be accepted from each anchor. As in a server, blocks stay whole."""
    accepted = {}
    for group in groups(trace, sorted({index for index, _ in places})):
        replay = _Replay(drafter, trace, group, layers, FiniteCheck())
        wanted = [(group.index(index), anchor) for index, anchor in places if index in group]
        for (row, anchor), count in zip(wanted, replay.run_from(wanted), strict=True):
            accepted[group[row], anchor] = count
    return accepted


def groups(trace: Trace, indices: Sequence[int]) -> Iterator[list[int]]:
    """Texts of like length, few enough to go through the drafter together."""
    group: list[int] = []
    for index in sorted(indices, key=lambda index: len(trace.texts[index].tokens)):
        if group and (len(group) + 1) * len(trace.texts[index].tokens) > GROUP_TOKENS:
            yield group
            group = []
        group.append(index)
    if group:
        yield group


def _padded(trace: Trace, indices: Sequence[int], drafter: DraftModel) -> Tensor:
    """The sequences' tokens, as `DraftModel.replaying` takes them."""
    padding = [0] * (drafter.drafts_per_step + 1)
    texts = [torch.tensor(trace.texts[index].tokens + padding) for index in indices]
    return pad_sequence(texts, batch_first=True)


@dataclass
class _Block:
    accepted: int
    unchecked: tuple[Tensor, Tensor] | None  # while that is only a bound: states, and the text


class _Replay:
    def __init__(
        self,
        drafter: DraftModel,
        trace: Trace,
        indices: list[int],
        layers: Sequence[int],
        finite: FiniteCheck,
    ) -> None:
        self.finite = finite
        self.texts = [trace.texts[index] for index in indices]
        self.tokens = _padded(trace, indices, drafter)
        self.limits = torch.tensor([text.limit for text in self.texts])
        self.drafts = drafter.replaying([trace.features(i, layers) for i in indices], self.tokens)
        self.blocks: list[dict[int, _Block]] = [{} for _ in indices]

    def run(self, on_pass: Callable[[], None]) -> list[list[int]]:
        while True:
            self._extend_paths(on_pass)
            paths = [list(self._path(row)) for row in range(len(self.texts))]
            doubted = [
                block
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

    def run_from(self, wanted: Sequence[Place]) -> list[int]:
        self.limits += self.tokens.shape[1]
        count = max(1, GROUP_TOKENS // self.tokens.shape[1])  # each block gets its own context
        for start in range(0, len(wanted), count):
            self._draft(wanted[start : start + count])
        blocks = [self.blocks[row][anchor] for row, anchor in wanted]
        self._check([block for block in blocks if block.unchecked])
        return [block.accepted for block in blocks]

    def _path(self, row: int) -> Iterator[int]:
        """The anchors that decoding would visit; the first is the token from the prefill."""
        anchor = self.texts[row].prompt_length
        while anchor < len(self.texts[row].tokens) - 1:
            yield anchor
            anchor += self.blocks[row][anchor].accepted + 1

    def _extend_paths(self, on_pass: Callable[[], None]) -> None:
        """Draft, for all sequences together, each block on a path that has not been drafted."""
        gaps = [self._gaps(row) for row in range(len(self.texts))]
        while wanted := [(row, at) for row, gap in enumerate(gaps) if (at := next(gap, None))]:
            self._draft(wanted)
            on_pass()

    def _gaps(self, row: int) -> Iterator[int]:
        return (anchor for anchor in self._path(row) if anchor not in self.blocks[row])

    def _draft(self, wanted: Sequence[Place]) -> None:
        rows, anchors = torch.tensor(wanted).T
        states = self.drafts.states(rows, anchors, self.limits[rows])
        self.finite.see(states)
        span = anchors[:, None] + torch.arange(states.shape[1] + 1)
        texts = self.tokens[rows[:, None], span].to(states.device)  # each from its anchor on
        bounds = self.drafts.may_choose(states, texts[:, 1:]).cumprod(-1).sum(-1).tolist()
        for at, (row, anchor) in enumerate(wanted):
            # The step's last token is always the target's own.
            bound = min(bounds[at], len(self.texts[row].tokens) - anchor - 2)
            unchecked = (states[at, :bound], texts[at, : bound + 1]) if bound else None
            self.blocks[row][anchor] = _Block(bound, unchecked)

    def _check(self, doubted: list[_Block]) -> None:
        for start in range(0, len(doubted), CHECKED_BLOCKS):
            self._choose(doubted[start : start + CHECKED_BLOCKS])

    def _choose(self, doubted: list[_Block]) -> None:
        states, texts = zip(*(block.unchecked for block in doubted if block.unchecked), strict=True)
        chosen = self.drafts.choose(states, [text[:-1] for text in texts])
        right = (chosen == torch.cat([text[1:] for text in texts])).tolist()
        start = 0
        for block in doubted:
            run, start = right[start : start + block.accepted], start + block.accepted
            block.accepted, block.unchecked = [*run, False].index(False), None


@torch.inference_mode()
def replay_trees(
    drafter: DFlashModel, trace: Trace, layers: Sequence[int], budgets: Sequence[int]
) -> dict[int, Score]:
    """Acceptance under DDTree's verification, by node budget.

    The tree holds the likeliest prefixes of one block. Greedy verification follows the target's own
    tokens down it, so a true prefix is accepted if fewer than `budget` prefixes are likelier.
    """
    steps: list[list[list[int]]] = [[[] for _ in trace.texts] for _ in budgets]
    for group in groups(trace, range(len(trace.texts))):
        texts, tokens = [trace.texts[i] for i in group], _padded(trace, group, drafter)
        drafts = drafter.replaying([trace.features(index, layers) for index in group], tokens)
        ranks: dict[tuple[int, int], list[int]] = {}  # by row and anchor, for every budget
        anchors = {
            (b, row): each.prompt_length
            for b in range(len(budgets))
            for row, each in enumerate(texts)
        }
        while anchors := {
            key: at for key, at in anchors.items() if at < len(texts[key[1]].tokens) - 1
        }:
            wanted = sorted({(row, at) for (_, row), at in anchors.items()} - ranks.keys())
            for start in range(0, len(wanted), TREE_BLOCKS):
                places = wanted[start : start + TREE_BLOCKS]
                rows, starts = torch.tensor(places).T
                # A tree is not cut at the token limit, so neither is its block.
                states = drafts.states(rows, starts, starts + drafter.config.block_size)
                scores, choices = _likeliest(drafter, states, max(budgets))
                for index, (row, at) in enumerate(places):
                    # The step's last token is always the target's own.
                    text = texts[row].tokens[at + 1 : -1]
                    ranks[row, at] = true_path_ranks(
                        scores[index], choices[index], text, max(budgets)
                    )
            for (b, row), at in anchors.items():
                length = 1 + sum(rank < budgets[b] for rank in ranks[row, at])
                steps[b][group[row]].append(length)
                anchors[b, row] = at + length
    drafts_per_step = drafter.drafts_per_step
    scored = (Score.of_steps(trace.texts, each, drafts_per_step) for each in steps)
    return dict(zip(budgets, scored, strict=True))


def true_path_ranks(
    scores: list[list[float]], choices: list[list[int]], text: Sequence[int], budget: int
) -> list[int]:
    """The place in the tree, from 0, of each prefix of `text` that is among its nodes.

    `scores[slot]` are the log-probabilities of the tokens `choices[slot]`, highest first.
    """
    ranks: list[int] = []
    # The negated score, the slot, the choice there, and whether the parent is on the true path.
    frontier = [(-scores[0][0], 0, 0, True)]
    for place in range(budget):
        if not frontier:
            break
        cost, slot, choice, after_truth = heapq.heappop(frontier)
        is_true = after_truth and slot < len(text) and choices[slot][choice] == text[slot]
        if is_true:
            ranks.append(place)
        if choice + 1 < len(scores[slot]):
            sibling = cost + scores[slot][choice] - scores[slot][choice + 1]
            heapq.heappush(frontier, (sibling, slot, choice + 1, after_truth))
        if slot + 1 < len(scores):
            heapq.heappush(frontier, (cost - scores[slot + 1][0], slot + 1, 0, is_true))
    return ranks


def _likeliest(
    drafter: DFlashModel, states: Tensor, count: int
) -> tuple[list[list[list[float]]], list[list[list[int]]]]:
    logits = drafter.logits(states).float().nan_to_num()
    top, rows = logits.topk(min(count, logits.shape[-1]))
    return (top - logits.logsumexp(-1, keepdim=True)).tolist(), drafter.target_ids(rows).tolist()
