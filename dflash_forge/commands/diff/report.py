# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.commands.diff import DiffReport as DiffReport
__all__ = ['DiffReport']
