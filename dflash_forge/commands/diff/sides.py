"""What an argument of `diff` names: a config, a checkpoint, both, a reference or a target."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from dflash_forge.checkpoint.anatomy import Anatomy
from dflash_forge.checkpoint.open import is_weights_file, open_checkpoint
from dflash_forge.checkpoint.table import Checkpoint
from dflash_forge.commands.diff.described import (
    Described,
    describe_config,
    describe_reference,
    describe_weights,
)
from dflash_forge.commands.inputs import CONFIG_NAMES, ConfigFile, embedded_config, find_config
from dflash_forge.commands.recovered import unused_recovered
from dflash_forge.core import files, hub
from dflash_forge.core.advice import shell_path
from dflash_forge.core.findings import Finding, ForgeError, info, warning
from dflash_forge.drafters.references.records import Reference, find_reference
from dflash_forge.drafters.registry import dissect
from dflash_forge.rules.inputs import CheckInputs
from dflash_forge.targets.bundled import bundled_target
from dflash_forge.targets.facts import TargetFacts
from dflash_forge.targets.load import load_target


@dataclass(frozen=True)
class Side:
    name: str
    kind: str  # "config", "checkpoint", "config and checkpoint", "reference" or "target"
    drafter: Described | None = None
    target: TargetFacts | None = None
    checkpoint: Checkpoint | None = None
    anatomy: Anatomy | None = None
    recorded_target: str | None = None
    findings: tuple[Finding, ...] = ()
    config: ConfigFile | None = None

    def examined(self) -> CheckInputs | None:
        """Its config, with the weights beside it even where only the config was named."""
        if self.config is None:
            return None
        return self.config.examined(self.anatomy or _weights_beside(self.config))


def open_side(source: files.PathLike) -> Side:
    """A path wins over a name; a recorded name wins over the hub, unless it has a revision."""
    text = os.fspath(source)
    if not files.occupied(files.as_path(source)):
        if reference := find_reference(text):
            return reference_side(reference)
        if bundled_target(text):
            return _target_side(source)
    place = hub.locate(source)
    if isinstance(place, Path) and place.is_file() and is_weights_file(place):
        checkpoint = open_checkpoint(place)
        return _drafter_side(text, embedded_config(checkpoint), checkpoint)
    config = find_config(source)
    if config and _describes_target(config):
        return _target_side(source)
    if isinstance(place, Path) and place.is_file():
        return _drafter_side(text, config, None)
    return _repository_side(source, config)


def reference_side(reference: Reference) -> Side:
    seen = "its whole config" if reference.whole else "part of its config"
    message = f"{reference.name} is the bundled record of {seen}."
    fix = "" if "@" in reference.name else "Add @main to a hub id to read the hub's current files."
    notes = (info("reference-bundled", message, fix if reference.origin == "published" else ""),)
    return Side(reference.name, "reference", describe_reference(reference), findings=notes)


def _weights_beside(config: ConfigFile) -> Anatomy | None:
    if config.path is None or config.path.name not in CONFIG_NAMES:
        return None
    try:
        return dissect(open_checkpoint(config.path.parent))
    except ForgeError:
        return None


def _describes_target(config: ConfigFile) -> bool:
    inputs = config.examined()
    return not inputs.is_dflash and inputs.spec.variant is None


def _target_side(source: files.PathLike) -> Side:
    target = load_target(source)
    return Side(os.fspath(source), "target", target=target, findings=target.findings)


def _repository_side(source: files.PathLike, config: ConfigFile | None) -> Side:
    """A folder or a hub repo may lack the config or the weights, but not both."""
    name = os.fspath(source)
    try:
        checkpoint = open_checkpoint(source)
    except ForgeError as failure:
        if config is None:
            raise
        notes = [warning("weights-not-checked", failure.finding.message, failure.finding.fix)]
        absent = failure.finding.code == "checkpoint-not-found"
        return _drafter_side(name, config, None, *([] if absent else notes))
    return _drafter_side(name, config or embedded_config(checkpoint), checkpoint)


def _drafter_side(
    name: str, config: ConfigFile | None, checkpoint: Checkpoint | None, *notes: Finding
) -> Side:
    anatomy = None
    if checkpoint:
        notes += checkpoint.findings
        try:
            anatomy = dissect(checkpoint)
        except ForgeError as failure:  # comparing tensors is how one finds what is amiss
            notes += (warning(failure.finding.code, failure.finding.message, failure.finding.fix),)
    if config is None:
        drafter = describe_weights(anatomy) if anatomy else Described({})
        return Side(name, "checkpoint", drafter, None, checkpoint, anatomy, findings=notes)
    inputs = config.usable(anatomy)
    notes += tuple(unused_recovered(config, checkpoint, ["diff", shell_path(config.origin)]))
    return Side(
        name,
        "config and checkpoint" if checkpoint else "config",
        describe_config(inputs),
        None,
        checkpoint,
        anatomy,
        inputs.recorded_target,
        (*config.findings, *config.notices, *inputs.typed.findings, *notes),
        config,
    )
