"""Drafters on a ladder of contexts, as they are and with windows that they were not given."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from dflash_forge.config.model import SLIDING
from dflash_forge.core.findings import Finding, warning
from dflash_forge.core.progress import Progress
from dflash_forge.drafters.dflash.model import DFlashModel
from dflash_forge.drafters.reading import Reading
from dflash_forge.engines.release import Release
from dflash_forge.engines.server import SERVERS
from dflash_forge.measure.replay import replay
from dflash_forge.measure.runner import Runner
from dflash_forge.measure.score import Score
from dflash_forge.measure.texts import TextOptions
from dflash_forge.rules.case import Case
from dflash_forge.rules.context import LongContext, Window, by_rung, long_context
from dflash_forge.rules.mending import mending
from dflash_forge.rules.release_readings import ReleaseReading
from dflash_forge.targets.machine import PlacementOptions

WINDOWS = (4096, 2048, 1024, 256, 64)
ABOUT_AS_GOOD = 0.98  # then the longer window is preferred, which changes less
_FALLS = "Check its RoPE scaling and window against its training, or train it on longer text."


def measure_context(
    pairs: Sequence[tuple[Case, Reading]],
    options: TextOptions,
    placement: PlacementOptions,
    progress: Progress,
) -> list[LongContext | None]:
    """For each drafter. None unless a context is asked for, or the saved trace has a ladder."""
    if options.context is None and not options.trace:
        return [None] * len(pairs)
    with Runner(pairs[0][0].require_target(), options, placement, progress) as runner:
        if not runner.turn_to_ladder():
            return [None] * len(pairs)
        runner.prepare([reading for _, reading in pairs])
        found = [_measured(case, reading, runner) for case, reading in pairs]
    notable = [x for x in runner.findings if x.severity != "info" or x.code == "context-filled"]
    return [each.noting(*notable) for each in found]


def _measured(case: Case, reading: Reading, runner: Runner) -> LongContext:
    trace, model, score = runner.trace, runner.load(reading), runner.score(reading)
    scores = by_rung(trace.texts.prompts, score)
    result = long_context(scores, _FALLS).noting(*score.findings)
    if not (isinstance(model, DFlashModel) and result.rungs):
        return result

    def within(size: int, rung: int) -> Score:
        indices = [at for at, each in enumerate(trace.texts.prompts) if each.rung == rung]
        found = replay(model.within(size), trace, reading.layers, indices, runner.progress)
        return by_rung([trace.texts[at].prompt for at in indices], found)[rung]

    top = result.rungs[-1].tokens
    seen = max(min(window or top, top) for _, window in model.reach)
    tried = {size: within(size, top) for size in WINDOWS if 1.5 * size <= seen}
    windows = [Window(size, x.length, x.against(scores[top])) for size, x in tried.items()]
    result = replace(result, windows=tuple(windows))
    if not (helping := [each for each in windows if each.outcome == "helps"]):
        return result
    enough = ABOUT_AS_GOOD * max(each.acceptance_length for each in helping)
    best = next(each for each in helping if each.acceptance_length >= enough)
    low, high = best.difference.ratio_interval
    message = (
        f"A window of {best.tokens:,} tokens raises the acceptance length at {top:,} tokens from "
        f"{scores[top].length:.2f} to {best.acceptance_length:.2f} (95%: {low - 1:+.0%} to "
        f"{high - 1:+.0%}). On the questions alone it gives {within(best.tokens, 0).length:.2f} "
        f"for {scores[0].length:.2f}."
    )
    return result.noting(_with_advice(message, case, reading, best.tokens))


def _with_advice(message: str, case: Case, reading: Reading, size: int) -> Finding:
    """Only for engines that would then draft as the replay did."""
    config, ways = reading.config, []
    releases = [case.release] if case.release else [Release.parse(name) for name in SERVERS]
    values = {"layer_types": (SLIDING,) * len(config.layer_types), "sliding_window": size}
    # A config has one window, and one causality once every layer slides.
    if not (config.slides and config["sliding_window"] < size) and len(set(config.causal)) == 1:
        if reading.changed(**values).config.causal != config.causal:
            values["is_causal"] = False
        fix, cure = mending(case, values)
        if cure and (able := _following(case.cured(cure), reading.changed(**values), releases)):
            ways.append(f"A config can say so to {_named(able)}. {fix}")
    for release in _following(case, reading, releases):
        if release.engine.name == "sglang" and config.variant_keys.family != "dspark":
            name = "dflash-draft" if release.version == "0.5.11" else "draft"
            ways.insert(0, f"Start {release} with --speculative-{name}-window-size {size}.")
    none = f"No way is known to give this drafter that window in {_named(releases)}."
    return warning("window-helps", message, " ".join(ways) or none)


def _named(releases: Sequence[Release]) -> str:
    return " or ".join(map(str, releases))


def _following(case: Case, reading: Reading, releases: Sequence[Release]) -> list[Release]:
    """Those that run the drafter as its config says."""
    served = (ReleaseReading(case, reading, release) for release in releases)
    return [each.release for each in served if not (each.stop or each.departures)]
