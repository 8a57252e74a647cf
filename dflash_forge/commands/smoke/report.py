# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.commands.smoke import SmokeSettings as SmokeSettings
from dflash_forge.commands.smoke import PromptResult as PromptResult
from dflash_forge.commands.smoke import SmokeReport as SmokeReport
__all__ = ['SmokeSettings', 'PromptResult', 'SmokeReport']
