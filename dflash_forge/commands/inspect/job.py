"""What a checkpoint is, from its header."""

from __future__ import annotations

from collections import Counter
from typing import Any

from dflash_forge.checkpoint.anatomy import Anatomy
from dflash_forge.checkpoint.open import open_checkpoint
from dflash_forge.checkpoint.table import Checkpoint
from dflash_forge.commands.inputs import CONFIG_NAME, require_local
from dflash_forge.commands.inspect.report import InspectReport
from dflash_forge.io import files
from dflash_forge.io.advice import NextSteps, forge_command, shell_path
from dflash_forge.progress import Progress, silent
from dflash_forge.references.matching import same_shape
from dflash_forge.references.records import all_references
from dflash_forge.targets.bundled import fitting_targets
from dflash_forge.variants.registry import TABLE, dissect, variant_named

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
    """Say what a checkpoint is. Raises ForgeError on bad input.

    `tensors` lists every tensor. `scan` reads the values too.
    """
    table = open_checkpoint(checkpoint)
    anatomy = dissect(table)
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
        findings=(*anatomy.findings, *(result.findings if result else ())),
    )


def _next_command(checkpoint: Checkpoint, anatomy: Anatomy) -> str | None:
    """To check the config that the weights have, or to write one."""
    if not (checkpoint.folder and anatomy.geometry):
        return None
    if checkpoint.format == "gguf" or files.occupied(checkpoint.folder / CONFIG_NAME):
        return forge_command("validate", shell_path(checkpoint.source))
    if not variant_named(anatomy.variant).is_supported:
        return None
    # Only the user knows the target, even where a single known one fits.
    return NextSteps(checkpoint.source, None).infer_config()


def _cannot_tell(anatomy: Anatomy) -> tuple[str, ...]:
    if anatomy.geometry is None:
        return ()
    own = variant_named(anatomy.variant).fields
    return (*_NOT_IN_SHAPES, *(field.name for field in own if field.fixed_by == "training"))


def _features(anatomy: Anatomy) -> dict[str, Any]:
    own = (name for name in TABLE.fixed_by("shape") if name in TABLE.variant_fields)
    common = {name: getattr(anatomy, name) for name in _FEATURES}
    return common | dict.fromkeys(own) | anatomy.variant_shapes
