"""A drafter's weights with the config to run them under."""

from __future__ import annotations

import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from dflash_forge.checkpoint.anatomy import Anatomy, Geometry
from dflash_forge.checkpoint.open import WEIGHT_SUFFIXES
from dflash_forge.checkpoint.table import Checkpoint
from dflash_forge.checks.inputs import examine
from dflash_forge.checks.rules import diagnose
from dflash_forge.commands.inputs import ConfigFile
from dflash_forge.commands.new_config import inferred_config
from dflash_forge.config.model import DFLASH2_SHAPES, FULL, SLIDING, DrafterSpec
from dflash_forge.config.provenance import read_note
from dflash_forge.config.taps import even_taps
from dflash_forge.findings import Finding, ForgeError, info, warning
from dflash_forge.infer.fit import require_fit
from dflash_forge.io import files, hub
from dflash_forge.targets.facts import TargetFacts
from dflash_forge.variants.registry import dissect

LARGEST_BLOCK = 256
# What z-lab's loader makes of a config that is silent.
_FALLBACKS = {"block_size": 16, "rope_theta": 10_000.0, "rms_norm_eps": 1e-6}


@dataclass(frozen=True)
class Runnable:
    checkpoint: Checkpoint
    spec: DrafterSpec  # complete, and known to fit the weights and the target
    config: dict[str, Any]
    origin: str | None  # of the config; None if it was inferred
    findings: tuple[Finding, ...]


def is_config(source: files.PathLike) -> bool:
    """Whether this names a config alone: a JSON file, or a folder without weights."""
    place = hub.locate(source)
    if not isinstance(place, Path):
        return False
    if place.is_dir():
        return not any(path.name.endswith(WEIGHT_SUFFIXES) for path in place.iterdir())
    return place.suffix.lower() == ".json" and not os.fspath(place).endswith(WEIGHT_SUFFIXES)


def runnable(checkpoint: Checkpoint, file: ConfigFile | None, target: TargetFacts) -> Runnable:
    anatomy = dissect(checkpoint)
    geometry = require_fit(anatomy, target, checkpoint.source)
    if file is None:
        inferred = inferred_config(checkpoint, anatomy, target)
        notes = (*anatomy.findings, *inferred.findings)
        return Runnable(checkpoint, inferred.spec, inferred.raw, None, notes)
    spec = _with_shapes(file.spec, file.origin, anatomy, geometry)
    silent = {name: value for name, value in _FALLBACKS.items() if getattr(spec, name) is None}
    fallbacks: dict[str, Any] = dict(silent)
    if spec.target_layer_ids is None:
        fallbacks["target_layer_ids"] = even_taps(target.num_hidden_layers, geometry.num_taps)
    spec = replace(spec, vocab_size=target.vocab_size, **fallbacks)
    _require_runnable(spec, file.origin, geometry, target)
    findings = [*anatomy.findings, *file.findings, *_engine_trouble(file, anatomy, target)]
    if fallbacks:
        used = ", ".join(f"{name} {value}" for name, value in fallbacks.items())
        message = f"{file.origin} leaves values out, so z-lab's fallbacks were measured: {used}."
        findings.append(warning("config-fallback", message, "State them in the config."))
    if assumed := read_note(file.raw, file.origin).assumed:
        message = f"{file.origin} records these values as assumed: {', '.join(assumed)}."
        findings.append(info("values-assumed", message, "`dflash-forge recover` measures them."))
    return Runnable(checkpoint, spec, file.raw, file.origin, tuple(findings))


def _with_shapes(
    spec: DrafterSpec, origin: str, anatomy: Anatomy, geometry: Geometry
) -> DrafterSpec:
    shapes = asdict(geometry)
    del shapes["num_taps"]
    for name in ("attention_bias", *DFLASH2_SHAPES):
        shapes[name] = getattr(anatomy, name)
    for name, value in shapes.items():
        if getattr(spec, name) not in (None, value):
            raise ForgeError(
                "shape-mismatch",
                f"{origin} says {name} is {getattr(spec, name)}, but the weights show {value}.",
                "`dflash-forge validate --fix` corrects what the shapes prove.",
            )
    return replace(spec, variant=anatomy.variant, **shapes)


def _require_runnable(
    spec: DrafterSpec, origin: str, geometry: Geometry, target: TargetFacts
) -> None:
    def check(name: str, holds: bool, wanted: str) -> None:
        if not holds:
            value = getattr(spec, name)
            stated = f"has no {name}" if value is None else f"sets {name} to {value}"
            raise ForgeError(
                "config-key-missing" if value is None else "config-value-invalid",
                f"{origin} {stated}; to run, it needs {wanted}.",
                "Correct it, or write a new config with `dflash-forge infer-config`.",
            )

    taps, depth, kinds = spec.target_layer_ids or (), target.num_hidden_layers, spec.layer_types
    fitting = len(taps) == geometry.num_taps and all(0 <= tap < depth for tap in taps)
    check("target_layer_ids", fitting, f"{geometry.num_taps} layers from 0 to {depth - 1}")
    rows = range(target.vocab_size)
    check("mask_token_id", spec.mask_token_id in rows, f"a token id below {len(rows)}")
    blocks = range(2, LARGEST_BLOCK + 1)
    check("block_size", spec.block_size in blocks, f"a size from 2 to {LARGEST_BLOCK}")
    layers = geometry.num_hidden_layers
    listed = kinds is None or (len(kinds) == layers and set(kinds) <= {FULL, SLIDING})
    check("layer_types", listed, f"{FULL} or {SLIDING} for each of {layers} layers")
    positive = ["rope_theta", "rms_norm_eps"]
    positive += ["sliding_window"] * spec.slides + ["selector_top_k"] * bool(spec.selector_rank)
    for name in positive:
        check(name, (getattr(spec, name) or 0) > 0, "a number above 0")
    rotary = int(geometry.head_dim * (spec.partial_rotary_factor or 1))
    check("partial_rotary_factor", rotary in range(2, geometry.head_dim + 1, 2), "an even share")


def _engine_trouble(file: ConfigFile, anatomy: Anatomy, target: TargetFacts) -> list[Finding]:
    """The run measures what the config means; an engine may still read it otherwise."""
    inputs = examine(
        file.raw, file.origin, anatomy=anatomy, target=target, from_gguf=file.from_gguf
    )
    # The exit status is the verdict's, so what did not stop the run is at most a warning.
    return [
        replace(finding, severity="warning")
        for finding in diagnose(inputs).findings
        if finding.severity != "info"
    ]
