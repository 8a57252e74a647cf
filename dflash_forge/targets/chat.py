# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.measure.chat import Chat as Chat
__all__ = ['Chat']
