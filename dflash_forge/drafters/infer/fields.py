# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.drafters.inference import FROM_REFERENCE as FROM_REFERENCE
from dflash_forge.drafters.inference import _FOLLOW_TARGET as _FOLLOW_TARGET
from dflash_forge.drafters.inference import Inference as Inference
from dflash_forge.drafters.inference import infer_fields as infer_fields
from dflash_forge.drafters.inference import _from_target as _from_target
from dflash_forge.drafters.inference import _from_shapes as _from_shapes
from dflash_forge.drafters.inference import _adopt_references as _adopt_references
from dflash_forge.drafters.inference import _settle_window as _settle_window
from dflash_forge.drafters.inference import _caveats as _caveats
from dflash_forge.drafters.inference import _names as _names

__all__ = [
    "FROM_REFERENCE",
    "_FOLLOW_TARGET",
    "Inference",
    "infer_fields",
    "_from_target",
    "_from_shapes",
    "_adopt_references",
    "_settle_window",
    "_caveats",
    "_names",
]
