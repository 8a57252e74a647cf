# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.targets.machine import GIB as GIB
from dflash_forge.targets.placement import WORKING_BYTES as WORKING_BYTES
from dflash_forge.targets.placement import CPU_SHARE as CPU_SHARE
from dflash_forge.targets.options import DTYPES as DTYPES
from dflash_forge.targets.options import PlacementOptions as Request
from dflash_forge.targets.machine import Machine as Machine
from dflash_forge.targets.placement import Placement as Placement
from dflash_forge.targets.placement import drafter_dtype as drafter_dtype
from dflash_forge.targets.options import _check_present as _check_present
from dflash_forge.targets.machine import out_of_memory_advice as out_of_memory_advice
from dflash_forge.targets.machine import _gpu_free as _gpu_free
from dflash_forge.targets.options import parse_gpus as parse_gpus
from dflash_forge.targets.options import _parse_size as _parse_size
from dflash_forge.targets.options import _invalid as _invalid
from dflash_forge.targets.machine import gib as gib
__all__ = ['GIB', 'WORKING_BYTES', 'CPU_SHARE', 'DTYPES', 'Request', 'Machine', 'Placement', 'drafter_dtype', '_check_present', 'out_of_memory_advice', 'peak_memory', '_gpu_free', 'parse_gpus', '_parse_size', '_invalid', 'gib']
from dflash_forge.targets import machine as _m
def peak_memory(placement): return _m.peak_memory(placement.gpus)
