"""Which prompts and anchors of a trace are scored, and how many."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from dflash_forge.core.findings import ForgeError
from dflash_forge.measure.trace import Trace

ANCHORS = 32  # of one prompt in one batch
PASSES = 3  # each scores another third of a reply's positions
SHORTEST_REPLY = PASSES + 1
USUAL_PROMPTS, MOST_PROMPTS, FEWEST_PROMPTS = 48, 240, 20
SECONDS_A_PROMPT = 3
THOROUGH_SECONDS = 600
_HELD_OUT = (1, 3)  # of every five prompts


def prompt_count(budget: float | None) -> int:
    """Work is set by counts, not by the clock, so a run that finishes is repeatable."""
    if budget is None:
        return USUAL_PROMPTS
    if budget >= THOROUGH_SECONDS:
        return MOST_PROMPTS
    return max(FEWEST_PROMPTS, min(USUAL_PROMPTS, int(budget / SECONDS_A_PROMPT)))


@dataclass(frozen=True)
class Effort:
    prompts: int
    passes: int
    rows: int  # prompts in a batch

    @classmethod
    def of(cls, budget: float | None, *, on_cpu: bool) -> Effort:
        prompts = prompt_count(budget)
        passes = 1 if on_cpu and prompts < MOST_PROMPTS else PASSES
        return cls(prompts, passes, 2 if on_cpu else 4)


@dataclass(frozen=True)
class Batch:
    prompts: tuple[int, ...]  # indices into the trace
    anchors: tuple[range, ...]  # for each of them, the positions that blocks are drafted from


@dataclass(frozen=True)
class Sample:
    """Batches in an order that visits every prompt before it returns to any."""

    prompts: tuple[int, ...]
    batches: tuple[Batch, ...]
    dense: tuple[Batch, ...]  # those, and the other passes too


def split(trace: Trace, effort: Effort) -> tuple[Sample, Sample]:
    """Prompts to search on, and other prompts to confirm on."""
    distinct = {
        tuple(rollout.tokens[: rollout.prompt_length]): index
        for index, rollout in enumerate(trace.rollouts[: effort.prompts])
        if len(rollout.tokens) - rollout.prompt_length >= SHORTEST_REPLY
    }
    search = [index for at, index in enumerate(distinct.values()) if at % 5 not in _HELD_OUT]
    held_out = [index for at, index in enumerate(distinct.values()) if at % 5 in _HELD_OUT]
    if len(held_out) < 2:
        raise ForgeError(
            "trace-too-small",
            f"The text holds {len(distinct)} distinct prompt(s) with a real reply; "
            f"a search needs at least 4, and does best with {USUAL_PROMPTS} or more.",
            "Give more text, or let recover ask its own questions. --only taps needs less.",
        )
    return _sample(trace, search, effort), _sample(trace, held_out, effort)


def _sample(trace: Trace, prompts: Sequence[int], effort: Effort) -> Sample:
    groups = [tuple(prompts[at : at + effort.rows]) for at in range(0, len(prompts), effort.rows)]
    batches = tuple(
        Batch(group, tuple(_anchors(trace, index, offset) for index in group))
        for offset in range(PASSES)
        for group in groups
    )
    return Sample(tuple(prompts), batches[: effort.passes * len(groups)], batches)


def _anchors(trace: Trace, index: int, offset: int) -> range:
    rollout = trace.rollouts[index]
    reply = range(rollout.prompt_length, len(rollout.tokens) - 1)
    return reply[offset :: max(PASSES, -(-len(reply) // ANCHORS))]
