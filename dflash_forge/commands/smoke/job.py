# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.commands.smoke import smoke as smoke
__all__ = ['smoke']
