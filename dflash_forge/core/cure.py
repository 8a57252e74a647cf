# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.core.findings import Cure as Cure
from dflash_forge.core.findings import REMOVE as REMOVE
__all__ = ["Cure", "REMOVE"]
