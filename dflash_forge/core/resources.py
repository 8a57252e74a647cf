# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.core.files import data_folder as data_folder
from dflash_forge.core.files import bundled_records as bundled_records
__all__ = ['data_folder', 'bundled_records']
