# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.targets.machine import DTYPES as DTYPES
from dflash_forge.targets.machine import PlacementOptions as PlacementOptions
from dflash_forge.targets.machine import parse_gpus as parse_gpus
from dflash_forge.targets.machine import _parse_size as _parse_size
from dflash_forge.targets.machine import _check_present as _check_present
from dflash_forge.targets.machine import _invalid as _invalid

__all__ = ["DTYPES", "PlacementOptions", "parse_gpus", "_parse_size", "_check_present", "_invalid"]
