"""Finding the weights and the target that a config is checked against."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from dflash_forge.checkpoint.anatomy import Anatomy
from dflash_forge.checkpoint.open import is_weights_file, open_checkpoint
from dflash_forge.checkpoint.table import Checkpoint
from dflash_forge.commands.inputs import CONFIG_NAMES, ConfigFile, find_config, require_config
from dflash_forge.commands.own_tables import with_tables_compared
from dflash_forge.core import files, hub
from dflash_forge.core.findings import Finding, ForgeError, warning
from dflash_forge.drafters.registry import dissect
from dflash_forge.engines.launch.models import line_target
from dflash_forge.engines.launch.reading import LaunchLine
from dflash_forge.rules.identity import is_fully_known
from dflash_forge.rules.other_keys import KEY_USES, meaningful_keys
from dflash_forge.targets.facts import TargetFacts
from dflash_forge.targets.load import load_target


@dataclass(frozen=True)
class Evidence:
    """What a config is checked against."""

    checkpoint: Checkpoint | None
    anatomy: Anatomy | None
    target: TargetFacts | None
    findings: tuple[Finding, ...]
    line: LaunchLine | None = None


def config_to_check(source: files.PathLike) -> ConfigFile:
    """A folder without a config.json may hold a GGUF file, which is its own config."""
    if found := find_config(source):
        return found
    place = hub.locate(source)
    ggufs = list(place.glob("*.gguf")) if isinstance(place, Path) else []
    return require_config(ggufs[0] if len(ggufs) == 1 else source)


def gather(
    source: files.PathLike,
    file: ConfigFile,
    weights: files.PathLike | None,
    target: files.PathLike | None,
    line: LaunchLine | None = None,
) -> Evidence:
    """What the user named must be usable. What was only found may fail, with a finding."""
    findings = list(file.notices)
    checkpoint = anatomy = facts = None
    if place := weights if weights is not None else _weights_beside(source, file):
        try:
            checkpoint = open_checkpoint(place)
            anatomy = dissect(checkpoint)
            findings += anatomy.findings
        except ForgeError as failure:
            if weights is not None:
                raise
            checkpoint = None
            findings += _found_but_unusable(failure.finding, file)
    if line:
        facts, remarks = line_target(line, target)
        findings += remarks
    try:
        name = target if target is not None else file.recorded_target
        facts = facts or (None if name is None else load_target(name))
        findings += facts.findings if facts else ()
    except ForgeError as failure:
        if target is not None or failure.finding.code == "format-too-new":
            raise
        message = f"The recorded target could not be used. {failure.finding.message}"
        findings.append(warning("target-not-checked", message, "Name it with --target."))
    if checkpoint and anatomy and facts:
        anatomy, compared = with_tables_compared(checkpoint, anatomy, facts)
        findings += compared
    return Evidence(checkpoint, anatomy, facts, tuple(findings), line)


def _weights_beside(source: files.PathLike, file: ConfigFile) -> files.PathLike | None:
    """A config under a name of the user's choice need not belong to the weights beside it."""
    place = hub.locate(source)
    if isinstance(place, hub.Repo) or is_weights_file(place):
        return source
    if file.path is None:
        return file.origin
    return file.path.parent if file.path.name in CONFIG_NAMES else None


def _found_but_unusable(finding: Finding, file: ConfigFile) -> list[Finding]:
    if finding.code == "checkpoint-not-found":
        return []
    if finding.code in (*hub.ACCESS_FAILURES, "checkpoint-ambiguous"):
        return [
            warning(
                "weights-not-checked",
                finding.message,
                "Name them to `dflash-forge validate` with --weights.",
            )
        ]
    if finding.code in ("tensor-missing", "tensor-contradiction") and _has_own_layout(file):
        message = f"{finding.message} The config describes layers that are not known here."
        return [warning("weights-not-checked", message, "Load them in their engine to check them.")]
    return [finding]


def _has_own_layout(file: ConfigFile) -> bool:
    inputs = file.examined()
    keys = meaningful_keys(inputs.spec)
    reshaped = any(use.reshapes for path, use in KEY_USES.items() if path in keys)
    reshaped |= inputs.spec.target_hidden_size not in (None, inputs.spec.hidden_size)
    return inputs.is_dflash and (reshaped or not is_fully_known(inputs))
