# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.checkpoint.anatomy import Shapes as Shapes
__all__ = ['Shapes']
