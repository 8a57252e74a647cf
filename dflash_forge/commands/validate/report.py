# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.commands.validate import Repair as Repair
from dflash_forge.commands.validate import ValidateReport as ValidateReport
__all__ = ['Repair', 'ValidateReport']
