# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.targets.formats.numbers import Scaled as Scaled
from dflash_forge.targets.formats.numbers import _block as _block
__all__ = ['Scaled', '_block']
