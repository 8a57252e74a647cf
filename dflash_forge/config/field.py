# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.config.fields import T as T
from dflash_forge.config.fields import Impact as Impact
from dflash_forge.config.fields import NESTED as NESTED
from dflash_forge.config.fields import Field as Field
from dflash_forge.config.fields import VariantKeys as VariantKeys
__all__ = ['T', 'Impact', 'NESTED', 'Field', 'VariantKeys']
