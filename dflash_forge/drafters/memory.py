# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.drafters.reading import CACHE_VALUE_BYTES as CACHE_VALUE_BYTES
from dflash_forge.drafters.reading import Memory as Memory
from dflash_forge.drafters.reading import drafter_memory as drafter_memory
__all__ = ['CACHE_VALUE_BYTES', 'Memory', 'drafter_memory']
