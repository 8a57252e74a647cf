"""What recover has to say besides the fields."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from pathlib import Path

from dflash_forge.commands.recover import tap_findings
from dflash_forge.commands.recover.answer import why_dead
from dflash_forge.commands.recover.start import StartingPoint
from dflash_forge.commands.text_source import TextSource
from dflash_forge.core.advice import shell_path
from dflash_forge.core.findings import Finding, error, info, warning
from dflash_forge.measure.verdict import DEAD, MISCONFIGURED
from dflash_forge.search.clock import Clock
from dflash_forge.search.outcome import Outcome
from dflash_forge.targets.facts import TargetFacts


def on_prompts(given: TextSource, traced: TextSource) -> Iterator[Finding]:
    own, count = given.prompts if given.has_own_prompts else (), len(traced.prompts)
    used = sum(prompt in own for prompt in traced.prompts)
    if own and used < count:
        message = (
            f"{used} prompt(s) are too few to tell close values apart, "
            f"so {count - used} built-in ones were traced with them."
        )
        yield info("prompts-adjusted", message)
    elif len(own) > count:
        yield info("prompts-adjusted", f"The first {count} prompts of {len(own)} were traced.")


def dead(outcome: Outcome, target: TargetFacts) -> Finding:
    length = outcome.acceptance.length
    seen = f"the best reaches an acceptance length of {length:.2f}"
    if length > DEAD or not outcome.is_own_text:
        seen = "the best does no better with the target's features than with misplaced ones"
    return error(
        "weights-not-for-target",
        f"No config beats a dead drafter ({seen}): {why_dead(outcome, target)}. "
        "No config was written.",
        "Check --target, and that this is the checkpoint from the end of training.",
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
    yield from tap_findings.on_peaks(outcome.peaks, target)
    if outcome.conflicts:
        yield _conflict(outcome)
    if (scale := outcome.best.spec.input_embedding_scale) != 1:
        yield warning(
            "embedding-scale-found",
            f"The drafter does best with the target's embeddings multiplied by {scale:.4g}. "
            "Not every engine reads input_embedding_scale.",
            "`dflash-forge validate --engine NAME` tells whether yours does.",
        )
    if not (outcome.is_complete and outcome.is_own_text):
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


def _conflict(outcome: Outcome) -> Finding:
    read = [outcome.peaks[slot].tap for slot in outcome.conflicts]
    return warning(
        "taps-conflict",
        f"fc clearly shows taps {read}, yet the drafter does clearly better with other layers "
        "there, so no tap is called measured. A drafter fine-tuned onto other taps could do this.",
        "Look up the taps in the trainer's config, or search on text like the training data.",
    )


def _last_tap(outcome: Outcome, target: TargetFacts) -> Finding:
    slot = outcome.best.taps.index(outcome.best.depth - 1)
    trials = outcome.confirmation.slots[slot].trials if outcome.confirmation else ()
    by_passes = any(trial.beaten and trial.rival.taps == outcome.best.taps for trial in trials)
    is_settled = by_passes or outcome.peaks[slot].last == outcome.last_tap
    return tap_findings.last_tap(outcome.last_tap, target, is_settled=is_settled)
