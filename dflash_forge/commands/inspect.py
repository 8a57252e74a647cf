"""`inspect`: what a checkpoint is, from its header, or what can draft for a target."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from dflash_forge.checkpoint.anatomy import Anatomy, Geometry
from dflash_forge.checkpoint.memory import Source
from dflash_forge.checkpoint.naming import DRAFTER_FOLDER, spelled_out
from dflash_forge.checkpoint.table import Checkpoint, Tensor
from dflash_forge.commands.report import Report
from dflash_forge.core import files, hub
from dflash_forge.core.advice import NextSteps, forge_command, shell_path
from dflash_forge.core.findings import ForgeError
from dflash_forge.core.progress import Progress, silent
from dflash_forge.core.typed_json import OPTIONAL, json_property
from dflash_forge.drafters.drafter import CONFIG_NAME, Drafter, config_in, drafter_in, open_drafter
from dflash_forge.drafters.reference import Reference, all_references, same_shape
from dflash_forge.drafters.registry import LANGUAGE_MODEL, TABLE, is_handled, variant_named
from dflash_forge.drafters.scan import Scan, scan_checkpoint
from dflash_forge.targets.facts import TargetFacts, bundled_target, fitting_targets, goes_by

_NO_WEIGHTS = ("checkpoint-not-found", "checkpoint-ambiguous", "index-invalid")
_NOT_IN_SHAPES = (
    *("target_layer_ids", "mask_token_id", "block_size", "rope_theta", "rope_scaling"),
    *("layer_types", "sliding_window", "is_causal", "rms_norm_eps"),
)
_FEATURES = (
    *("attention_bias", "attention_sink_bias", "has_embedding", "has_lm_head", "vocab_size"),
    *("draft_vocab_size", "quantization"),
)
_MTP_TENSOR = re.compile(r"(^|\.)(mtp|mtp_layers|nextn|eh_proj)\.")


@dataclass(frozen=True)
class _TensorRow:
    name: str
    stored_name: str
    dtype: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class PublishedDrafter:
    name: str
    variant: str
    target: str  # the model that it was published for
    layers: int | None
    block_size: int | None
    backbone_parameters: int | None  # of DFlash 1's tensors; another variant's own come on top
    engines: tuple[str, ...]  # that load its variant, less those known not to tap this target


@dataclass(frozen=True)
class TargetDrafters:
    name: str
    drafters: tuple[PublishedDrafter, ...]
    has_mtp_head: bool | None  # None where neither its config nor its weights tell
    mtp_evidence: str


@dataclass(frozen=True)
class InspectReport(Report):
    checkpoint: str
    format: str
    size_bytes: int
    variant: str
    geometry: Geometry | None  # None outside the DFlash family
    features: dict[str, Any]
    parameters: int  # stored elements: a packed weight holds several parameters in each
    dtypes: dict[str, int]  # how many tensors have each
    metadata: dict[str, Any]
    tensor_count: int
    ignored_tensors: tuple[str, ...]
    fitting_targets: tuple[str, ...]
    same_shape_as: tuple[str, ...]  # published drafters
    cannot_tell: tuple[str, ...]
    tensors: dict[str, Tensor] | None = field(default=None, metadata=OPTIONAL)
    scan: Scan | None = field(default=None, metadata=OPTIONAL)  # with --scan
    next_command: str | None = None
    target: TargetDrafters | None = field(default=None, metadata=OPTIONAL)  # if it is a target

    @json_property
    def variant_title(self) -> str:
        return variant_named(self.variant).title

    @json_property
    def _tensors(self) -> list[_TensorRow] | None:
        """With --tensors."""
        if self.tensors is None:
            return None
        return [
            _TensorRow(name, t.stored_name, t.dtype, t.shape) for name, t in self.tensors.items()
        ]


def inspect(
    checkpoint: Source,
    *,
    tensors: bool = False,
    scan: bool = False,
    progress: Progress = silent,
) -> InspectReport:
    """Say what a checkpoint is, or what can draft for a target. Raises ForgeError on bad input.

    It may be a state dict or a module. `tensors` lists every tensor. `scan` reads the values too.
    """
    checkpoint = spelled_out(checkpoint)
    drafter = open_drafter(checkpoint, read_config=False)
    # A target is known by its config, so it needs no weights.
    if not (tensors or scan) and _lacks_weights(drafter) and (facts := _as_target(checkpoint)):
        table = Checkpoint(drafter.name, "config", {}, 0)
        anatomy = Anatomy(LANGUAGE_MODEL.name, findings=facts.findings)
    else:
        table, anatomy = drafter.require_weights()
        facts = _as_target(checkpoint) if drafter.variant is LANGUAGE_MODEL else None
    geometry = anatomy.geometry
    result = scan_checkpoint(table, anatomy, progress) if scan else None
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
        next_command=_kept_drafter(checkpoint) if facts else _next_command(table, anatomy),
        target=_drafters_for(facts, drafter.checkpoint) if facts else None,
        findings=(*anatomy.findings, *drafter.notices, *(result.findings if result else ())),
    )


def _lacks_weights(drafter: Drafter) -> bool:
    """A hub that has just refused is asked again only if there is an answer to fall back on."""
    if drafter.weights_error is None or files.is_in_memory(drafter.name):
        return False
    code, place = drafter.weights_error.finding.code, hub.locate(drafter.name)
    if isinstance(place, hub.Repo) and code in hub.ACCESS_FAILURES:
        return bool(bundled_target(place.id) or hub.cached_file(place, CONFIG_NAME))
    return code in _NO_WEIGHTS


def _as_target(source: Source) -> TargetFacts | None:
    from dflash_forge.targets.load import as_target  # inspecting a drafter need not load this

    return as_target(source) if isinstance(source, files.PATHS) else None


def _kept_drafter(target: Source) -> str | None:
    """To inspect the drafter that a target keeps among its own files."""
    with suppress(ForgeError):
        if (drafter := drafter_in(target)) != target and DRAFTER_FOLDER in str(drafter):
            return forge_command("inspect", shell_path(str(drafter)))
    return None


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


def _drafters_for(target: TargetFacts, weights: Checkpoint | None) -> TargetDrafters:
    from dflash_forge.targets.gguf import read_target_gguf
    from dflash_forge.targets.stored import at_hand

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
    engines = _tapping_engines(target)
    drafters = tuple(_described(reference, engines) for reference in published)
    return TargetDrafters(target.name, drafters, has_head, reason)


def _tapping_engines(target: TargetFacts) -> dict[str, Collection[str]]:
    """The variants that each engine's class for the target hands out hidden states to."""
    from dflash_forge.engines.engine import all_engines
    from dflash_forge.engines.model_classes import DSPARK_ONLY, PRESENT

    limits: dict[str | None, Collection[str]] = {PRESENT: (), DSPARK_ONLY: ("dspark",)}
    variants = {}
    for engine in all_engines():
        marks = engine.classes.target_marks(target.architectures) if engine.classes else {}
        variants[engine.name] = limits.get(marks.get(engine.releases[-1]), engine.variants)
    return variants


def _described(reference: Reference, engines: dict[str, Collection[str]]) -> PublishedDrafter:
    geometry = reference.geometry if variant_named(reference.variant).is_dflash else None
    return PublishedDrafter(
        name=reference.name,
        variant=reference.variant,
        target=reference.target or "",
        layers=reference.values.get("num_hidden_layers"),
        block_size=reference.values.get("block_size"),
        backbone_parameters=_backbone_parameters(geometry) if geometry else None,
        engines=tuple(name for name, variants in engines.items() if reference.variant in variants),
    )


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
