"""The published drafters, as recorded in `reference_configs/drafters`."""

from __future__ import annotations

from dataclasses import dataclass, fields
from functools import cache
from typing import Any

from dflash_forge.checkpoint.anatomy import Geometry
from dflash_forge.config.model import StatedConfig
from dflash_forge.core.resources import bundled_records
from dflash_forge.drafters.registry import TABLE


@dataclass(frozen=True)
class Reference:
    name: str  # the hub id, with @old for a revision that was replaced
    variant: str
    origin: str  # "published", "training" or "user-checkpoint"
    target: str | None
    revision: str | None
    layout: str
    whole: bool  # the whole config was seen
    source: str
    # By flat name. A missing name is unknown; None is known to be unset.
    values: dict[str, Any]
    note: str = ""

    @property
    def spec(self) -> StatedConfig:
        return TABLE.stated(self.variant, **self.values)

    @property
    def geometry(self) -> Geometry | None:
        """None unless every part of it is known."""
        sizes = {**self.values, "num_taps": len(self.values.get("target_layer_ids") or ())}
        parts = [sizes.get(part.name) or 0 for part in fields(Geometry)]
        return Geometry(*parts) if all(parts) else None


@cache
def all_references() -> tuple[Reference, ...]:
    return tuple(map(_reference, bundled_records("drafters")))


def find_reference(name: str) -> Reference | None:
    """By hub id, or by the part after the slash, where a published drafter comes first."""
    wanted = name.lower().replace("--", "/")
    for reference in sorted(all_references(), key=lambda r: r.origin != "published"):
        if wanted in (reference.name.lower(), reference.name.lower().rpartition("/")[2]):
            return reference
    return None


def _reference(record: dict[str, Any]) -> Reference:
    values = {k: tuple(v) if isinstance(v, list) else v for k, v in record["values"].items()}
    details = {key: value for key, value in record.items() if key not in ("version", "values")}
    return Reference(**details, values=values)
