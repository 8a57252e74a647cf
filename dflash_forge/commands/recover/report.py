# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.commands.recover import RecoverSettings as RecoverSettings
from dflash_forge.commands.recover import _Start as _Start
from dflash_forge.commands.recover import RecoverReport as RecoverReport

__all__ = ["RecoverSettings", "_Start", "RecoverReport"]
