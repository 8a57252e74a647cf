# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.commands.tune import TuneReport as TuneReport
__all__ = ['TuneReport']
