# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.drafters.scan import TensorScan as TensorScan
from dflash_forge.drafters.scan import Scan as Scan
from dflash_forge.commands.inspect import _TensorRow as _TensorRow
from dflash_forge.commands.inspect import PublishedDrafter as PublishedDrafter
from dflash_forge.commands.inspect import TargetDrafters as TargetDrafters
from dflash_forge.commands.inspect import InspectReport as InspectReport

__all__ = [
    "TensorScan",
    "Scan",
    "_TensorRow",
    "PublishedDrafter",
    "TargetDrafters",
    "InspectReport",
]
