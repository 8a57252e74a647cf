# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.commands.probe import ProbeReport as ProbeReport

__all__ = ["ProbeReport"]
