# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.drafters.reference import Reference as Reference
from dflash_forge.drafters.reference import all_references as all_references
from dflash_forge.drafters.reference import find_reference as find_reference
from dflash_forge.drafters.reference import _reference as _reference

__all__ = ["Reference", "all_references", "find_reference", "_reference"]
