"""Drafters that are run under the config that they came with, and never configured here."""

from __future__ import annotations

from dataclasses import dataclass
from importlib import import_module
from typing import Any

from dflash_forge.checkpoint.table import Checkpoint
from dflash_forge.config.model import ResolvedConfig
from dflash_forge.core.findings import Finding, ForgeError
from dflash_forge.targets.facts import TargetFacts

USUAL_STEPS = 3  # drafts a step, as in the launch lines that are published for such drafters


@dataclass(frozen=True)
class Prepared:
    checkpoint: Checkpoint  # under the names of the variant's model
    spec: ResolvedConfig  # `block_size` is one more than the drafts of a step
    findings: tuple[Finding, ...] = ()


def prepare(
    variant: str, checkpoint: Checkpoint, config: dict[str, Any], origin: str, target: TargetFacts
) -> Prepared:
    module = import_module(f"{__package__}.{variant}.prepare")
    prepared: Prepared = module.prepare(checkpoint, config, origin, target)
    return prepared


def require_unpacked(checkpoint: Checkpoint) -> None:
    for name, tensor in checkpoint.tensors.items():
        if tensor.dtype in ("U8", "I8", "I32", "U32") and "weight" in name:
            raise ForgeError(
                "dtype-unsupported",
                f"{tensor.stored_name} in {checkpoint.source} is packed, which cannot run here.",
                "Measure an unquantized or FP8 copy.",
            )
