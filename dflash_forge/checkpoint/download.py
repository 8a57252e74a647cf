# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.checkpoint.open import local_copy as local_copy
from dflash_forge.checkpoint.open import local_checkpoint as local_checkpoint
from dflash_forge.checkpoint.open import _fetch as _fetch
from dflash_forge.checkpoint.open import cached_folder as cached_folder
__all__ = ['local_copy', 'local_checkpoint', '_fetch', 'cached_folder']
