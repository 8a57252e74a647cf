# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.drafters.registry import UNFAMILIAR as UNFAMILIAR
__all__ = ['UNFAMILIAR']
