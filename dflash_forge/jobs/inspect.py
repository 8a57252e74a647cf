"""What a checkpoint is, from its header."""

from __future__ import annotations

from collections import Counter
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from dflash_forge import files
from dflash_forge.checkpoint.anatomy import Anatomy, Geometry
from dflash_forge.checkpoint.open import open_checkpoint
from dflash_forge.checkpoint.table import Tensor
from dflash_forge.checkpoint.variants import dissect
from dflash_forge.jobs.inputs import require_local
from dflash_forge.jobs.report import Report
from dflash_forge.progress import Progress, silent
from dflash_forge.references.matching import same_shape
from dflash_forge.references.records import all_references
from dflash_forge.spec.model import DFLASH2_SHAPES
from dflash_forge.spec.provenance import jsonable
from dflash_forge.target.bundled import fitting_targets

if TYPE_CHECKING:
    from dflash_forge.checkpoint.scan import Scan

_NOT_IN_SHAPES = (
    *("target_layer_ids", "mask_token_id", "block_size", "rope_theta", "rope_scaling"),
    *("layer_types", "sliding_window", "is_causal", "rms_norm_eps"),
)
_FEATURES = (
    *("attention_bias", "attention_sink_bias", "has_embedding", "has_lm_head", "vocab_size"),
    *("draft_vocab_size", *DFLASH2_SHAPES, "quantization"),
)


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
    tensors: dict[str, Tensor] | None = None
    scan: Scan | None = None

    def to_json(self) -> dict[str, Any]:
        report = {
            name: jsonable(value)
            for name, value in vars(self).items()
            if name not in ("findings", "tensors", "scan")
        }
        report["geometry"] = self.geometry and asdict(self.geometry)
        if self.tensors is not None:
            report["tensors"] = [
                {"name": name, "stored_name": t.stored_name, "dtype": t.dtype, "shape": [*t.shape]}
                for name, t in self.tensors.items()
            ]
        if self.scan:
            report["scan"] = self.scan.to_json()
        return {**report, **super().to_json()}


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
        from dflash_forge.checkpoint.scan import scan_checkpoint

        require_local(table)
        result = scan_checkpoint(table, anatomy, progress)
    return InspectReport(
        checkpoint=table.source,
        format=table.format,
        size_bytes=table.size,
        variant=anatomy.variant,
        geometry=geometry,
        features={name: getattr(anatomy, name) for name in _FEATURES} if geometry else {},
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
        findings=(*anatomy.findings, *(result.findings if result else ())),
    )


def _cannot_tell(anatomy: Anatomy) -> tuple[str, ...]:
    if anatomy.geometry is None:
        return ()
    return (*_NOT_IN_SHAPES, *(["selector_top_k"] if anatomy.selector_rank else []))
