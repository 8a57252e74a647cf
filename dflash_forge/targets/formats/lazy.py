# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.targets.formats.weight import PRODUCT_ROWS as PRODUCT_ROWS
from dflash_forge.targets.formats.weight import LazyWeight as LazyWeight
__all__ = ['PRODUCT_ROWS', 'LazyWeight']
