"""A drafter's weights with the config to run them under."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dflash_forge.checkpoint.anatomy import Anatomy, Geometry
from dflash_forge.checkpoint.folders import holds_weights
from dflash_forge.checkpoint.open import WEIGHT_SUFFIXES
from dflash_forge.checkpoint.table import Checkpoint
from dflash_forge.commands.inputs import ConfigFile, defaults_used
from dflash_forge.commands.new_config import inferred_config
from dflash_forge.config.model import FULL, SLIDING, ResolvedConfig
from dflash_forge.config.provenance import read_note
from dflash_forge.core import files, hub
from dflash_forge.core.findings import Finding, ForgeError, info
from dflash_forge.drafters.infer.fit import require_fit
from dflash_forge.drafters.registry import TABLE, dissect, variant_named
from dflash_forge.rules.rules import diagnose
from dflash_forge.targets.facts import TargetFacts

LARGEST_BLOCK = 256


@dataclass(frozen=True)
class Runnable:
    checkpoint: Checkpoint
    spec: ResolvedConfig  # complete, and known to fit the weights and the target
    config: dict[str, Any]
    origin: str | None  # of the config; None if it was inferred
    findings: tuple[Finding, ...]

    @property
    def is_dflash(self) -> bool:
        return variant_named(self.spec.variant).is_dflash


def is_config(source: files.PathLike) -> bool:
    """Whether this names a config alone: a JSON file, or a folder without weights."""
    place = hub.locate(source)
    if not isinstance(place, Path):
        return False
    if place.is_dir():
        return not holds_weights(place)
    return place.suffix.lower() == ".json" and not os.fspath(place).endswith(WEIGHT_SUFFIXES)


def runnable(checkpoint: Checkpoint, file: ConfigFile | None, target: TargetFacts) -> Runnable:
    anatomy = dissect(checkpoint)
    geometry = require_fit(anatomy, target, checkpoint.source)
    given = file or inferred_config(checkpoint, anatomy, target)
    inputs = given.usable(anatomy, target)
    _require_shapes(inputs.resolved, given.origin, anatomy)
    spec = inputs.resolved.replace(variant=anatomy.variant, vocab_size=target.vocab_size)
    _require_runnable(spec, given.origin, geometry, target)
    findings = [*anatomy.findings, *given.findings]
    if file:
        # The run measures what the config means; an engine may still read it otherwise. The exit
        # status is the verdict's, so what did not stop the run is at most a warning.
        faults = (each for each in diagnose(inputs).findings if each.severity != "info")
        findings += [replace(each, severity="warning") for each in faults]
        findings += defaults_used(spec, file.origin)
        if assumed := read_note(file.raw, file.origin).assumed:
            message = f"{file.origin} records these values as assumed: {', '.join(assumed)}."
            fix = f"Measure them: `{inputs.next_steps.recover()}`"
            if inputs.is_recovered:
                fix = "recover has not settled them. The training config has them."
            findings.append(info("values-assumed", message, fix))
    return Runnable(checkpoint, spec, given.raw, file.origin if file else None, tuple(findings))


def _require_shapes(spec: ResolvedConfig, origin: str, anatomy: Anatomy) -> None:
    for name in TABLE.fixed_by("shape"):
        shown = anatomy.config_values.get(name)
        if shown is not None and spec.get(name) != shown:
            raise ForgeError(
                "shape-mismatch",
                f"{origin} says {name} is {spec.get(name)}, but the weights show {shown}.",
                "`dflash-forge validate --fix` corrects what the shapes prove.",
            )


def _require_runnable(
    spec: ResolvedConfig, origin: str, geometry: Geometry, target: TargetFacts
) -> None:
    def check(name: str, holds: bool, wanted: str) -> None:
        if not holds:
            is_stated = spec.origins[name] == "stated"
            stated = f"sets {name} to {spec.get(name)}" if is_stated else f"has no {name}"
            raise ForgeError(
                "config-value-invalid" if is_stated else "config-key-missing",
                f"{origin} {stated}; to run, it needs {wanted}.",
                "Correct it, or write a new config with `dflash-forge infer-config`.",
            )

    for name in spec.missing:
        check(name, False, "the value from training")
    taps, depth, kinds = spec.target_layer_ids, target.num_hidden_layers, spec.layer_types
    fitting = len(taps) == geometry.num_taps and all(0 <= tap < depth for tap in taps)
    check("target_layer_ids", fitting, f"{geometry.num_taps} layers from 0 to {depth - 1}")
    rows = range(target.vocab_size)
    check("mask_token_id", spec.mask_token_id in rows, f"a token id below {len(rows)}")
    check("block_size", 2 <= spec.block_size <= LARGEST_BLOCK, f"a size from 2 to {LARGEST_BLOCK}")
    layers = geometry.num_hidden_layers
    listed = len(kinds) == layers and set(kinds) <= {FULL, SLIDING}
    check("layer_types", listed, f"{FULL} or {SLIDING} for each of {layers} layers")
    rotary = int(geometry.head_dim * spec.partial_rotary_factor)
    wanted = f"a factor that rotates an even number of the {geometry.head_dim} dimensions of a head"
    check("partial_rotary_factor", rotary in range(2, geometry.head_dim + 1, 2), wanted)
