"""Which prompts and anchors of a trace are scored, and how many."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from dflash_forge.runtime.trace import Trace

NEW_TOKENS = 96
ANCHORS = 32  # of one prompt in one batch
PASSES = NEW_TOKENS // ANCHORS
USUAL_PROMPTS, MOST_PROMPTS, FEWEST_PROMPTS = 96, 240, 20
THOROUGH_SECONDS = 600
_HELD_OUT = (1, 3)  # of every five prompts


@dataclass(frozen=True)
class Effort:
    prompts: int
    passes: int  # each scores another third of every reply's positions
    rows: int  # prompts in a batch

    @classmethod
    def of(cls, budget: float | None, *, on_cpu: bool) -> Effort:
        """Work is set by counts, not by the clock, so a run that finishes is repeatable."""
        rows = 2 if on_cpu else 4
        if budget is not None and budget >= THOROUGH_SECONDS:
            return cls(MOST_PROMPTS, PASSES, rows)
        affordable = USUAL_PROMPTS if budget is None else int(budget / 3)
        prompts = max(FEWEST_PROMPTS, min(USUAL_PROMPTS, affordable))
        return cls(prompts, 1 if on_cpu else PASSES, rows)


@dataclass(frozen=True)
class Batch:
    prompts: tuple[int, ...]  # indices into the trace
    anchors: tuple[range, ...]  # for each of them, the positions that blocks are drafted from


@dataclass(frozen=True)
class Sample:
    """Batches in an order that visits every prompt before it returns to any."""

    prompts: tuple[int, ...]
    batches: tuple[Batch, ...]

    @property
    def anchors(self) -> int:
        return sum(len(anchors) for batch in self.batches for anchors in batch.anchors)


def split(trace: Trace, effort: Effort) -> tuple[Sample, Sample]:
    """Prompts to search on, and other prompts to confirm on."""
    distinct = {
        tuple(rollout.tokens[: rollout.prompt_length]): index
        for index, rollout in enumerate(trace.rollouts[: effort.prompts])
        if len(rollout.tokens) - rollout.prompt_length > PASSES
    }
    search = [index for at, index in enumerate(distinct.values()) if at % 5 not in _HELD_OUT]
    held_out = [index for at, index in enumerate(distinct.values()) if at % 5 in _HELD_OUT]
    return _sample(trace, search, effort), _sample(trace, held_out, effort)


def _sample(trace: Trace, prompts: Sequence[int], effort: Effort) -> Sample:
    groups = [tuple(prompts[at : at + effort.rows]) for at in range(0, len(prompts), effort.rows)]
    batches = tuple(
        Batch(group, tuple(_anchors(trace, index, offset) for index in group))
        for offset in range(effort.passes)
        for group in groups
    )
    return Sample(tuple(prompts), batches)


def _anchors(trace: Trace, index: int, offset: int) -> range:
    rollout = trace.rollouts[index]
    reply = range(rollout.prompt_length, len(rollout.tokens) - 1)
    return reply[offset :: max(PASSES, -(-len(reply) // ANCHORS))]
