# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.targets.facts import CacheShape as CacheShape
__all__ = ['CacheShape']
