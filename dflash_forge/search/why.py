"""Why one drafter is behind another on the same text.

What can be mended is mended first, one thing after another, and its share is what it gains. For the
rest, a condition is sought under which the mended drafter is not so far behind: on its training
text, say, or at the first draft. That cause is worth what the drafter would gain by being only so
far behind everywhere, less what an earlier cause has claimed.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import pairwise
from operator import eq
from statistics import fmean
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dflash_forge.core.findings import ForgeError, info, spelled, warning
from dflash_forge.drafters.reading import Reading
from dflash_forge.measure.intervals import Counted, Figure, allowance
from dflash_forge.measure.replay import replay
from dflash_forge.measure.runner import Runner
from dflash_forge.measure.score import DIMENSIONS, Dimension, Score
from dflash_forge.measure.trace import Trace
from dflash_forge.rules.causes import CAUSES, Cause, Explanation
from dflash_forge.rules.mending import mending
from dflash_forge.rules.replies import part_name
from dflash_forge.rules.rivalry import LARGE_LOSS, SMALL_LOSS
from dflash_forge.rules.verdict import DEAD
from dflash_forge.search.contest import FEWEST_PROMPTS, LEAST_LOSS, contest
from dflash_forge.search.fingerprint import Directions
from dflash_forge.search.nearest_rivals import directions_of, peaks_of
from dflash_forge.search.series import LEAST_CHANGE, Entrant, runs_among, training_of
from dflash_forge.search.taps import Peak
from dflash_forge.targets.facts import goes_by

MOST_MENDS = 4
BLANKED_TEXTS = 24  # on which each tap is replaced by its mean
# A drafter that is weaker all round is less far behind under some conditions too. So one of them
# must account for this share of what is left of the gap.
LEAST_SHARE = 0.5
IDLE_TAP = 0.1  # of the accepted drafts, at most, are lost without it
UNCHANGED = 0.9  # of the replies take the very same steps without a tap that is dead
A_COPY, UNRELATED = 0.98, 0.3  # cosines of a table with the target's; a copy may be quantized
ROW_STRIDE = 16
WEAK_PART = 0.6  # of what it keeps elsewhere of the better drafter's accepted drafts
# Where several account for nearly all, the earlier is the cause and the later its symptom.
NEARLY_ALL = 0.8
_ORDER = ("falling", "drafts", "tap", "block", "target", "training-text", "kind-of-text")
_SPLITS: tuple[Dimension | Literal["kind"], ...] = ("kind", *DIMENSIONS)
_TABLES = ("embed_tokens", "lm_head")
_SECOND_TARGET = "Give the one that it was trained on as a second --target, which measures that."
_NEEDS = {
    "training-text": "the training set, as --text",
    "target": "the target that it was trained on, as a second --target",
    "training": "several checkpoints of its run, with the step in their names",
}


class _Mend(NamedTuple):
    cause: str
    reading: Reading
    how: str
    fix: str = ""


class _Claim(NamedTuple):
    cause: str
    length: Figure  # that the drafter would reach without this cause, or would gain
    evidence: str
    fix: str = ""
    is_certain: bool = False  # no mere weakness looks like it, so any share counts


class _Part(NamedTuple):
    name: str
    ours: Score
    theirs: Score

    @property
    def kept(self) -> float:
        return max(1 - _lost(self.theirs, self.ours), 1e-9)


@dataclass(frozen=True)
class _Blanked(Trace):
    """With one layer's mean for its states. The first token's are unlike any others, and stay."""

    layer: int
    mean: Tensor

    @classmethod
    def of(cls, trace: Trace, layer: int, indices: Sequence[int]) -> _Blanked:
        means = [trace.hidden(index, layer)[1:].float().mean(0) for index in indices]
        return cls(**vars(trace), layer=layer, mean=torch.stack(means).nanmean(0))

    def hidden(self, index: int, layer: int) -> Tensor:
        states = super().hidden(index, layer)
        if layer == self.layer:
            states[1:] = self.mean
        return states


def inquiries(entrants: Sequence[Entrant], runner: Runner) -> list[Inquiry]:
    """For the last checkpoint of each run. The best has nothing to explain, unless it is alone."""
    best, runs = max(entrants, key=lambda each: each.score.length), runs_among(entrants)
    opened = []
    for run in (run for run in runs if run != [best] or len(runs) == 1):
        opened.append(each := Inquiry(run, best))
        if each.is_behind or len(runs) == 1:
            each.examine(runner)
    return opened


class Inquiry:
    """Call `examine` on the text of the ranking, then the `on_...` methods that have evidence."""

    def __init__(self, run: Sequence[Entrant], best: Entrant) -> None:
        self.entrant = entrant = run[-1]
        self.best, self.training = best, training_of(run)
        self.gap = None if entrant is best else best.score.against(entrant.score)
        self.is_behind = bool(self.gap and self.gap.outcome == "better")
        self.reading, self.ours, self.theirs = entrant.reading, entrant.score, best.score
        self.whole_gap = _length(self.theirs) - _length(self.ours)
        self.gains: list[_Claim] = []
        self.conditions: list[_Claim] = []
        self.unmeasured: list[Cause] = []
        self.hints: list[Cause] = []
        self.checked: dict[str, str] = {}
        self.unchecked: dict[str, str] = {}
        self.is_open = False  # to evidence from other traces
        if self.training and self.training.trend == "falling":
            peak = max((each.score for each in run), key=lambda each: each.length)
            self.conditions.append(
                _Claim("falling", _length(peak), self.training.evidence, "", True)
            )

    def examine(self, runner: Runner) -> None:
        self.is_open, self.unchecked = True, dict(_NEEDS)
        if self.training:
            del self.unchecked["training"]
        replays = _Replays(runner)
        self._mend(replays)
        if self.is_behind and self.theirs.against(self.ours).outcome != "better":
            self.is_open, self.unchecked = False, {}  # nothing is left to explain
            return
        peaks = replays.peaks(self.reading)
        self._blank_taps(replays, peaks)
        if (
            self.is_behind
            and _are_blunt(peaks)
            and not _are_blunt(replays.peaks(self.best.reading))
        ):
            evidence = f"Its fc fits this target less sharply than that of {self.best.name}."
            self._hint("target", evidence, _SECOND_TARGET)
        self._compare_tables(replays)
        if self.is_behind:
            self._kinds_of_text()
            self._positions()
        else:
            self.unchecked |= dict.fromkeys(("kind-of-text", "block"), "a better drafter")

    def on_target(self, runner: Runner) -> None:
        name = runner.target.facts.name
        place = f"On the ranking's text, read by {name}," if runner.answered else f"On {name}"
        self._elsewhere("target", runner, place)

    def on_training_text(self, runner: Runner) -> None:
        texts, fix = runner.trace.texts, ""
        place = f"On {len(texts)} replies of the training set"
        if not texts.is_own:
            place += f", only {texts.own_share:.0%} of whose tokens are the target's greedy ones,"
            fix = (
                "Have the target write the training set's replies, and train again. If it is not "
                "behind with that file as --prompts, what it lacks is prompts like the ranking's."
            )
        self._elsewhere("training-text", runner, place, fix)

    def explanation(self) -> Explanation:
        causes = [*self._claims(), *self.unmeasured]
        left = abs(round(1.0 - sum(each.share or 0 for each in causes), 6))
        recorded = (config := self.entrant.case.drafter.config) and config.recorded_target
        is_foreign = recorded and not goes_by(self.entrant.case.require_target(), recorded)
        if is_foreign and "target" in self.unchecked and left:
            self._hint("target", f"Its config records another target, {recorded}.", _SECOND_TARGET)
        # One without a share may hold all that is left.
        causes.sort(key=lambda x: (x.cause == "flat", -(left if x.share is None else x.share)))
        named = {each.cause for each in causes}
        return Explanation(
            name=self.entrant.name,
            against=self.best.name if self.gap else None,
            gap=self.gap,
            causes=tuple(causes),
            cannot_tell=left if self.is_behind else None,
            hints=tuple(x for x in self.hints if x.cause not in named),
            checked={cause: x for cause, x in self.checked.items() if cause not in named},
            unchecked=self.unchecked if left else {},
            training=self.training,
        )

    def _mend(self, replays: _Replays) -> None:
        """Again and again, since one fault can hide another."""
        mends: list[_Mend] = []
        while len(mends) < MOST_MENDS and (mend := self._next_mend(replays)):
            mends.append(mend)
            self.reading = mend.reading
        # Rival taps may have narrowed the text to the excerpt, so the figures are taken only now.
        scores = [replays.score(x) for x in (self.entrant.reading, *(x.reading for x in mends))]
        both = scores[-1], replays.score(self.best.reading)
        self.ours, self.theirs = (replays.runner.labelled(x, replays.trace.texts) for x in both)
        self.whole_gap = _length(self.theirs) - _length(scores[0])
        for mend, (before, after) in zip(mends, pairwise(scores), strict=True):
            figures = f"its acceptance length goes from {before.length:.2f} to {after.length:.2f}"
            gain = _length(after) - _length(before)
            self.gains.append(_Claim(mend.cause, gain, f"{mend.how}, {figures}.", mend.fix))

    def _next_mend(self, replays: _Replays) -> _Mend | None:
        def gain(mend: _Mend) -> float:
            change = replays.score(mend.reading).against(replays.score(self.reading))
            return change.ratio - 1 if change.widened(allowance(3)).outcome == "better" else 0

        swap = max(self._swaps(), key=gain, default=None)
        if swap and gain(swap) > LEAST_LOSS:
            return swap
        if not self.reading.is_dflash:
            return None
        rival, borrowed = self._rival(replays), self._borrowed()
        if borrowed and gain(borrowed) > max(
            LEAST_LOSS, gain(rival) - LEAST_CHANGE if rival else 0
        ):
            return borrowed  # also in a tie, as many masks draft alike
        return rival

    def _borrowed(self) -> _Mend | None:
        """The race tries usual values, one at a time. The better drafter's may be neither."""
        ours, theirs = self.reading, self.best.reading
        is_alike = self.entrant.sample.keys() == self.best.sample.keys()
        if not (self.is_behind and is_alike and ours.variant is theirs.variant):
            return None
        changes = replace(theirs, checkpoint=ours.checkpoint).changes_from(ours)
        if ours.checkpoint != theirs.checkpoint:
            changes.pop("block_size", None)  # even untrained positions gain a little
        return self._with_values(changes) if changes else None

    def _swaps(self) -> Iterator[_Mend]:
        held = [name for name in _TABLES if f"{name}.weight" in self.reading.checkpoint.tensors]
        for names in dict.fromkeys([*((name,) for name in held), *[tuple(held)] * bool(held)]):
            with suppress(ForgeError):  # it cannot run without its own
                reading = self.reading.skipping(rf"^({'|'.join(names)})\.")
                how = f"With the target's {' and '.join(names)} in place of its own"
                yield _Mend("table", reading, how)

    def _rival(self, replays: _Replays) -> _Mend | None:
        ours, theirs = self.reading, self.best.reading
        raced = contest(
            self.entrant.case, ours, replays.runner, replays.score(ours), replays.directions
        )
        if not (rival := raced.first("better")):
            if raced.lacks or raced.first("undecided"):
                self.unchecked["config"] = "more text, with every layer, to rule out all rivals"
            return None
        mend = self._with_values(rival.changes)
        is_shared = self.is_behind and theirs.is_dflash and theirs.checkpoint != ours.checkpoint
        if is_shared and all(ours.config.get(x) == theirs.config.get(x) for x in rival.changes):
            pairs = (mend.reading, ours), (theirs.changed(**rival.changes), theirs)
            own, other = (replays.score(a).length - replays.score(b).length for a, b in pairs)
            if 2 * other > own:
                figures = f"it gains {own:.2f}, but {self.best.name} gains {other:.2f} too"
                self._hint("config", f"{mend.how}, {figures}.", mend.fix)
                return None
        return mend

    def _with_values(self, changes: dict[str, Any]) -> _Mend:
        reading = self.reading.changed(**changes)
        values = reading.changes_from(replace(self.entrant.reading, checkpoint=reading.checkpoint))
        fix = "`dflash-forge validate` shows how an engine reads the last layer."
        if values := {name: x for name, x in values.items() if name != "raw_last_tap"}:
            fix = mending(self.entrant.case, values)[0]
        return _Mend("config", reading, f"With {spelled(changes)}", fix)

    def _blank_taps(self, replays: _Replays, peaks: Sequence[Peak]) -> None:
        """Taps repeat each other, so one that fc has learnt to read may be idle and yet sound."""
        ours, theirs = self.reading, self.best.reading
        whole, before = (Score(x.prompts[:BLANKED_TEXTS]) for x in (self.ours, self.theirs))
        blanked = [replays.blanked(ours, layer) for layer in ours.layers]
        reads_any = any(whole.against(each).outcome == "better" for each in blanked)
        learnt = [each.stands_out for each in peaks]
        if not any(learnt):  # then only a drafter with the same taps shows what they can give
            learnt = [ours.layers != theirs.layers] * len(blanked)
        for tap, without, is_learnt in zip(
            ours.config.target_layer_ids, blanked, learnt, strict=True
        ):
            unchanged = fmean(map(eq, whole.lengths, without.lengths))
            is_dead = unchanged >= UNCHANGED and whole.length > DEAD
            is_idle = reads_any and not is_learnt and _lost(whole, without) < IDLE_TAP
            evidence = (
                f"With its tap at layer {tap} replaced by its mean, its acceptance length on "
                f"{len(whole.prompts)} replies goes from {whole.length:.2f} to {without.length:.2f}"
            )
            if is_dead and unchanged == 1:
                same = f"With its tap at layer {tap} replaced by its mean, no step changes."
                self._hint("tap", same, CAUSES["tap"][1])
            if self.is_behind and (is_dead or is_idle):
                pairs = zip(theirs.config.target_layer_ids, theirs.layers, strict=True)
                nearest, layer = min(pairs, key=lambda pair: abs(pair[0] - tap))
                after = replays.blanked(theirs, layer)
                evidence += f", and that of {self.best.name} (layer {nearest}) from "
                evidence += f"{before.length:.2f} to {after.length:.2f}."
                if _lost(before, after) > max(4 * _lost(whole, without), IDLE_TAP * (not is_dead)):
                    length = _length(self.theirs) / (_length(after) / _length(without))
                    self.conditions.append(_Claim("tap", length, evidence, is_certain=is_dead))

    def _compare_tables(self, replays: _Replays) -> None:
        """Weights that were trained with a table of their own are no better for the target's."""
        for name in _TABLES:
            if (cosine := replays.likeness(self.reading, name)) > A_COPY:
                continue
            evidence = (
                f"Its {name} is not the target's (cosine {cosine:.2f}), and a swap gains nothing "
                "clear, so it seems to have been trained with its own."
            )
            fix = "Check that the trainer loads the target's, which a tied model stores only once."
            if self.is_behind and cosine < UNRELATED < replays.likeness(self.best.reading, name):
                self.unmeasured.append(
                    Cause("table", None, None, warning("gap-cause", evidence, fix))
                )
            else:
                self._hint("table", evidence, fix)

    def _kinds_of_text(self) -> None:
        """The sharpest contrast first, since a part that holds the weak one is weak too."""
        sides = sorted(_sides(self.ours, self.theirs), key=lambda x: x[0].kept / x[1].kept)
        for weak, rest in sides:
            if weak.kept < WEAK_PART * rest.kept:
                evidence = (
                    f"Its acceptance length is {weak.ours.length:.2f} for {weak.name}, and "
                    f"{rest.ours.length:.2f} for the rest. {self.best.name} has "
                    f"{weak.theirs.length:.2f} and {rest.theirs.length:.2f}."
                )
                self._suppose("kind-of-text", rest.ours, rest.theirs, evidence)

    def _positions(self) -> None:
        ours, theirs = (each.acceptance for each in (self.ours, self.theirs))
        drafts, most = len(ours.reached), len(theirs.reached)
        if drafts < most:
            evidence = f"Its drafts a step number {drafts}, and those of {self.best.name} {most}."
            self._suppose("drafts", self.ours, self.theirs, evidence)
        first = [each.per_position[0] for each in (ours, theirs)]
        counts = (np.array(x.reached[: min(drafts, most)]) for x in (ours, theirs))
        later = [each[1:].sum() / max(each[:-1].sum(), 1) for each in counts]
        evidence = (
            f"Of its first drafts {first[0]:.0%} are accepted, and of {self.best.name}'s "
            f"{first[1]:.0%}. After an accepted draft, {later[0]:.0%} and {later[1]:.0%}."
        )
        # Two seeds can differ by 6% in their later drafts alone.
        is_steep = later[0] * first[1] < WEAK_PART * later[1] * first[0]
        if is_steep or theirs.length > (1 + LARGE_LOSS) * ours.length:
            self._suppose("block", self.ours, self.theirs, evidence, drafts=1)

    def _elsewhere(self, cause: str, runner: Runner, place: str, fix: str = "") -> None:
        if not self.is_open:
            return
        self.unchecked.pop(cause, None)
        ours, theirs = runner.score(self.reading), runner.score(self.best.reading)
        evidence = (
            f"{place} its acceptance length is {ours.length:.2f}, and in the ranking "
            f"{self.ours.length:.2f}."
        )
        change = ours.against(self.ours) if cause == "target" else ours.less(self.ours)
        is_stronger = change.outcome == "better"
        if not self.is_behind:
            if is_stronger:
                self._hint(cause, evidence, fix)
            return
        evidence += f" {self.best.name} has {theirs.length:.2f} and {self.theirs.length:.2f}."
        self.checked[cause] = evidence
        # Hard text levels any two drafters, so it must also do well there.
        if is_stronger or ours.against(theirs).outcome == "better":
            self._suppose(cause, ours, theirs, evidence, fix)

    def _suppose(
        self, cause: str, ours: Score, theirs: Score, evidence: str, fix: str = "", drafts: int = 0
    ) -> None:
        """That it were everywhere only as far behind as `ours` is, in its first `drafts`."""
        drafts = drafts or min(len(each.acceptance.reached) for each in (ours, theirs))
        tallies = (each.tally for each in (self.theirs, ours, theirs))
        length = Figure.of(partial(_handicapped, drafts), *tallies)
        self.conditions.append(_Claim(cause, length, evidence, fix, cause == "drafts"))

    def _claims(self) -> Iterator[Cause]:
        if self.gap and not self.is_behind:
            return
        left, whole = 1.0, self.whole_gap
        for cause, gain, evidence, fix, _ in (*self.gains, *self._inferred()):
            found = warning("gap-cause", evidence, fix or CAUSES[cause][1])
            if self.is_behind and whole.value > 0:
                low, high = (min(max(end, 0), left) for end in (gain / whole).interval)
                share = min(gain.value / whole.value, left)
                left = round(left - share, 9)
                yield Cause(cause, share, (low, high), found)
            else:
                yield Cause(cause, None, None, found)
        if (run := self.training) and run.trend in ("rising", "flat") and left:
            found = info("training-trend", run.evidence, CAUSES[run.trend][1])
            yield Cause(run.trend, None, None, found)

    def _inferred(self) -> Iterator[_Claim]:
        """Each with what it adds to those before it."""
        level, goal = _length(self.ours), self.theirs.length
        factor = allowance(len(self.conditions))

        def part(each: _Claim) -> float:
            return (each.length.value - level.value) / (goal - level.value)

        def holds(each: _Claim) -> bool:
            gain = each.length - level
            if each.cause == "falling":  # which is tested already
                return gain.value > 0
            is_clear = gain.value > factor * gain.half_width
            least = LEAST_CHANGE if each.is_certain else SMALL_LOSS
            is_material = min(each.length.value, goal) > (1 + least) * level.value
            return is_clear and is_material and (each.is_certain or part(each) >= LEAST_SHARE)

        def rank(each: _Claim) -> tuple[float, int]:
            covers = 1 if each.is_certain else min(part(each), NEARLY_ALL)
            return covers, -_ORDER.index(each.cause)

        while self.is_behind and goal > level.value * (1 + LEAST_CHANGE):
            if not (found := max(filter(holds, self.conditions), key=rank, default=None)):
                return
            yield found._replace(length=found.length - level)
            level = found.length

    def _hint(self, cause: str, evidence: str, fix: str = "") -> None:
        found = info("gap-hint", f"{evidence} That is not shown to be a cause.", fix)
        self.hints.append(Cause(cause, None, None, found))


