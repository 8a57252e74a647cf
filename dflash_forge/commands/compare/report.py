# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.commands.compare import TreeResult as TreeResult
from dflash_forge.commands.compare import Ranked as Ranked
from dflash_forge.commands.compare import TargetCost as TargetCost
from dflash_forge.commands.compare import CompareSettings as CompareSettings
from dflash_forge.commands.compare import CompareReport as CompareReport
__all__ = ['TreeResult', 'Ranked', 'TargetCost', 'CompareSettings', 'CompareReport']
