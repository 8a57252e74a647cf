# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.measure.texts import OWN_SHARE as OWN_SHARE
from dflash_forge.measure.texts import Text as Rollout
from dflash_forge.measure.texts import _FOR_OWN_TEXT as _FOR_OWN_TEXT
__all__ = ['OWN_SHARE', 'Rollout', '_FOR_OWN_TEXT']
