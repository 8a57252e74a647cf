"""What the slots of `fc` say about the taps, and the bars that make a peak clear.

A fine-tune onto other taps leaves the old peaks as clear as they were. So even clear ones make the
taps `read`, and only drafter passes make them `measured`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from dflash_forge.config.dialects import write_zlab
from dflash_forge.config.provenance import Sourced
from dflash_forge.core.findings import Finding, error, info, warning
from dflash_forge.core.typed_json import json_property
from dflash_forge.drafters.reading import Reading
from dflash_forge.rules.case import Case
from dflash_forge.search.rivals import TAPS, Rival, Start, starting_point
from dflash_forge.targets.facts import TargetFacts

# docs/figures.md gives the figures behind these two.
TIMES_THE_NULL = 3.0
SHARP = 0.3
EMBEDDING_TAP = -1


@dataclass(frozen=True)
class Peak:
    tap: int  # the layer that fits best, or -1 for the embedding
    last: Literal["raw", "normed"] | None  # None unless it is the last, and the weights tell
    score: float
    scores: tuple[float, ...]  # of each layer
    null: float  # the score with the channels' signs flipped at random
    bar: float  # the least score that counts as a peak
    sharpness: float  # the lead over other layers, as a share of what this layer alone would give
    halves: tuple[int, int]  # the best layer on each half of the text
    trained: bool | None  # whether the slot differs from random numbers; None if it is not clear
    among_blunt: bool = False  # most slots are blunt, which discredits the sharp ones too

    @property
    def stands_out(self) -> bool:
        return self.score > self.bar

    @property
    def is_blunt(self) -> bool:
        return self.stands_out and self.sharpness < SHARP

    @json_property
    def doubt(self) -> str | None:
        """Why the weights do not settle this tap; None if they do."""
        if not self.stands_out:
            return "no layer stands out"
        if self.tap == EMBEDDING_TAP:
            return "it fits the embedding better than any layer"
        if self.is_blunt:
            return "other layers fit nearly as well"
        if set(self.halves) != {self.tap}:
            return f"the halves of the text name {self.halves[0]} and {self.halves[1]}"
        if self.among_blunt:
            return "most other slots have a blunt peak"
        return None

    @property
    def is_clear(self) -> bool:
        return self.doubt is None

    @property
    def ranking(self) -> list[int]:
        """The layers, best first."""
        return sorted(range(len(self.scores)), key=lambda at: (at != self.tap, -self.scores[at]))


@dataclass(frozen=True)
class Slot:
    """One tap. A rival's value is a layer, or "normed" for the last one after the final norm."""

    layer: int | str
    measured: bool
    rivals: tuple[Rival, ...]  # by drafter passes
    peak: Peak | None = None  # what the weights say


def likeliest_taps(peaks: Sequence[Peak]) -> tuple[int, ...]:
    """Clear peaks as they are. Any other slot takes its best layer that keeps the order."""
    taps: list[int] = []
    for slot, peak in enumerate(peaks):
        later = [(at, each.tap) for at, each in enumerate(peaks) if at > slot and each.is_clear]
        next_slot, next_tap = later[0] if later else (len(peaks), len(peak.scores))
        room = range(taps[-1] + 1 if taps else 0, next_tap - (next_slot - slot) + 1)
        in_order = [] if peak.is_clear else [layer for layer in peak.ranking if layer in room]
        taps.append((in_order or peak.ranking)[0])
    return tuple(taps)


def corrected_taps(stated: Sequence[int], peaks: Sequence[Peak]) -> tuple[int, ...]:
    """Only clear peaks overrule a config. Any other slot keeps its layer if the order allows."""
    taps = tuple(
        peak.tap if peak.is_clear else own for peak, own in zip(peaks, stated, strict=True)
    )
    if taps == tuple(stated) or list(taps) == sorted(set(taps)):
        return taps
    return likeliest_taps(peaks)


