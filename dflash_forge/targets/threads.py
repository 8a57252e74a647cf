# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.targets.cpu import INTERVAL as INTERVAL
from dflash_forge.targets.cpu import Threads as Threads
from dflash_forge.targets.cpu import spare_threads as spare_threads
__all__ = ['INTERVAL', 'Threads', 'spare_threads']
