"""What a search has shown: the winner's trials on other prompts, and the verdict on each field."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import inf, isfinite
from typing import Any, Literal

from dflash_forge.config.provenance import Sourced
from dflash_forge.core.findings import Finding, error, info, listed, warning
from dflash_forge.drafters.reading import Reading
from dflash_forge.drafters.registry import FIELDS
from dflash_forge.measure.intervals import PairedDifference
from dflash_forge.measure.score import Score
from dflash_forge.rules.verdict import DEAD, MISCONFIGURED
from dflash_forge.search.rivals import (
    MASK,
    SEARCHED,
    TAPS,
    Correction,
    Rival,
    Start,
    differences,
    stated,
)
from dflash_forge.search.smooth_score import (
    CONFLICT,
    Batches,
    Fold,
    Margin,
    SmoothScorer,
    doubling,
    has_a_chance,
)
from dflash_forge.search.taps import (
    Peak,
    Slot,
    differing_taps,
    last_tap_finding,
    peak_findings,
    taps_field,
    why_no_peak,
)
from dflash_forge.targets.facts import NORMED, TargetFacts

PROOF = 3.0  # standard errors, with prompts as the observations
EARLY_PROOF = 4.0  # before all prompts are seen, since each look is another chance to err
SMALLEST_MARGIN = 0.003  # nats; less could be a quirk of these prompts, however steady
FEWEST_PROMPTS = 8
LEVEL_PROMPTS, LEVEL_Z = 16, 1.0  # a rival this close by then will hardly be beaten
ROUT_NATS, ROUT_Z = 0.05, 3.0  # a rival this far behind is scored no further
MOST_ALTERNATIVES, MOST_TWINS = 6, 32
BLOCK = "block_size"
ON_RECORD = ("reference", "trainer")  # a tie in the search does not turn these into guesses
_MORE_TOKENS = "more tokens may separate them (--budget 1800)"


class Trial:
    """A winner against one rival, on prompts that did not choose it."""

    def __init__(self, winner: Reading, rival: Reading) -> None:
        self.winner, self.rival, self.fields = winner, rival, differences(winner, rival)
        self.margin = Margin(inf, inf, 0)  # the winner's, once there are units behind it
        self.beaten = self.closed = False
        self.proven = False  # beaten over enough prompts to say so by itself
        self.is_check = False  # of a tap that the weights show, so a conflict is followed up

    @property
    def keeps_level(self) -> bool:
        is_level = self.margin.units >= LEVEL_PROMPTS and self.margin.z < LEVEL_Z
        return not self.beaten and (self.closed or is_level)

    @property
    def conflicts(self) -> bool:
        margin = self.margin
        return margin.units >= FEWEST_PROMPTS and margin.z <= -PROOF and margin.nats < -CONFLICT

    def advance(self, scorer: SmoothScorer, seen: Batches, total: int) -> None:
        self.margin = margin = scorer.margin(self.winner, self.rival, seen, by_prompt=True)
        if margin.units < FEWEST_PROMPTS:
            self.margin = margin = scorer.margin(self.winner, self.rival, seen)
            self.closed = self.beaten = margin.nats > ROUT_NATS and margin.z > ROUT_Z
            return
        bar = PROOF if len(seen) == total else EARLY_PROOF
        self.proven = self.beaten = margin.nats >= SMALLEST_MARGIN and margin.z >= bar
        hopeless = not has_a_chance(margin, PROOF, len(seen) / total, SMALLEST_MARGIN)
        may_conflict = self.is_check and margin.nats <= -CONFLICT
        self.closed = self.beaten or (hopeless and not may_conflict)


class Trials(tuple[Trial, ...]):
    """A winner against all its rivals, or against those of one field or tap."""

    def on(self, name: str) -> Trials:
        return Trials(each for each in self if name in each.fields)

    def on_slot(self, slot: int) -> Trials:
        return Trials(t for t in self if t.rival.layers[slot] != t.winner.layers[slot])

    @property
    def ties(self) -> list[Trial]:
        """The closest first."""
        return sorted((t for t in self if not t.beaten), key=lambda trial: trial.margin.nats)

    @property
    def runner_up(self) -> Trial | None:
        scored = (trial for trial in self.ties or self if trial.margin.units)
        return min(scored, key=lambda trial: trial.margin.nats, default=None)

    @property
    def is_settled(self) -> bool:
        return bool(not self.ties and self.runner_up and self.runner_up.proven)


def confirm(scorer: SmoothScorer, trials: Trials, fold: Fold, on_round: Callable[[], None]) -> None:
    """Advances the trials in place, so that what a stopped search has scored is kept."""
    distant = trials.on("rope_theta")  # it changes few predictions, so every position is scored
    near = [trial for trial in trials if trial not in distant and not trial.closed]
    for group, batches in ((near, fold.batches), (distant, fold.dense)):
        for seen in doubling(batches):
            on_round()
            # One rival that keeps level leaves a field a tie. A tap's rivals may show a conflict.
            tied = {name for trial in group if trial.keeps_level for name in trial.fields} - {TAPS}
            running = [t for t in group if not t.closed and not tied.issuperset(t.fields)]
            scorer.score([trial.rival for trial in running], seen)
            for trial in running:
                trial.advance(scorer, seen, len(batches))
    slots = range(len(trials[0].winner.layers))
    for group in (*map(trials.on, SEARCHED), *map(trials.on_slot, slots)):
        _prove_runner_up(scorer, group, fold.batches)


def _prove_runner_up(scorer: SmoothScorer, trials: Trials, batches: Batches) -> None:
    """A rival that was routed on one batch gives no margin worth reporting."""
    tried: list[Trial] = []
    while not trials.ties and (trial := trials.runner_up) and not trial.proven:
        if trial in tried:
            return  # too few prompts to prove anything
        tried.append(trial)
        for seen in doubling(batches, FEWEST_PROMPTS // 2):
            trial.advance(scorer, seen, len(batches))
            if trial.closed:
                break


@dataclass(frozen=True)
class Outcome:
    start: Start
    target: TargetFacts
    found: Reading  # what scores best
    best: Reading  # that, unless the given config accepts more
    is_alive: bool
    is_complete: bool  # neither the budget nor the user cut it short
    is_own_text: bool  # acceptance on it is what a server would see
    score: Score  # of `best`, on prompts that the search did not use
    start_score: Score
    changes: tuple[Correction, ...]
    peaks: Sequence[Peak]
    trials: Trials  # none if the search ended before it confirmed anything
    mask_twins: tuple[int, ...]  # rows all but equal to that of the mask found
    mask_is_known: bool  # the weights point to it
    block_ties: tuple[int, ...]  # the sizes at which the first drafts are as good as at any
    block_range: range  # those that it may have been trained at; empty if drafts do not tell
    length: int  # of the longest traced text
    searched: Fold
    held_out: Fold
    passes: int  # of the drafter over a batch of prompts

    @property
    def reading(self) -> Reading | None:
        """None if no config makes the drafter work."""
        return self.best if self.is_alive else None

    @property
    def gain(self) -> PairedDifference:
        return self.score.against(self.start_score)

    @property
    def last_tap(self) -> Literal["raw", "normed"] | None:
        if not self.is_alive or self.target.num_hidden_layers - 1 not in self.best.config[TAPS]:
            return None
        return "raw" if self.best.raw_last_tap else "normed"

    @cached_property
    def fields(self) -> dict[str, Sourced]:
        if not self.is_alive:
            return {}
        fields = dict(self.start.fields)
        for name in SEARCHED:
            value, old = stated(self.best, name), fields.get(name)
            if (old.source != "shape") if old else (value is not None):
                kept = old if old and old.value == value else None
                fields[name] = self._sourced(name, value, kept)
        return {name: fields[name] for name in FIELDS if name in fields}

    @property
    def runners_up(self) -> dict[str, Rival]:
        names = [name for name in SEARCHED if name in self.fields and name not in self._overruled]
        found = {name: self.trials.on(name).runner_up for name in names}
        return {name: _rival(_value(name, trial), trial) for name, trial in found.items() if trial}

    @property
    def slots(self) -> tuple[Slot, ...]:
        """The evidence for the taps that score best. After a conflict none is measured."""
        slots, is_trusted = [], self.is_complete and not self._conflicts
        for at, peak in enumerate(self.peaks if self.is_alive else ()):
            trials = self.trials.on_slot(at)
            scored = sorted(
                (t for t in trials if t.margin.units), key=lambda t: t.rival.config[TAPS]
            )
            # A peak in doubt still speaks against a narrow win of a layer not among its best.
            is_plausible = not peak.stands_out or self.found.config[TAPS][at] in peak.ranking[:2]
            is_plausible |= all(trial.margin.nats > CONFLICT for trial in scored)
            is_settled = trials.is_settled and is_plausible
            rivals = tuple(_rival(_layer(trial.rival, at), trial) for trial in scored)
            slots.append(Slot(_layer(self.found, at), is_settled and is_trusted, rivals, peak))
        return tuple(slots)

    @property
    def answer(self) -> str:
        """Config or training, in one sentence."""
        question = "whether it is the config or the training"
        config = self.start.origin or "the inferred config"
        before, after = self.start_score.length, self.score.length
        wrong = ", ".join(name for change in self.changes if change.wrong for name in change.given)
        if self.is_complete and not self.is_alive:
            return f"It is not the config: {self._why_dead}."
        if obstacle := self._why_no_answer:
            known = f"{config} has the wrong {wrong}. " if wrong else self._what_fc_shows
            question = "whether the rest is the config or the training" if known else question
            return f"{known}Cannot tell {question}: {obstacle}."
        mending = f"correcting {wrong} in {config}" if wrong else f"correcting {config}"
        if self.gain.outcome == "better":
            gain = f"{mending} raises the acceptance length from {before:.2f} to {after:.2f}"
            if after <= MISCONFIGURED[1]:
                return f"It is both: {gain}, and the rest of the gap lies in the training."
            return f"It is the config: {gain}."
        if wrong:
            cause = f"mostly the training: {mending} gains no clear acceptance"
        else:
            cause = f"the training: nothing clearly beats {config}"
        return f"If {after:.2f} is too low, it is {cause}."

    def is_wrong(self, given: Mapping[str, Any], *, costs: bool, scores_worse: bool) -> bool:
        """Whether given values are shown to be wrong. One that ties with the winner never is."""
        if TAPS in given:  # a peak alone may date from before a fine-tune
            loses = costs or scores_worse
            slots = zip(self.slots, self.peaks, self.best.config[TAPS], given[TAPS], strict=True)
            shown = (
                s.measured or (peak.is_clear and loses)
                for s, peak, ours, theirs in slots
                if ours != theirs
            )
            if any(shown) and not self._conflicts:
                return True
        if BLOCK in given:  # a longer block accepts more, whichever was trained
            return costs and (scores_worse or given[BLOCK] < self.block_range.start)
        if any(self._ties(name, value) for name, value in given.items()):
            return False
        is_measured = any(f.source == "measured" for n, f in self.fields.items() if n in given)
        return costs or (scores_worse and is_measured)

    def _ties(self, name: str, value: Any) -> bool:
        alone = (trial for trial in self.trials.ties if trial.fields == [name])
        is_twin = name == MASK and value in self.mask_twins
        return is_twin or any(stated(trial.rival, name) == value for trial in alone)

    def findings(self) -> Iterator[Finding]:
        yield from self.start.findings
        if not self.is_alive:
            if self.is_complete:
                yield self._dead()
            return
        if self.last_tap:
            taps = self.best.config.target_layer_ids
            at = taps.index(self.target.num_hidden_layers - 1)
            is_settled = any(
                t.beaten and t.rival.config[TAPS] == taps for t in self.trials.on(TAPS)
            )
            is_settled |= self.peaks[at].last == self.last_tap
            yield last_tap_finding(self.last_tap, self.target, is_settled=is_settled)
        yield from peak_findings(self.peaks, self.target)
        for change in self.changes:
            if TAPS in change.given and not (change.wrong or self._conflicts):
                yield from differing_taps(str(self.start.origin), change.given[TAPS], self.peaks)
        if self._conflicts:
            yield warning(
                "taps-conflict",
                f"fc clearly shows taps {self._conflicts}, yet the drafter does clearly better "
                "with other layers there, so no tap is called measured. A drafter fine-tuned onto "
                "other taps could do this.",
                "Look the taps up in the trainer's config, or use text like the training data.",
            )
        if (scale := self.best.config.input_embedding_scale) != 1:
            yield warning(
                "embedding-scale-found",
                f"The drafter does best with the target's embeddings multiplied by {scale:.4g}. "
                "Not every engine reads input_embedding_scale.",
                "`dflash-forge validate --engine NAME` tells whether yours does.",
            )
        if not self._why_no_answer:
            yield from self._remaining_gap()

    @property
    def _why_no_answer(self) -> str:
        if not self.is_complete:
            return "the search was stopped"
        if not self.is_own_text:
            return "the text is not the target's"
        return "the replies are empty or a loop" if self.score.is_void else ""

    @property
    def _what_fc_shows(self) -> str:
        """That holds on any text, and needs no search."""
        taps = taps_field(self.peaks)
        is_shown = taps.source == "read" and not self._conflicts
        return f"fc reads taps {list(taps.value)}. " if is_shown else ""

    @property
    def _overruled(self) -> list[str]:
        return differences(self.found, self.best)

    @property
    def _conflicts(self) -> list[int]:
        """The clear peaks that drafter passes overrule."""
        return [
            peak.tap
            for at, (peak, tap) in enumerate(zip(self.peaks, self.best.config[TAPS], strict=True))
            if peak.is_clear
            and (peak.tap != tap or any(trial.conflicts for trial in self.trials.on_slot(at)))
        ]

    def _sourced(self, name: str, value: Any, kept: Sourced | None) -> Sourced:
        """`kept` is what was believed before the search, if the value is still that."""
        trials = self.trials.on(name)

        def assumed(reason: str, others: Sequence[Any]) -> Sourced:
            is_on_record = kept and kept.source in ON_RECORD
            return kept if kept and is_on_record else Sourced(value, "assumed", reason, (*others,))

        tied = (_value(name, trial) for trial in trials.ties)
        ties = list({repr(each): each for each in tied}.values())[:MOST_ALTERNATIVES]
        if name == TAPS:
            unsettled = ", ".join(str(slot.layer) for slot in self._open_slots)
            reason = f"neither fc nor drafter passes settle tap {unsettled}; {_MORE_TOKENS}"
            return self._taps() or assumed(reason, ties)
        if name in self._overruled:
            reason = "as given; another value scores better, but accepted no more drafts"
            return Sourced(value, "assumed", reason, (stated(self.found, name),))
        if name == BLOCK and (sizes := self.block_range):
            reason = f"drafts fall away as if it was trained at {sizes[0]} to {sizes[-1]}"
            return assumed(reason, [size for size in sizes if size != value])
        if name == BLOCK and self.block_ties:
            reason = "drafts do not reveal the trained size; time the sizes in your engine"
            return assumed(reason, [size for size in self.block_ties if size != value])
        if name == MASK and self.mask_twins:
            rows = listed([str(row) for row in sorted((value, *self.mask_twins))], 4)
            reason = f"one answer: rows {rows} are all but equal, so any of them will serve"
            return assumed(reason, self.mask_twins[:MOST_TWINS])
        if not trials:
            why = "accepted the most drafts" if self.trials else "the best when the search stopped"
            return kept or Sourced(value, "assumed", why)
        if not (trials.is_settled and (trial := trials.runner_up)):
            return assumed(self._why_open(name), ties)
        margin = f"{trial.margin.nats:.3f} ± {trial.margin.error:.3f} nats"
        rival = _value(name, trial)
        if name == MASK and not self.mask_is_known:
            reason = f"best of the rows tried, by {margin}, but the weights point to another"
            return assumed(reason, [rival])
        return Sourced(value, "measured", f"beats the runner-up by {margin}", (rival,))

    def _taps(self) -> Sourced | None:
        """None if some slot is merely left open."""
        taps, read = self.best.config.target_layer_ids, taps_field(self.peaks)
        if self._conflicts:
            rest = {read.value, self.found.config[TAPS]} - {taps}
            return Sourced(taps, "assumed", "the weights and drafter passes conflict", (*rest,))
        if not self.is_complete:
            return Sourced(
                taps, "assumed", "the best found, but the search stopped before its check"
            )
        trial = self.trials.on(TAPS).runner_up
        rival = trial.rival.config[TAPS] if trial else taps  # the same, if only the norm differs
        others, is_found = () if rival == taps else (rival,), self.found.config[TAPS] == taps
        if is_found and all(slot.measured for slot in self.slots):
            return Sourced(taps, "measured", "each drafts better than its rivals", others)
        if read.source == "read":
            return Sourced(taps, "read", f"{read.reason}; no neighbour drafts much better", others)
        reason = "from fc, and by drafter passes where it left doubt"
        return Sourced(taps, "read", reason, others) if is_found and not self._open_slots else None

    @property
    def _open_slots(self) -> list[Slot]:
        pairs = zip(self.slots, self.peaks, strict=True)
        return [slot for slot, peak in pairs if not (slot.measured or peak.is_clear)]

    def _why_open(self, name: str) -> str:
        if not self.is_complete:
            return "the best found, but the search stopped before it was confirmed"
        if not self.trials.on(name).ties:
            return "the best found, but the trace has too few prompts to confirm it"
        if name == "rms_norm_eps":
            return "not searched: the usual values hardly change the output"
        if name == "rope_theta":
            return "a tie; longer prompts or more tokens (--budget 1800) may separate them"
        is_out_of_reach = (self.best.config.sliding_window or self.length) >= self.length
        if name in ("rope_scaling", "layer_types") or (
            name == "sliding_window" and is_out_of_reach
        ):
            return f"a tie; prompts far longer than {self.length} tokens may separate them"
        return f"a tie; {_MORE_TOKENS}"

    @property
    def _why_dead(self) -> str:
        name = self.target.name
        if not any(peak.stands_out for peak in self.peaks):
            return why_no_peak(self.peaks, self.target)
        if all(peak.is_clear for peak in self.peaks):
            return f"fc was trained on {name}, but the drafter has learnt too little to be of use"
        return f"the weights are hardly trained, or were trained for a relative of {name}"

    def _dead(self) -> Finding:
        seen = f"the best reaches an acceptance length of {self.score.length:.2f}"
        if self.score.length > DEAD or not self.is_own_text:
            seen = "the best does no better with the target's features than with misplaced ones"
        return error(
            "weights-not-for-target",
            f"No config beats a dead drafter ({seen}): {self._why_dead}. No config was written.",
            "Check --target, and that this is the checkpoint from the end of training.",
        )

    def _remaining_gap(self) -> Iterator[Finding]:
        given, length = self.start.origin, self.score.length
        gap = "the remaining gap lies in the training, not in the config."
        if given and self._overruled:
            yield info(
                "given-config-kept",
                f"Another config scores better than {given}, but accepted fewer drafts on the "
                f"held-out prompts, so the given values are kept. If the two are this close, {gap}",
                "--budget 1800 compares them on more tokens.",
            )
        elif given and not (
            self.gain.outcome == "better" or any(change.wrong for change in self.changes)
        ):
            yield info(
                "gap-is-training",
                f"Nothing beats {given}. If an acceptance length of {length:.2f} is less than you "
                f"expected, {gap}",
                "Train for longer, or on text more like what you serve.",
            )
        elif length <= MISCONFIGURED[1]:
            yield info(
                "gap-is-training",
                f"Even the best config found reaches only {length:.2f} on these prompts, so {gap}",
                "Measure on text like the training data with `dflash-forge smoke --prompts`.",
            )


def _value(name: str, trial: Trial) -> Any:
    config = trial.rival.config
    if name == "is_causal" and config.is_causal is None:  # then it goes by layer
        return config.causal[0] if len(set(config.causal)) == 1 else config.causal
    return stated(trial.rival, name)


def _rival(value: Any, trial: Trial) -> Rival:
    margin = trial.margin
    return Rival(value, margin.nats, margin.error if isfinite(margin.error) else None, trial.beaten)


def _layer(reading: Reading, slot: int) -> int | str:
    return "normed" if reading.layers[slot] == NORMED else reading.layers[slot]
