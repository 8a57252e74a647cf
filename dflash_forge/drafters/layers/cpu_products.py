# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.targets.cpu import FEW_ROWS as FEW_ROWS
from dflash_forge.targets.cpu import lay_out_for_blocks as lay_out_for_blocks
from dflash_forge.targets.cpu import head_product as head_product
from dflash_forge.targets.cpu import _is_cpu_float32 as _is_cpu_float32
__all__ = ['FEW_ROWS', 'lay_out_for_blocks', 'head_product', '_is_cpu_float32']
