# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.core.writing import Unfinished as Unfinished
from dflash_forge.core.writing import resumable as resumable
from dflash_forge.core.writing import require_room as require_room
__all__ = ['Unfinished', 'resumable', 'require_room']
