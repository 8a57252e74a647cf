"""What inspect returns."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from dflash_forge.checkpoint.anatomy import Geometry
from dflash_forge.checkpoint.table import Tensor
from dflash_forge.commands.report import Report
from dflash_forge.core.findings import Finding
from dflash_forge.core.typed_json import HIDDEN, OPTIONAL, JsonObject, json_property


@dataclass(frozen=True)
class TensorScan:
    name: str
    nan: int = 0
    inf: int = 0
    all_zero: bool = False
    untrained: str | None = None  # the initialiser that the values cannot be told from

    @property
    def suspect(self) -> bool:
        return bool(self.nan or self.inf or self.all_zero or self.untrained)


@dataclass(frozen=True)
class Scan(JsonObject):
    tensors: int  # how many were read
    size: int = field(metadata=HIDDEN)
    suspects: tuple[TensorScan, ...]
    tap_norms: tuple[float | None, ...]  # of each tap's columns of fc; None if not finite
    findings: tuple[Finding, ...] = field(metadata=HIDDEN)  # the report lists them

    @json_property
    def _bytes(self) -> int:
        return self.size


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
    def _tensors(self) -> list[_TensorRow] | None:
        """With --tensors."""
        if self.tensors is None:
            return None
        return [
            _TensorRow(name, t.stored_name, t.dtype, t.shape) for name, t in self.tensors.items()
        ]
