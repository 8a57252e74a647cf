# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.engines.launch.switch import Switched as Switched
from dflash_forge.engines.launch.switch import switched as switched
from dflash_forge.engines.launch.switch import with_flags as with_flags
from dflash_forge.engines.launch.switch import _refuse_second_reading as _refuse_second_reading
from dflash_forge.engines.launch.switch import _text as _text
from dflash_forge.engines.launch.switch import _removals as _removals
from dflash_forge.engines.launch.switch import _settings as _settings
from dflash_forge.engines.launch.switch import _with_value as _with_value
from dflash_forge.engines.launch.switch import _mount_note as _mount_note
from dflash_forge.engines.launch.switch import _changes as _changes
__all__ = ['Switched', 'switched', 'with_flags', '_refuse_second_reading', '_text', '_removals', '_settings', '_with_value', '_mount_note', '_changes']
