# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.commands.export import export as export

__all__ = ["export"]