def with_peaks(reading: Reading, peaks: Sequence[Peak]) -> Reading:
    taps = corrected_taps(reading.config.target_layer_ids, peaks)
    is_raw = any(peak.is_clear and peak.last == "raw" for peak in peaks)
    return reading.changed(target_layer_ids=taps, raw_last_tap=is_raw)


def taps_field(peaks: Sequence[Peak], stated: Sequence[int] = ()) -> Sourced:
    """The taps as far as the weights alone tell them, and elsewhere as a config has `stated`."""
    taps = likeliest_taps(peaks)
    doubted = [(slot, peak) for slot, peak in enumerate(peaks) if not peak.is_clear]
    if not doubted:
        times = min(peak.score / peak.null for peak in peaks)
        reason = f"every slot of fc peaks at {times:.0f} times its null or more, on either half"
        return Sourced(taps, "read", f"{reason} of the text")
    reason = "; ".join(f"tap {taps[slot]} is in doubt: {peak.doubt}" for slot, peak in doubted)
    fits = len(stated) == len(peaks) and set(stated) <= set(range(len(peaks[0].scores)))
    if fits and (kept := corrected_taps(stated, peaks)) != taps:
        reason = f"as given where in doubt; fc suggests {list(taps)}, but {reason}"
        return Sourced(kept, "assumed", reason, (taps,))
    others = tuple(
        (*taps[:slot], layer, *taps[slot + 1 :])
        for slot, peak in doubted
        for layer in peak.ranking[:2]
        if layer not in taps
    )
    return Sourced(taps, "assumed", reason, others)


def why_no_peak(peaks: Sequence[Peak], target: TargetFacts) -> str:
    """For weights in which no slot has a peak."""
    if all(peak.trained is False for peak in peaks):
        return "fc cannot be told from random numbers, so the weights are untrained, or hardly so"
    if any(peak.trained for peak in peaks):
        return f"fc has been trained, but it seems for another model than {target.name}"
    return f"the weights are untrained, or were trained for another model than {target.name}"


def peak_findings(peaks: Sequence[Peak], target: TargetFacts) -> Iterator[Finding]:
    if any(peak.among_blunt for peak in peaks):
        yield warning(
            "taps-blunt",
            f"fc resembles the layers of {target.name}, but singles out few of them. A drafter "
            "for a relative looks like this: a base model, a distillation, a distant fine-tune.",
            "Check --target. A full recover races the layers by drafter passes.",
        )
    if any(peak.stands_out and peak.tap == EMBEDDING_TAP for peak in peaks):
        yield warning(
            "tap-is-embedding",
            "A slot of fc fits the target's embedding better than any layer, and target_layer_ids "
            "cannot name that. In transformers, layer k is hidden_states[k + 1].",
            "If the trainer read hidden_states[k], correct it and train again.",
        )
    clear = [peak.tap for peak in peaks if peak.is_clear]
    if len(set(clear)) < len(clear):
        yield warning(
            "taps-duplicate",
            f"More than one slot of fc reads the same layer: {clear}. Engines that collect each "
            "layer once then give fc too few states.",
            "Add those slots' columns together into one slot, and list the layer once.",
        )
    if clear != sorted(clear):
        yield warning(
            "taps-unsorted",
            f"The slots of fc read layers {clear}, in that order. z-lab's loader feeds them so, "
            "but vLLM and SGLang feed fc in layer order, whatever the config lists.",
            f"Reorder fc's blocks of {target.hidden_size} columns by layer, and sort the taps.",
        )


def differing_taps(origin: str, stated: Sequence[int], peaks: Sequence[Peak]) -> Iterator[Finding]:
    """Only clear peaks contradict a config."""
    differs = any(x.is_clear and x.tap != tap for tap, x in zip(stated, peaks, strict=False))
    if differs or len(stated) not in (0, len(peaks)):
        read = ", ".join(str(peak.tap) if peak.is_clear else "?" for peak in peaks)
        message = f"{origin} has taps {list(stated)}, but fc reads [{read}]."
        fix = (
            "Use the taps that were read, unless the drafter was fine-tuned onto the config's: "
            "fc goes on showing the earlier ones."
        )
        yield warning("taps-differ", message, fix)