class _Replays:
    """On the trace, until a reading needs layers that only the excerpt has."""

    def __init__(self, runner: Runner) -> None:
        self.runner, self.trace = runner, runner.trace
        self._on_excerpt = cache(lambda reading: self._replay(reading, self.trace))

    def score(self, reading: Reading) -> Score:
        runner = self.runner
        if not set(reading.layers) <= set(self.trace.layers) and runner.excerpt:
            self.trace = runner.excerpt
        return runner.score(reading) if self.trace is runner.trace else self._on_excerpt(reading)

    def blanked(self, reading: Reading, layer: int) -> Score:
        indices = range(min(len(self.trace.texts), BLANKED_TEXTS))
        return self._replay(reading, _Blanked.of(self.trace, layer, indices), indices)

    @cached_property
    def directions(self) -> Directions | None:
        excerpt = self.runner.excerpt
        return directions_of(self.runner, excerpt) if excerpt else None

    def peaks(self, reading: Reading) -> Sequence[Peak]:
        return peaks_of(reading, self.directions) if reading.is_dflash else ()

    def likeness(self, reading: Reading, table: str) -> float:
        """The cosine of its own with the target's. A reduced head is trained by design."""
        held = reading.checkpoint.tensors
        if f"{table}.weight" not in held or (table == "lm_head" and "d2t" in held):
            return 1.0
        model, at = self.runner.load(reading), _TABLES.index(table)
        pair = (model.embedding, model.head)[at], self.runner.target.tables()[at]
        own, other = (each[: min(map(len, pair))][::ROW_STRIDE].float().cpu() for each in pair)
        return (
            float(torch.cosine_similarity(own.flatten(), other.flatten(), dim=0))
            if own.shape == other.shape
            else 1.0
        )

    def _replay(self, reading: Reading, trace: Trace, indices: range | None = None) -> Score:
        runner = self.runner
        return replay(runner.load(reading), trace, reading.layers, indices, runner.progress)


