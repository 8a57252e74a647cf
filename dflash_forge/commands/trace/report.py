# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.commands.trace import TraceReport as TraceReport
__all__ = ['TraceReport']
