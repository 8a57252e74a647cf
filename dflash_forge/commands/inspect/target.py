"""What can draft for a target: the published drafters, and its own MTP head."""

from __future__ import annotations

import re

from dflash_forge.checkpoint.anatomy import Geometry
from dflash_forge.checkpoint.table import Checkpoint
from dflash_forge.commands.inspect.report import PublishedDrafter, TargetDrafters
from dflash_forge.drafters.references.records import Reference, all_references
from dflash_forge.drafters.registry import variant_named
from dflash_forge.engines.classes import PRESENT
from dflash_forge.engines.engine import Engine
from dflash_forge.engines.registry import ENGINES
from dflash_forge.targets.facts import TargetFacts
from dflash_forge.targets.gguf_files import read_target_gguf
from dflash_forge.targets.names import goes_by
from dflash_forge.targets.stored import at_hand

_MTP_TENSOR = re.compile(r"(^|\.)(mtp|mtp_layers|nextn|eh_proj)\.")


def drafters_for(target: TargetFacts, weights: Checkpoint | None) -> TargetDrafters:
    published = (
        reference
        for reference in all_references()
        if reference.origin == "published" and reference.target
        # A revision that was replaced is on record only so that its weights are recognised.
        if "@" not in reference.name and goes_by(target, reference.target)
    )
    if target.is_gguf:  # the head may be in another part of a split file
        weights = read_target_gguf(at_hand(target.name))
    has_head, reason = _mtp_head(target, weights)
    drafters = tuple(_described(reference, target) for reference in published)
    return TargetDrafters(target.name, drafters, has_head, reason)


def _described(reference: Reference, target: TargetFacts) -> PublishedDrafter:
    geometry = reference.geometry if variant_named(reference.variant).is_dflash else None
    serving = (e for e in ENGINES if reference.variant in e.variants and _may_tap(e, target))
    return PublishedDrafter(
        name=reference.name,
        variant=reference.variant,
        target=reference.target or "",
        layers=reference.values.get("num_hidden_layers"),
        block_size=reference.values.get("block_size"),
        backbone_parameters=_backbone_parameters(geometry) if geometry else None,
        engines=tuple(engine.name for engine in serving),
    )


def _may_tap(engine: Engine, target: TargetFacts) -> bool:
    """False where the engine's class for the target is known to hand out no hidden states."""
    if engine.classes is None:
        return True
    return engine.classes.target_marks(target.architectures)[engine.releases[-1]] != PRESENT


def _backbone_parameters(geometry: Geometry) -> int:
    hidden, head_dim = geometry.hidden_size, geometry.head_dim
    heads = geometry.num_attention_heads + geometry.num_key_value_heads
    norms = 2 * hidden + 2 * head_dim
    layer = 2 * hidden * heads * head_dim + 3 * hidden * geometry.intermediate_size + norms
    return geometry.num_hidden_layers * layer + geometry.num_taps * hidden**2 + 2 * hidden


def _mtp_head(target: TargetFacts, weights: Checkpoint | None) -> tuple[bool | None, str]:
    if weights is None:
        if target.mtp_layers is None:
            return None, "its config does not say, and its weights were not seen"
        declared = "one" if target.mtp_layers else "none"
        return bool(target.mtp_layers), f"its config declares {declared}; its weights were not seen"
    if any(_MTP_TENSOR.search(tensor.stored_name) for tensor in weights.tensors.values()):
        return True, "its weights hold one"
    if target.mtp_layers:
        return False, "its config declares one, but these weights lack it"
    return False, "its weights hold none"
