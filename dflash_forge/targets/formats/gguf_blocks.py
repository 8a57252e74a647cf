# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.targets.formats.gguf import _LOW_BITS as _LOW_BITS
from dflash_forge.targets.formats.gguf import _Blocks as _Blocks
from dflash_forge.targets.formats.gguf import _low_bits as _low_bits
from dflash_forge.targets.formats.gguf import gguf_numbers as gguf_numbers
__all__ = ['_LOW_BITS', '_Blocks', '_low_bits', 'gguf_numbers']
