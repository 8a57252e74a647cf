"""What `compare --why` has found, and its words. search/why.py measures it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

from dflash_forge.core.findings import Finding, info
from dflash_forge.core.typed_json import INLINE, json_property
from dflash_forge.measure.intervals import Interval, PairedDifference

Trend = Literal["rising", "flat", "falling", "cannot tell"]
Area = Literal["config", "text", "block", "inputs", "training"]

# Each cause's area, and the next step.
CAUSES: dict[str, tuple[Area, str]] = {
    "config": ("config", "Correct the config."),
    "training-text": ("text", "Train on the target's own replies to more prompts like yours."),
    "kind-of-text": ("text", "Add the target's replies of that kind to the training set."),
    "drafts": ("block", "Train with a longer block, if `dflash-forge tune` shows that it pays."),
    "block": (
        "block",
        "Train with the block size that you serve, and give later positions more of the loss.",
    ),
    "tap": ("inputs", "Check what the trainer fed that slot of fc, and train again."),
    "table": ("inputs", "Save the weights without it, so that engines use the target's."),
    "target": ("inputs", "Serve it with that target, or train it further on this one."),
    "rising": ("training", "Train for longer."),
    "flat": ("training", "More of the same steps will not help: change the data or the recipe."),
    "falling": ("training", "Keep the best one, and check the learning rate and for overfitting."),
}


@dataclass(frozen=True)
class Cause:
    cause: str  # such as "config", "training-text", "block", "tap" or "rising"
    share: float | None  # of the gap, from 0 to 1; None where nothing measures it
    share_interval: Interval | None
    finding: Finding = field(metadata=INLINE)  # the evidence, and the next step

    @json_property
    def area(self) -> Area:
        return CAUSES[self.cause][0]


@dataclass(frozen=True)
class Training:
    checkpoints: tuple[str, ...]  # in the order of training
    acceptance_lengths: tuple[float, ...]
    trend: Trend
    since: str  # the checkpoint that the last one is held against: the best, if it is falling
    change: PairedDifference  # the last one's length less that one's

    @property
    def evidence(self) -> str:
        state = {"rising": "still rising", "cannot tell": "not clearly rising, flat or falling"}
        low, high = self.change.interval
        return (
            f"Over {len(self.checkpoints)} checkpoints its acceptance length is "
            f"{state.get(self.trend, self.trend)}: {self.change.value:+.2f} "
            f"({low:+.2f} to {high:+.2f}) since {self.since}."
        )


@dataclass(frozen=True)
class Explanation:
    """Why one entry is behind the best. Without a clear gap there is no cause."""

    name: str
    against: str | None  # the best; None for a lone drafter, or the last of a run that is best
    gap: PairedDifference | None  # that one's length less this one's
    causes: tuple[Cause, ...] = ()  # the largest first; no loss is counted twice
    cannot_tell: float | None = None  # the share of a clear gap that is left
    hints: tuple[Cause, ...] = ()  # facts that may be a cause, and are not shown to be
    checked: dict[str, str] = field(default_factory=dict)  # figures that did not show a cause
    unchecked: dict[str, str] = field(default_factory=dict)  # by cause, the evidence that it needs
    training: Training | None = None  # if it is the last of several checkpoints of one run

    @property
    def findings(self) -> Iterator[Finding]:
        found = [each.finding for each in (*self.causes, *self.hints)]
        if self.training and self.training.trend not in (each.cause for each in self.causes):
            found.append(info("training-trend", self.training.evidence))
        if self.cannot_tell is None and self.against:
            message = f"It is not clearly behind {self.against}, so no cause was looked for."
            found.append(info("gap-unexplained", message))
        elif self.cannot_tell and self.cannot_tell >= 0.005:
            rest = "its gap" if self.cannot_tell == 1 else f"{self.cannot_tell:.0%} of its gap"
            message = f"Cannot tell what causes {rest}. Its seed or its size would leave no sign."
            if areas := [x.area for x in self.causes if x.share is None and x.cause != "flat"]:
                message = f"Cannot tell how much of {rest} is due to its {areas[0]}."
            needs = "; or ".join(self.unchecked.values())
            fix = needs and f"To look for other causes, give {needs}."
            found.append(info("gap-unexplained", message, fix))
        return (replace(each, message=f"{self.name}: {each.message}") for each in found)
