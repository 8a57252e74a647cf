"""Each engine's view of a config, also where the target is not known."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from dflash_forge.engines.effective import EngineIssue
from dflash_forge.engines.registry import Release
from dflash_forge.rules.engine_view import EngineView, view_of
from dflash_forge.rules.inputs import CheckInputs
from dflash_forge.targets.bundled import bundled_targets
from dflash_forge.targets.facts import TargetFacts


def with_likely_targets(
    view: EngineView, release: Release, inputs: CheckInputs, faults: Collection[str]
) -> EngineView:
    """Add which of the `faults` would stop the engine on a target that the config describes."""
    if inputs.target or not faults:
        return view
    undecided = set(faults) - {stop.code for stop in view.stops}
    stopped: dict[EngineIssue, list[str]] = {}
    for target in _likely_targets(inputs):
        for stop in view_of(release, replace(inputs, target=target)).stops:
            if stop.code in undecided:
                stopped.setdefault(stop, []).append(target.name)
    cautions = [
        replace(stop, message=f"stops if the target is {' or '.join(names)}: it {stop.message}")
        for stop, names in stopped.items()
    ]
    return replace(view, cautions=(*cautions, *view.cautions))


def _likely_targets(inputs: CheckInputs) -> list[TargetFacts]:
    spec, depth = inputs.spec, inputs.target_depth
    width = spec.target_hidden_size or spec.hidden_size
    if not (width and depth and spec.vocab_size):
        return []
    sizes = (width, depth, spec.vocab_size)
    known = [
        facts
        for facts in (each.facts for each in bundled_targets())
        if (facts.hidden_size, facts.num_hidden_layers, facts.vocab_size) == sizes
    ]
    return known or [TargetFacts("as the config describes it", "bundled", *sizes)]
