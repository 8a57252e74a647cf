# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.commands.diff import diff as diff
from dflash_forge.commands.diff import _local_weights as _local_weights
from dflash_forge.commands.diff import _no_drafter as _no_drafter
__all__ = ['diff', '_local_weights', '_no_drafter']
