# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.core.limits import T as T
from dflash_forge.core.limits import within as within
__all__ = ['T', 'within']
