"""What inspect returns."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from dflash_forge.checkpoint.anatomy import Geometry
from dflash_forge.checkpoint.table import Tensor
from dflash_forge.commands.report import Report
from dflash_forge.config.provenance import jsonable

if TYPE_CHECKING:
    from dflash_forge.commands.inspect.scan import Scan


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
