"""Acceptance under DDTree's verification, from a trace.

The tree holds the likeliest prefixes of one DFlash block, up to a budget of nodes. Greedy
verification follows the target's own tokens down it, so only the true path matters: a prefix of
the text is accepted if fewer than `budget` prefixes are likelier.
"""

from __future__ import annotations

import heapq
from collections.abc import Sequence

import torch
from torch import Tensor

from dflash_forge.drafters.dflash.model import DFlashModel
from dflash_forge.measure.replay import padded_texts, replay_groups
from dflash_forge.measure.score import Score
from dflash_forge.measure.trace import Trace

HEAD_BLOCKS = 8  # per pass through the whole head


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


@torch.inference_mode()
def replay_trees(
    drafter: DFlashModel, trace: Trace, layers: Sequence[int], budgets: Sequence[int]
) -> dict[int, Score]:
    """By node budget."""
    steps: list[list[list[int]]] = [[[] for _ in trace.texts] for _ in budgets]
    for group in replay_groups(trace, range(len(trace.texts))):
        texts, tokens = [trace.texts[i] for i in group], padded_texts(trace, group, drafter)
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
            for start in range(0, len(wanted), HEAD_BLOCKS):
                places = wanted[start : start + HEAD_BLOCKS]
                rows, starts = torch.tensor(places).T
                # A tree is not cut at the token limit, so neither is its block.
                states = drafts.states(rows, starts, starts + drafter.spec.block_size)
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


def _likeliest(
    drafter: DFlashModel, states: Tensor, count: int
) -> tuple[list[list[list[float]]], list[list[list[int]]]]:
    logits = drafter.logits(states).float().nan_to_num()
    top, rows = logits.topk(min(count, logits.shape[-1]))
    return (top - logits.logsumexp(-1, keepdim=True)).tolist(), drafter.target_ids(rows).tolist()
