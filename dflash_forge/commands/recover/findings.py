"""What recover has to say besides the fields."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from dflash_forge.acceptance.prompts import Prompt
from dflash_forge.acceptance.verdict import DEAD, MISCONFIGURED
from dflash_forge.commands.new_config import shell_path
from dflash_forge.commands.recover.search.clock import Clock
from dflash_forge.commands.recover.search.outcome import Outcome
from dflash_forge.commands.recover.start import StartingPoint
from dflash_forge.findings import Finding, error, info, warning
from dflash_forge.targets.facts import TargetFacts


def on_prompts(own: Sequence[Prompt], traced: Sequence[Prompt]) -> Iterator[Finding]:
    used = sum(prompt in own for prompt in traced) if len(own) < len(traced) else len(traced)
    if own and used < len(traced):
        message = (
            f"{used} prompt(s) are too few to tell neighbouring layers apart, "
            f"so {len(traced) - used} built-in ones were traced with them."
        )
        yield info("prompts-adjusted", message)
    elif len(own) > len(traced):
        message = f"The first {len(traced)} distinct prompts of {len(own)} were traced."
        yield info("prompts-adjusted", message)


def dead(outcome: Outcome, drafter: str, target: TargetFacts) -> Finding:
    length = outcome.acceptance.length
    seen = f"the best reaches an acceptance length of {length:.2f}"
    if length > DEAD:
        seen = "the best does no better with the target's features than with misplaced ones"
    return error(
        "weights-not-for-target",
        f"No config beats a dead drafter: {seen}. The weights in {drafter} do not belong to "
        f"{target.name}, or are untrained. No config was written.",
        "Check --target; `dflash-forge inspect --scan` tells whether the weights were trained.",
    )


def stopped(outcome: Outcome, clock: Clock, trace: str | None, output: Path | None) -> Finding:
    cause = "Interrupted" if clock.interrupted else f"The budget of {clock.budget:g} s ran out"
    resume = ["--trace", shell_path(trace)] if trace else []
    resume += ["--config", shell_path(output)] if output else []
    fix = "Run it again" + ("" if clock.interrupted else " with a larger --budget")
    fix += f", going on from here with: {shlex.join(resume)}" if resume else "."
    if outcome.is_alive:
        return warning("search-stopped", f"{cause}; this is the best config so far.", fix)
    message = f"{cause} before any config was seen to work, so none was written."
    return error("search-stopped", message, fix)


def remarks(outcome: Outcome, initial: StartingPoint, target: TargetFacts) -> Iterator[Finding]:
    if outcome.last_tap:
        yield _last_tap(outcome, target)
    if not outcome.is_complete:
        return
    length = outcome.acceptance.length
    if initial.start.is_given and outcome.found.differences(outcome.best):
        yield info(
            "given-config-kept",
            f"Another config scores better than {initial.origin}, but accepted fewer drafts on "
            "the held-out prompts, so the given values are kept. If the two are this close, the "
            "remaining gap lies in the training, not in the config.",
            "--budget 1800 compares them on more tokens.",
        )
    elif initial.start.is_given and not (
        outcome.gain.is_clear or any(cost.is_clear for cost in outcome.costs)
    ):
        yield info(
            "gap-is-training",
            f"Nothing beats {initial.origin}. If an acceptance length of {length:.2f} is less "
            "than you expected, the remaining gap lies in the training, not in the config.",
            "Train for longer, or on text more like what you serve.",
        )
    elif length <= MISCONFIGURED[1]:
        yield info(
            "gap-is-training",
            f"Even the best config found reaches only {length:.2f} on these prompts, so the "
            "remaining gap lies in the training, not in the config.",
            "Measure on text like the training data with `dflash-forge smoke --prompts`.",
        )


def _last_tap(outcome: Outcome, target: TargetFacts) -> Finding:
    slot = outcome.confirmation and outcome.confirmation.slots[-1]
    sure = "" if slot and slot.is_settled else ", though that is not settled"
    how = "before" if outcome.last_tap == "raw" else "after"
    return warning(
        "last-tap-found",
        f"The drafter reads layer {target.num_hidden_layers - 1}, the target's last, and does best "
        f"with it {outcome.last_tap}: {how} the final norm{sure}. No config key says which, and "
        "engines differ; z-lab's loop reads it normed.",
        "`dflash-forge validate --engine NAME` checks this tap for your engine; "
        "`smoke` reads it raw with --raw-last-tap.",
    )