def _sides(ours: Score, theirs: Score) -> Iterator[tuple[_Part, _Part]]:
    """Each part of the text with the rest, both ways: a drafter may lack one kind, or know one."""
    for by in _SPLITS:
        split = ours.split(by), theirs.split(by)
        labels = [label for label in split[0] if label in split[1]]
        for label in labels:
            name = part_name(by, label)
            part = _Part(name, *(each[label] for each in split))
            others = (sum((each[x] for x in labels if x != label), Score()) for each in split)
            rest = _Part(f"all but {name}", *others)
            if min(x.observations for x in (*part[1:], *rest[1:])) >= FEWEST_PROMPTS:
                yield from [(part, rest), (rest, part)][: len(labels) - 1]


def _are_blunt(peaks: Sequence[Peak]) -> bool:
    return any(each.among_blunt for each in peaks)


def _lost(before: Score, after: Score) -> float:
    """The share of the accepted drafts a step."""
    return (before.length - after.length) / max(before.length - 1, 1e-9)


def _length(score: Score) -> Figure:
    return Figure.of(lambda counts: sum(counts) / max(counts[0], 1), score.tally)


def _handicapped(drafts: int, best: Counted, ours: Counted, theirs: Counted) -> float:
    """The length of `best`, were each draft as much less likely as our first `drafts` are.

    A weaker drafter may lose a share of its chances, or of its odds. This takes the worse.
    """
    own, other = ((sum(x[1 : drafts + 1]) + 0.5) / (sum(x[:drafts]) + 1) for x in (ours, theirs))
    chances = np.array([later / max(earlier, 1) for earlier, later in pairwise(best)])
    odds = own * (1 - other) / (other * (1 - own))
    weakened = np.minimum(chances * own / other, chances * odds / (1 - chances + chances * odds))
    return float(1 + weakened.cumprod().sum())
