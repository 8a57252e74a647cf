# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.commands.export import ExportReport as ExportReport

__all__ = ["ExportReport"]
