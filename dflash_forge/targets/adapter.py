# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.targets.facts import Adapter as Adapter
__all__ = ['Adapter']
