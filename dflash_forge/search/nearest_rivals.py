"""A config's nearest rivals: the usual mistakes, and the taps and masks that its weights favour."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress

from dflash_forge.core.findings import ForgeError
from dflash_forge.drafters.dflash.model import DFlashModel
from dflash_forge.drafters.reading import Reading
from dflash_forge.measure.runner import Runner
from dflash_forge.measure.trace import Trace, every_layer
from dflash_forge.rules.case import Case
from dflash_forge.search.fingerprint import Directions, read_slots
from dflash_forge.search.masks import Masks
from dflash_forge.search.rivals import MASK, Rivals, starting_point
from dflash_forge.search.taps import Peak, corrected_taps, likeliest_taps

FC_ROWS = 768  # enough to read the taps from


def directions_of(runner: Runner, trace: Trace) -> Directions | None:
    """None if the trace lacks a layer, or has too few tokens."""
    with suppress(ForgeError):
        return Directions.of(runner, trace) if _has_every_layer(runner, trace) else None
    return None


def peaks_of(reading: Reading, directions: Directions | None) -> Sequence[Peak]:
    """Empty without directions, or if fc cannot be read; another finding tells of that."""
    with suppress(ForgeError):
        if directions:
            slots = read_slots(reading.checkpoint, directions.target.facts, FC_ROWS)
            return directions.peaks(slots)
    return ()


def _has_every_layer(runner: Runner, trace: Trace) -> bool:
    return set(every_layer(runner.target.facts.num_hidden_layers)) <= set(trace.layers)


class NearestRivals:
    def __init__(
        self,
        case: Case,
        reading: Reading,
        runner: Runner,
        trace: Trace,
        directions: Directions | None = None,
    ) -> None:
        self.reading, self.target, self.layers = reading, case.require_target(), set(trace.layers)
        self.has_every_layer = _has_every_layer(runner, trace)
        self.peaks = peaks_of(reading, directions or directions_of(runner, trace))
        model = runner.load(reading)
        assert isinstance(model, DFlashModel)
        self.masks = Masks(model, starting_point(case).masks, runner.embedding_rows(reading))

    def rivals(self, length: int) -> list[Reading]:
        """`length` is that of the longest text."""
        rivals = Rivals(self.reading, self.target, length)
        tried = [
            *(each for each in self._other_taps() if set(each.layers) <= self.layers),
            *rivals.each(MASK, self.masks.rivals(self.reading.config.mask_token_id)),
            *rivals.usual(),
        ]
        # A config may state a default, and spell it otherwise: 1 for 1.0.
        return [each for each in tried if each.changes_from(self.reading)]

    def _other_taps(self) -> Iterator[Reading]:
        """No key says how the last layer is read, so taps that reach it are tried both ways."""
        reading, peaks = self.reading, self.peaks
        own, last = reading.config.target_layer_ids, reading.config.num_target_layers - 1
        read = [corrected_taps(own, peaks), likeliest_taps(peaks)] if peaks else []
        shifted = [tuple(min(max(tap + step, 0), last) for tap in own) for step in (-1, 1)]
        for taps in (own, *read, *shifted):
            if len(set(taps)) == len(taps) and min(taps) >= 0:
                for is_raw in (reading.raw_last_tap, not reading.raw_last_tap):
                    yield reading.changed(target_layer_ids=taps, raw_last_tap=is_raw)
