"""Which entries are checkpoints of one training run, in what order, and where that is heading."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from math import inf
from statistics import median
from typing import Any

import numpy as np

from dflash_forge.checkpoint.values import Floats, can_decode, iter_values
from dflash_forge.drafters.reading import Reading
from dflash_forge.measure.intervals import allowance
from dflash_forge.measure.score import Score
from dflash_forge.rules.case import Case
from dflash_forge.rules.causes import Training, Trend
from dflash_forge.rules.rivalry import SMALL_LOSS

SAMPLED_VALUES = 4096  # of each matrix
RELATED = 0.1  # the cosine of two runs' samples is 0, give or take 0.02
RECENT = 0.25  # of the steps; closer checkpoints differ too little to show a rise
LEAST_CHANGE = 0.02
_UNIT = r"(?:(?:global.?)?steps?|checkpoint|ckpt|iter(?:ation)?|epoch)[-_=]?"
_STEP = re.compile(
    rf"(?i)(?<![a-z])(?:{_UNIT}(\d+)(k?)|(?:{_UNIT})?(?:final|last|latest))(?![a-z\d])"
    r"|(?<![^/\\])(\d+)(?=[/\\]?$)"  # or a folder that is named by a number alone
)


@dataclass(frozen=True, eq=False)
class Entrant:
    case: Case
    reading: Reading
    score: Score

    @property
    def name(self) -> str:
        return self.case.drafter.name

    @cached_property
    def step(self) -> tuple[float, ...]:
        """The numbers that its name or its trainer states, such as an epoch and a step."""
        named = [float(a or b or inf) * (1000 if k else 1) for a, k, b in _STEP.findall(self.name)]
        return (*named, *_saved_steps(self.reading.checkpoint.settings))

    @cached_property
    def sample(self) -> dict[str, Floats]:
        """Of the trained matrices. The tables may be the target's in any run."""
        return {
            f"{name}{each.shape}": next(iter_values(each, elements=SAMPLED_VALUES))
            for name, each in self.reading.checkpoint.tensors.items()
            if name.startswith(("layers.", "midlayer.", "fc.")) and name.endswith("weight")
            if len(each.shape) == 2 and can_decode(each.dtype)
        }


def _saved_steps(settings: Mapping[str, Any]) -> Iterator[float]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _saved_steps(value)
        elif key in ("global_step", "step") and isinstance(value, int):
            yield value


def runs_among(entrants: Sequence[Entrant]) -> list[list[Entrant]]:
    """Each is in one, if only by itself.

    Two recipes from one seed have related weights too. So names that state a step must differ in
    nothing else, and weights that state none must lie along a path, by any numbers in their names
    or else in the order given.
    """
    groups: list[list[Entrant]] = []
    for each in sorted(
        entrants, key=lambda x: (x.step, [*map(int, re.findall(r"\d{1,12}", x.name))])
    ):
        home = next((group for group in groups if _follows(each, group[-1])), None)
        if home is None:
            groups.append(home := [])
        home.append(each)
    runs = (
        [group] if group[0].step or _is_path(group) else [[x] for x in group] for group in groups
    )
    return [run for each in runs for run in each]


def _follows(later: Entrant, earlier: Entrant) -> bool:
    ours, theirs = later.sample, earlier.sample
    if not ours or ours.keys() != theirs.keys():
        return False
    if later.step or earlier.step:
        stems = {re.sub(r"[-_./\\]", "", _STEP.sub("", x.name)) for x in (later, earlier)}
        if not (earlier.step and later.step > earlier.step and len(stems) == 1):
            return False
    elif any(np.array_equal(ours[name], theirs[name]) for name in ours):
        return False  # an edited copy: training moves every matrix
    with np.errstate(all="ignore"):
        return bool(median(np.corrcoef(ours[name], theirs[name])[0, 1] for name in ours) > RELATED)


def _is_path(run: Sequence[Entrant]) -> bool:
    """Each is further from the first than the one before it, and nearer to the last."""
    if len(run) < 3:
        return False
    points = [np.concatenate([each.sample[name] for name in run[0].sample]) for each in run]
    away, toward = ([np.linalg.norm(x - end) for x in points] for end in (points[0], points[-1]))
    return all(1.02 * a < b for x in (away, toward[::-1]) for a, b in pairwise(x))


def training_of(run: Sequence[Entrant]) -> Training | None:
    *earlier, last = run
    if not earlier:
        return None
    since = max(earlier, key=lambda each: each.score.length)
    change = last.score.against(since.score)
    trend: Trend = "falling"
    if (
        change.widened(allowance(len(earlier))).outcome != "worse"
        or change.ratio > 1 - LEAST_CHANGE
    ):
        steps = [each.step[-1] if each.step else inf for each in run]
        if steps[0] == inf:
            steps = [*range(1, len(run) + 1)]
        recent = (1 - RECENT) * max(step for step in steps if step < inf)
        since = [run[0], *(x for x, at in zip(earlier, steps, strict=False) if at <= recent)][-1]
        change = last.score.against(since.score)
        is_rising = change.outcome == "better" and change.ratio > 1 + LEAST_CHANGE
        is_flat = not change.is_void and change.ratio_interval[1] < 1 + SMALL_LOSS
        trend = "rising" if is_rising else "flat" if is_flat else "cannot tell"
    names, lengths = tuple(x.name for x in run), tuple(x.score.length for x in run)
    return Training(names, lengths, trend, since.name, change)
