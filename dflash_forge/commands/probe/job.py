# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.commands.probe import probe as probe

__all__ = ["probe"]
