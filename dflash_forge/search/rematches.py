"""A drafter in training: which taps it is fed, and when it meets its rivals again.

A race costs about ten replays, so it is run only where it can tell something new.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from dflash_forge.config.model import comparable
from dflash_forge.core.findings import Finding, ForgeError, error, info
from dflash_forge.drafters.reading import Reading
from dflash_forge.measure.runner import Runner
from dflash_forge.measure.score import Score
from dflash_forge.rules.case import Case
from dflash_forge.rules.rivalry import Contest
from dflash_forge.rules.verdict import DEAD
from dflash_forge.search.contest import contest
from dflash_forge.search.fingerprint import Directions, read_slots
from dflash_forge.search.nearest_rivals import directions_of
from dflash_forge.search.taps import corrected_taps

FC_ROWS = 256
GROWTH = 2  # of the drafts accepted in a step, up or down; a wrong value then has more to lose

Taps = tuple[int, ...]


@dataclass(frozen=True)
class _Match:
    config: tuple[dict[str, Any], bool]  # its meaning, with raw_last_tap
    taps_read: Taps | None
    score: Score
    contest: Contest

    def refutes(self, read: Taps | None) -> bool:
        return bool(self.contest.rivals) and read == self.taps_read and not self.contest.doubts_taps

    def still_holds(self, score: Score) -> bool:
        """A fault is looked for again each time, so that it does not seem to have gone."""
        has_fault = self.contest.doubts_taps or self.contest.first("better")
        fewer, more = sorted(max(each.length, DEAD) - 1 for each in (self.score, score))
        return not has_fault and more < GROWTH * fewer


class Rematches:
    """Remembers the last race of each config, and some rows of the last fc."""

    def __init__(self) -> None:
        self._matches: list[_Match] = []
        self._directions: Directions | None = None
        self._slots: Sequence[Tensor] = ()
        self._likeliest: Sequence[int | None] = ()  # the layer of each of those

    def contest(
        self, case: Case, reading: Reading, runner: Runner, score: Score, *, wanted: bool | None
    ) -> Contest:
        config = comparable(reading.config), reading.raw_last_tap
        read, fed = self._taps(reading, runner)
        last = next((each for each in self._matches if each.config == config), None)
        known = last if last and last.taps_read == read and wanted is None else None
        if known and known.score.lengths == score.lengths:
            raced = known.contest
        elif wanted is False or (known and known.still_holds(score)):
            raced = Contest(lacks="time")
        else:
            raced = contest(case, reading, runner, score, self._directions)
            others = (each for each in self._matches if each is not last)
            self._matches = [*others, _Match(config, read, score, raced)]
        if not (raced.rivals or (last and last.refutes(read))):
            raced = replace(raced, taps_read=read)  # fc tells without a race
        runner.findings += _on_the_taps(reading.config.target_layer_ids, fed, raced)
        return _without_better_taps(raced) if fed == reading.config.target_layer_ids else raced

    def _taps(self, reading: Reading, runner: Runner) -> tuple[Taps | None, Taps | None]:
        """Those that fc shows in place of the config's, and those that its latest change shows.

        The change tells within ten steps. fc itself takes hundreds, and after a fine-tune onto
        other taps it keeps the old ones.
        """
        self._directions = self._directions or directions_of(runner, runner.trace)
        stated, read, fed = reading.config.target_layer_ids, None, None
        with suppress(ForgeError):  # fc is not finite, say; another finding tells of that
            if not (directions := self._directions):
                return None, None
            slots = read_slots(reading.checkpoint, runner.target.facts, FC_ROWS)
            likeliest = directions.likeliest_taps(slots)
            read = _clear_taps(directions, slots, likeliest, stated)
            if [each.shape for each in slots] == [each.shape for each in self._slots]:
                change = [now - before for now, before in zip(slots, self._slots, strict=True)]
                moved = directions.likeliest_taps(change)
                # A peak that has only gone from fc is that of another run's weights.
                layers = zip(moved, self._likeliest, likeliest, strict=True)
                if not any(at == before != now for at, before, now in layers if at is not None):
                    fed = _clear_taps(directions, change, moved, stated)
            self._slots, self._likeliest = slots, likeliest
        return None if read == stated else read, fed


def _clear_taps(
    directions: Directions, slots: Sequence[Tensor], likeliest: Sequence[int | None], stated: Taps
) -> Taps | None:
    """None unless they confirm the stated ones, or clearly contradict them."""
    if all(layer in (None, tap) for layer, tap in zip(likeliest, stated, strict=True)):
        return None if None in likeliest else stated
    corrected = corrected_taps(stated, directions.peaks(slots))
    return None if corrected == stated else corrected


def _without_better_taps(raced: Contest) -> Contest:
    """Early in a fine-tune onto the config's taps, the old ones still draft better."""
    best = raced.first("better")
    if not (best and best.field == "target_layer_ids"):
        return raced
    rivals = (replace(x, outcome="undecided") if x is best else x for x in raced.rivals)
    return replace(raced, rivals=tuple(rivals))


def _on_the_taps(stated: Taps, fed: Taps | None, raced: Contest) -> Iterator[Finding]:
    """fc shows these long before the drafts do."""
    if not (read := fed or (raced.taps_read if raced.doubts_taps else None)):
        return
    if read == stated:
        if raced.taps_read and raced.doubts_taps:
            message = (
                f"The config's taps are being fed, but fc still reads {list(raced.taps_read)}, "
                "from earlier training."
            )
            yield info("taps-moving", message, "Train on, and keep the config.")
        return
    when = "since the last evaluation" if fed else "in this run, or in one that it began from"
    message = f"The config states taps {list(stated)}, but fc learned layers {list(read)} {when}."
    fix = "Make the trainer feed what the config states, or state what it feeds."
    if all(tap - its in (0, 1) for tap, its in zip(stated, read, strict=True)):
        fix += " In transformers, layer k is hidden_states[k + 1]."
    yield error("taps-differ", message, fix)
