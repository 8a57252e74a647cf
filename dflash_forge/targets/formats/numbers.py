# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.targets.formats.weight import _BYTE_FLOATS as _BYTE_FLOATS
from dflash_forge.targets.formats.weight import Plain as Plain
from dflash_forge.targets.formats.weight import unpack as unpack
from dflash_forge.targets.formats.weight import look_up as look_up
from dflash_forge.targets.formats.weight import scalar as scalar
from dflash_forge.targets.formats.weight import _byte_floats as _byte_floats
from dflash_forge.targets.formats.weight import Scaled as Scaled
from dflash_forge.targets.formats.weight import _block as _block

__all__ = [
    "_BYTE_FLOATS",
    "Plain",
    "unpack",
    "look_up",
    "scalar",
    "_byte_floats",
    "Scaled",
    "_block",
]
