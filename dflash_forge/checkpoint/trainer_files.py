# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.checkpoint.folders import MODELOPT_STATE as MODELOPT_STATE
__all__ = ['MODELOPT_STATE']
