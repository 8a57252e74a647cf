# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.config.model import TargetSizes as TargetSizes
from dflash_forge.config.model import resolve as resolve
__all__ = ['TargetSizes', 'resolve']
