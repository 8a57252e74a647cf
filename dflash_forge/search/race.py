"""Successive halving: poor candidates are dropped on few tokens, and close ones get the rest."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from math import ceil, sqrt

from dflash_forge.search.candidate import Candidate
from dflash_forge.search.margin import Margin
from dflash_forge.search.sample import Batch
from dflash_forge.search.scorer import Scorer

# Standard errors by which a rival must win. An unusual value needs real evidence.
ANY, SOME, STRONG = 0.0, 1.0, 3.0
DROPPED_AT = 2.5  # standard errors behind
DECIDED_AT = 3.5
FINALISTS = 2
NEGLIGIBLE = 0.0005  # nats
# On text unlike its training data, a drafter can gain a little from a value that it never had, and
# gain it steadily. So drafter passes overrule what the weights show only by this many nats.
CONFLICT = 0.03


def doubling(batches: Sequence[Batch], first: int = 1) -> Iterator[Sequence[Batch]]:
    """Ever longer starts of `batches`, ending with all of them."""
    count = first
    while count * 1.25 < len(batches):
        yield batches[:count]
        count *= 2
    yield batches


def race(
    scorer: Scorer,
    holder: Candidate,
    rivals: Sequence[Candidate],
    batches: Sequence[Batch],
    *,
    bar: float,
    least: float = 0.0,
    first: int = 1,
    by_hits: bool = False,
) -> Candidate:
    """The best rival if it wins by `bar` standard errors and `least` nats, or else `holder`.

    Of rivals that behave alike, the first is taken.
    """
    least = max(least, 0.0 if by_hits else NEGLIGIBLE)
    margin = partial(scorer.margin, by_hits=by_hits)
    distinct = {scorer.key(holder): holder}
    for rival in rivals:
        distinct.setdefault(scorer.key(rival), rival)
    field = list(distinct.values())[1:]
    for seen in doubling(batches, first):
        if not field:
            return holder
        scorer.score([holder, *field], seen)
        gains = [(margin(rival, holder, seen), rival) for rival in field]
        gains.sort(key=lambda pair: -pair[0].nats)
        gain, leader = gains[0]
        field = [
            rival
            for own, rival in gains[: max(FINALISTS, ceil(len(gains) / 3))]
            if has_a_chance(own, bar, len(seen) / len(batches), least)
            and margin(leader, rival, seen).z < DROPPED_AT
        ]
        if len(field) == 1 and field[0] is leader and gain.nats > DECIDED_AT * gain.error + least:
            return leader
    return leader if field and gain.nats > least and gain.z > bar else holder


def reads_the_target(scorer: Scorer, candidate: Candidate, batches: Sequence[Batch]) -> bool:
    """Whether the drafter does better with the target's features than with misplaced ones.

    Only all the batches can say no: on repetitive text, a few show little difference.
    """
    control = replace(candidate, scrambled=True)
    margins = (scorer.margin(candidate, control, seen) for seen in doubling(batches, 4))
    return any(margin.z > DECIDED_AT for margin in margins)


def has_a_chance(gain: Margin, bar: float, share_seen: float, least: float = NEGLIGIBLE) -> bool:
    """Whether a hopeful estimate of the gain would clear the bar once all batches are seen."""
    if gain.units < 2:
        return True
    hopeful = gain.nats + DROPPED_AT * gain.error * sqrt(1 - share_seen)
    return hopeful > max(least, bar * gain.error * sqrt(share_seen))
