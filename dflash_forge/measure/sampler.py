# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.measure.decode import Sampler as Sampler
__all__ = ['Sampler']