def last_tap_finding(how: str | None, target: TargetFacts, *, is_settled: bool) -> Finding:
    reads = f"The drafter reads layer {target.num_hidden_layers - 1}, the target's last"
    seen = "; fc does not show whether before or after the final norm, but a full recover does"
    if how:
        seen = f", {how}: {'before' if how == 'raw' else 'after'} the final norm"
        seen += "" if is_settled else ", though that is not settled"
    return warning(
        "last-tap-found",
        f"{reads}{seen}. No config key says which, and engines differ; "
        "z-lab's loop reads it normed.",
        "`dflash-forge validate --engine NAME` checks this tap for your engine; "
        "`smoke` reads it raw with --raw-last-tap.",
    )


def obstacle_to_a_config(case: Case) -> str:
    """Empty if there is none. The taps need only fc, whatever is amiss with the other tensors."""
    drafter = case.drafter
    if drafter.weights_error:
        return drafter.weights_error.finding.message
    return "" if drafter.variant.is_supported else f"This is {drafter.variant.title}."


def start_for_taps(case: Case) -> Start | None:
    """A config keeps its other values, however wrong its taps are."""
    if obstacle_to_a_config(case):
        return None
    inferred = starting_point(replace(case, drafter=replace(case.drafter, config=None)))
    if not (file := case.drafter.config):
        return inferred
    runnable = file.stated.replace(target_layer_ids=inferred.reading.config[TAPS])
    return starting_point(case.with_config(write_zlab(runnable)))


class TapsOutcome:
    """What the weights show without a pass of the drafter. It answers as an `Outcome` does."""

    def __init__(self, case: Case, start: Start | None, peaks: Sequence[Peak]) -> None:
        self.case, self.target, self.start, self.peaks = case, case.require_target(), start, peaks
        file = case.drafter.config
        self.stated = (file.stated.get(TAPS) or ()) if file and start else ()
        self.taps = taps_field(peaks, self.stated)
        self.slots = tuple(
            Slot("normed" if peak.last == "normed" else tap, False, rivals=(), peak=peak)
            for tap, peak in zip(self.taps.value, peaks, strict=True)
        )
        standing = [peak for peak in peaks if peak.stands_out]
        last_layer = self.target.num_hidden_layers - 1
        self._last = next((peak for peak in standing if peak.tap == last_layer), None)
        self.last_tap = self._last.last if self._last else None
        self.fields: dict[str, Sourced] = {}
        self.reading: Reading | None = None
        if not standing:
            self.answer = f"No tap can be read: {why_no_peak(peaks, self.target)}."
            if any(peak.trained for peak in peaks):
                self.answer += " Or its peaks have faded, as they slowly do in a long run."
            return
        count = sum(peak.is_clear for peak in peaks)
        self.answer = (
            f"Taps {list(self.taps.value)}: {count} of {len(peaks)} are clear in fc. "
            "A later fine-tune onto other taps would not show there."
        )
        self.fields = {**(start.fields if start else {}), TAPS: self.taps}
        if start:
            self.reading = start.reading.changed(target_layer_ids=self.taps.value)

    def findings(self) -> Iterator[Finding]:
        if not self.fields:
            fix = "Check --target and the checkpoint. A full recover judges by drafter passes."
            yield error("weights-not-for-target", self.answer, fix)
            return
        yield from peak_findings(self.peaks, self.target)
        if self._last:
            yield last_tap_finding(self.last_tap, self.target, is_settled=self._last.is_clear)
        if not self.start:
            yield info(
                "taps-only",
                f"{obstacle_to_a_config(self.case)} So no config is written. The taps are "
                "zero-based layers. EAGLE-3's and speculators' configs, and GGUF, store "
                f"{[tap + 1 for tap in self.taps.value]}.",
            )
            return
        yield from self.start.findings
        if file := self.case.drafter.config:
            yield from differing_taps(file.origin, self.stated, self.peaks)
