# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.targets.cpu import WIDENED_PIECE as PIECE
from dflash_forge.targets.cpu import has_native_bfloat16 as has_native_bfloat16
from dflash_forge.targets.cpu import widened_products as widened_products
from dflash_forge.targets.cpu import _Widening as _Widening
__all__ = ['PIECE', 'has_native_bfloat16', 'widened_products', '_Widening']
