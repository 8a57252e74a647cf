"""What one kind of drafter says about itself. Callers ask for these, and never compare names."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dflash_forge.checkpoint.anatomy import Anatomy, Geometry, Shapes
from dflash_forge.checkpoint.table import Checkpoint
from dflash_forge.config.fields import FIXES_SHAPES, Field, VariantKeys
from dflash_forge.config.kinds import COUNT, Kind
from dflash_forge.config.model import ResolvedConfig
from dflash_forge.config.provenance import Sourced
from dflash_forge.core.findings import Finding

USUAL_STEPS = 3  # drafts a step, in the published launch lines of drafters that have no block
# Of a variant that runs as given: the tensors under its model's names, a config whose `block_size`
# is one more than the drafts of a step, and what had to be assumed.
Prepared = tuple[Checkpoint, ResolvedConfig, tuple[Finding, ...]]


@dataclass(frozen=True, kw_only=True)
class Variant(VariantKeys):
    title: str
    signature: str  # a pattern that some tensor name matches
    unless: str | None = None  # a pattern that no tensor name may match
    order: int = 0  # of two variants that fit, the lower wins
    is_dflash: bool = True  # it has DFlash's layers
    # Adds what its tensors beyond those of DFlash 1 show.
    read_head: Callable[[Shapes, Anatomy, Geometry], Anatomy] | None = None
    model: str | None = None  # its DraftModel, in the model.py of its folder
    # What trainers usually choose, by number of layers. With this, configs are written for it,
    # and every tensor must be understood.
    conventions: Callable[[int], dict[str, Sourced]] | None = None
    has_other_forms: bool = False  # vendors give it other layers or heads, which are only named
    flexible_fc: bool = False  # loaders cut fc down to the listed taps
    is_last_resort: bool = False  # its signature says only that no drafter's did fit
    misplaced_config_code: str = "config-not-dflash"  # its config beside DFlash weights
    missing_key_code: str = "config-key-missing"  # its config without one of its own fields
    base_config_code: str = "variant-mismatch"  # its weights under a DFlash 1 config
    advice: str = "Use the tools of the project that trained it."  # where it is not supported

    @property
    def runs_as_given(self) -> bool:
        """It runs under the config that it came with, and is never configured here."""
        return self.model is not None and not self.is_dflash

    @property
    def is_supported(self) -> bool:
        return self.conventions is not None


def assumed(value: Any, reason: str, *alternatives: Any) -> Sourced:
    others = tuple(other for other in alternatives if other != value)
    return Sourced(value, "assumed", reason, others)


def shape_field(name: str, seen_in: str, kind: Kind = COUNT, **more: Any) -> Field[Any]:
    return Field(kind, "shape", FIXES_SHAPES, name=name, nested=True, seen_in=seen_in, **more)
