"""What one kind of drafter says about itself. Callers ask for these, and never compare names."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dflash_forge.checkpoint.anatomy import Anatomy
from dflash_forge.checkpoint.shapes import Shapes
from dflash_forge.config.field import VariantKeys
from dflash_forge.config.provenance import Sourced


@dataclass(frozen=True, kw_only=True)
class Variant(VariantKeys):
    title: str
    signature: str  # a pattern that some tensor name matches
    unless: str | None = None  # a pattern that no tensor name may match
    order: int = 0  # of two variants that fit, the lower wins
    read_shapes: Callable[[Shapes, str], Anatomy] | None = None  # for DFlash and its relatives
    # What trainers usually choose, by number of layers. With this, every tensor must be
    # understood, and the folder's model.py must hold a `Drafter`.
    conventions: Callable[[int], dict[str, Sourced]] | None = None
    # For a drafter that is run but not configured here: the folder has a `prepare.py` and a
    # `model.py`.
    runs_as_given: bool = False
    has_other_forms: bool = False  # vendors give it other layers or heads, which are only named
    flexible_fc: bool = False  # loaders cut fc down to the listed taps
    is_last_resort: bool = False  # its signature says only that no drafter's did fit
    misplaced_config_code: str = "config-not-dflash"  # its config beside DFlash weights
    missing_key_code: str = "config-key-missing"  # its config without one of its own fields
    base_config_code: str = "variant-mismatch"  # its weights under a DFlash 1 config
    advice: str = "Use the tools of the project that trained it."  # where it is not supported

    @property
    def is_dflash(self) -> bool:
        return self.read_shapes is not None

    @property
    def is_supported(self) -> bool:
        return self.conventions is not None


def assumed(value: Any, reason: str, *alternatives: Any) -> Sourced:
    others = tuple(other for other in alternatives if other != value)
    return Sourced(value, "assumed", reason, others)
