"""Fitting a config and a launch line to an engine's release, from its table of known faults."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from dflash_forge.checkpoint.anatomy import Anatomy
from dflash_forge.checkpoint.table import Checkpoint
from dflash_forge.core.findings import Finding
from dflash_forge.engines.faults import KnownFault, Requirement, version_numbers
from dflash_forge.engines.registry import Release
from dflash_forge.engines.setup import Launch, Setup, Weights
from dflash_forge.rules.engine_view import setup_of
from dflash_forge.rules.inputs import CheckInputs, examine
from dflash_forge.targets.facts import TargetFacts


@dataclass(frozen=True)
class Plan:
    """What an export hands to an engine."""

    release: Release
    config: dict[str, Any]
    anatomy: Anatomy
    weights: Weights
    target: TargetFacts
    launch: Launch
    findings: tuple[Finding, ...] = ()  # one for each workaround

    @property
    def inputs(self) -> CheckInputs:
        return examine(self.config, "the exported config", anatomy=self.anatomy, target=self.target)

    @property
    def setup(self) -> Setup:
        return setup_of(self.release.engine, self.inputs, self.weights, self.launch)

    @property
    def minimum_version(self) -> Requirement:
        engine = self.release.engine
        return engine.oldest_release(engine.faults_for(self.setup))


def as_exported(anatomy: Anatomy, checkpoint: Checkpoint) -> Anatomy:
    """GGUF's block types are no matter for a config: each tensor carries its own."""
    return replace(anatomy, quantization=None) if checkpoint.format == "gguf" else anatomy


def with_workarounds(plan: Plan) -> Plan:
    """Cure the release's faults. If none was named, also older ones' where that does no harm."""
    engine = plan.release.engine
    for fault in plan.release.faults_for(plan.setup):
        plan = _worked_around(plan, fault, str(plan.release))
    if plan.release.is_named:
        return plan
    faults = engine.faults_for(plan.setup)
    oldest = engine.oldest_release([fault for fault in faults if not fault.portable]).version
    for fault in faults:
        if fault.fixed and version_numbers(oldest) < version_numbers(fault.fixed):
            plan = _worked_around(plan, fault, f"{engine.title} before {fault.fixed}")
    return plan


def _worked_around(plan: Plan, fault: KnownFault, releases: str) -> Plan:
    if fault.workaround is None:
        return plan
    setup = plan.setup
    workaround = fault.workaround(setup)
    finding = Finding(
        fault.code,
        "warning" if workaround.cost else "info",
        f"{releases} {fault.describe(setup)} ({fault.source}). The export has {workaround}.",
        workaround.cost,
    )
    return replace(
        plan,
        config={**plan.config, **workaround.keys},
        launch=replace(plan.launch, flags={**plan.launch.flags, **workaround.flags}),
        findings=(*plan.findings, finding),
    )
