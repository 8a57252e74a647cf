"""What a checkpoint is, from its header."""

from __future__ import annotations

import os
import re
from collections import Counter
from pathlib import Path
from typing import Any

from dflash_forge.checkpoint.anatomy import Anatomy
from dflash_forge.checkpoint.open import is_weights_file, open_checkpoint
from dflash_forge.checkpoint.table import Checkpoint
from dflash_forge.commands.inputs import CONFIG_NAME, config_in, require_local
from dflash_forge.commands.inspect.report import InspectReport, TargetDrafters
from dflash_forge.core import files, hub
from dflash_forge.core.advice import NextSteps, forge_command, shell_path
from dflash_forge.core.findings import ForgeError
from dflash_forge.core.progress import Progress, silent
from dflash_forge.drafters.references.matching import same_shape
from dflash_forge.drafters.references.records import all_references
from dflash_forge.drafters.registry import LANGUAGE_MODEL, TABLE, dissect, is_handled, variant_named
from dflash_forge.targets.bundled import bundled_target, fitting_targets
from dflash_forge.targets.facts import TargetFacts

_NO_WEIGHTS = (
    "checkpoint-not-found",
    "checkpoint-ambiguous",
    "index-invalid",
    "needs-local-file",
)
_DRAFTER_CLASS = re.compile("draft|eagle|dflash|dspark", re.IGNORECASE)
_NOT_IN_SHAPES = (
    *("target_layer_ids", "mask_token_id", "block_size", "rope_theta", "rope_scaling"),
    *("layer_types", "sliding_window", "is_causal", "rms_norm_eps"),
)
_FEATURES = (
    *("attention_bias", "attention_sink_bias", "has_embedding", "has_lm_head", "vocab_size"),
    *("draft_vocab_size", "quantization"),
)


def inspect(
    checkpoint: files.PathLike,
    *,
    tensors: bool = False,
    scan: bool = False,
    progress: Progress = silent,
) -> InspectReport:
    """Say what a checkpoint is, or what can draft for a target. Raises ForgeError on bad input.

    `tensors` lists every tensor. `scan` reads the values too.
    """
    table, anatomy, target = _open(checkpoint, needs_weights=tensors or scan)
    geometry = anatomy.geometry
    result = None
    if scan:
        from dflash_forge.commands.inspect.scan import scan_checkpoint

        require_local(table)
        result = scan_checkpoint(table, anatomy, progress)
    return InspectReport(
        checkpoint=table.source,
        format=table.format,
        size_bytes=table.size,
        variant=anatomy.variant,
        geometry=geometry,
        features=_features(anatomy) if geometry else {},
        parameters=sum(tensor.elements for tensor in table.tensors.values()),
        dtypes=dict(Counter(tensor.dtype for tensor in table.tensors.values()).most_common()),
        metadata=table.metadata,
        tensor_count=len(table.tensors),
        ignored_tensors=anatomy.ignored,
        fitting_targets=(
            tuple(fitting_targets(geometry.hidden_size, anatomy.vocab_size)) if geometry else ()
        ),
        same_shape_as=tuple(
            reference.name
            for reference in all_references()
            if reference.origin == "published" and same_shape(reference, anatomy)
        ),
        cannot_tell=_cannot_tell(anatomy),
        tensors=table.tensors if tensors else None,
        scan=result,
        next_command=_next_command(table, anatomy),
        target=target,
        findings=(*anatomy.findings, *(result.findings if result else ())),
    )


def _open(
    source: files.PathLike, *, needs_weights: bool
) -> tuple[Checkpoint, Anatomy, TargetDrafters | None]:
    """A target is known by its config, so it needs no weights."""
    try:
        table = open_checkpoint(source)
    except ForgeError as failure:
        if needs_weights or not _may_be_known_by_config(source, failure):
            raise
        facts = _as_target(source)
        if facts is None:
            raise
        table = Checkpoint(os.fspath(source), "config", {}, 0, findings=facts.findings)
        anatomy = Anatomy(LANGUAGE_MODEL.name, findings=facts.findings)
        return table, anatomy, _drafters(facts, None)
    anatomy = dissect(table)
    facts = _as_target(source) if variant_named(anatomy.variant) is LANGUAGE_MODEL else None
    return table, anatomy, _drafters(facts, table) if facts else None


def _may_be_known_by_config(source: files.PathLike, failure: ForgeError) -> bool:
    """A hub that has just refused is asked again only if there is an answer to fall back on."""
    place = hub.locate(source)
    if isinstance(place, hub.Repo) and failure.finding.code in hub.ACCESS_FAILURES:
        return bool(bundled_target(place.id) or hub.cached_file(place, CONFIG_NAME))
    return failure.finding.code in _NO_WEIGHTS


def _as_target(source: files.PathLike) -> TargetFacts | None:
    from dflash_forge.targets.load import load_target

    place = hub.locate(source)
    if isinstance(place, Path) and is_weights_file(place):
        source = place if place.suffix == ".gguf" else place.parent
    try:
        facts = load_target(source)
    except ForgeError:
        return None
    # An EAGLE drafter's config has every key of a language model's.
    return None if _DRAFTER_CLASS.search(str(facts.architectures)) else facts


def _drafters(target: TargetFacts, weights: Checkpoint | None) -> TargetDrafters:
    from dflash_forge.commands.inspect.target import drafters_for  # it loads every engine

    return drafters_for(target, weights)


def _next_command(checkpoint: Checkpoint, anatomy: Anatomy) -> str | None:
    """To check the config that the weights have, or to write one."""
    if not (checkpoint.folder and anatomy.geometry):
        return None
    if checkpoint.format == "gguf" or files.occupied(config_in(checkpoint.folder)):
        return forge_command("validate", shell_path(checkpoint.source))
    if not is_handled(anatomy):
        return None
    # Only the user knows the target, even where a single known one fits.
    return NextSteps(checkpoint.source, None).infer_config()


def _cannot_tell(anatomy: Anatomy) -> tuple[str, ...]:
    if anatomy.geometry is None:
        return ()
    variant = variant_named(anatomy.variant)
    own = [field.name for field in variant.fields if field.fixed_by == "training"]
    return (*_NOT_IN_SHAPES, *own, *(["sample_from_anchor"] if variant.anchor_keys else []))


def _features(anatomy: Anatomy) -> dict[str, Any]:
    own = (name for name in TABLE.fixed_by("shape") if name in TABLE.variant_fields)
    common = {name: getattr(anatomy, name) for name in _FEATURES}
    return common | dict.fromkeys(own) | anatomy.variant_shapes
