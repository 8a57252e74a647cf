# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.drafters.overrides import _LAYER_WORDS as _LAYER_WORDS
from dflash_forge.drafters.overrides import parse_assignments as parse_assignments
from dflash_forge.drafters.overrides import apply_overrides as apply_overrides
from dflash_forge.drafters.overrides import _field_name as _field_name
from dflash_forge.drafters.overrides import _typed as _typed
from dflash_forge.drafters.overrides import _plain as _plain
from dflash_forge.drafters.overrides import _check_against_shapes as _check_against_shapes
from dflash_forge.drafters.overrides import impossibility as impossibility
from dflash_forge.drafters.overrides import _doubt as _doubt
from dflash_forge.drafters.overrides import _refusal as _refusal

__all__ = [
    "_LAYER_WORDS",
    "parse_assignments",
    "apply_overrides",
    "_field_name",
    "_typed",
    "_plain",
    "_check_against_shapes",
    "impossibility",
    "_doubt",
    "_refusal",
]
