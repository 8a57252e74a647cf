"""What one kind of drafter says about itself. Callers ask for these, and never compare names."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dflash_forge.checkpoint.anatomy import Anatomy, Shapes
from dflash_forge.checkpoint.table import Checkpoint
from dflash_forge.config.fields import VariantKeys
from dflash_forge.config.model import FieldTable, ResolvedConfig
from dflash_forge.config.provenance import Sourced
from dflash_forge.core.findings import Finding
from dflash_forge.targets.facts import TargetFacts

USUAL_STEPS = 3  # drafts a step, in the published launch lines of drafters that have no block
# The tensors under the names of the variant's model, and a config whose `block_size` is one more
# than the drafts of a step.
Prepared = tuple[Checkpoint, ResolvedConfig, tuple[Finding, ...]]


@dataclass(frozen=True, kw_only=True)
class Variant(VariantKeys):
    title: str
    signature: str  # a pattern that some tensor name matches
    unless: str | None = None  # a pattern that no tensor name may match
    order: int = 0  # of two variants that fit, the lower wins
    read_shapes: Callable[[Shapes, str], Anatomy] | None = None  # for DFlash and its relatives
    model: str | None = None  # its DraftModel, in the model.py of its folder
    # What trainers usually choose, by number of layers. With this, configs are written for it,
    # and every tensor must be understood.
    conventions: Callable[[int], dict[str, Sourced]] | None = None
    # For one that is run under the config that it came with, and never configured here.
    prepare: (
        Callable[[Checkpoint, dict[str, Any], str, TargetFacts, FieldTable], Prepared] | None
    ) = None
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
    def runs_as_given(self) -> bool:
        return self.prepare is not None

    @property
    def is_supported(self) -> bool:
        return self.conventions is not None


def assumed(value: Any, reason: str, *alternatives: Any) -> Sourced:
    others = tuple(other for other in alternatives if other != value)
    return Sourced(value, "assumed", reason, others)
