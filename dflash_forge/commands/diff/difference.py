# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.rules.differences import IMPACTS as IMPACTS
from dflash_forge.rules.differences import Difference as Difference
from dflash_forge.rules.tensor_differences import Change as Change
from dflash_forge.rules.tensor_differences import ValueComparison as ValueComparison
__all__ = ['IMPACTS', 'Difference', 'Change', 'ValueComparison']
from dflash_forge.config.field import Impact as Impact
