# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.rules.differences import _REQUIRED as _REQUIRED
from dflash_forge.rules.differences import _ALWAYS_SET as _ALWAYS_SET
from dflash_forge.rules.differences import _LEFT_OUT as _LEFT_OUT
from dflash_forge.rules.differences import NOT_RATED as NOT_RATED
from dflash_forge.rules.differences import _SPELLINGS as _SPELLINGS
from dflash_forge.rules.differences import compare_fields as compare_fields
from dflash_forge.rules.differences import not_compared as not_compared
__all__ = ['_REQUIRED', '_ALWAYS_SET', '_LEFT_OUT', 'NOT_RATED', '_SPELLINGS', 'compare_fields', 'not_compared']
