# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.checkpoint.anatomy import PARTS as PARTS
from dflash_forge.checkpoint.anatomy import FLOAT_DTYPES as FLOAT_DTYPES
from dflash_forge.checkpoint.anatomy import _PACKED_BITS as _PACKED_BITS
from dflash_forge.checkpoint.anatomy import Linear as Linear
from dflash_forge.checkpoint.anatomy import find_linear as find_linear
from dflash_forge.checkpoint.anatomy import width_ratio as width_ratio
from dflash_forge.checkpoint.anatomy import fp8_config as fp8_config
__all__ = ['PARTS', 'FLOAT_DTYPES', '_PACKED_BITS', 'Linear', 'find_linear', 'width_ratio', 'fp8_config']
