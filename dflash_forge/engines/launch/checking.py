# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.rules.launch import _SPLIT as _SPLIT
from dflash_forge.rules.launch import _REWRITE as _REWRITE
from dflash_forge.rules.launch import LaunchSummary as LaunchSummary
from dflash_forge.rules.launch import summary_of as summary_of
from dflash_forge.rules.launch import unread_parts as unread_parts
from dflash_forge.rules.launch import _is_unrelated as _is_unrelated
__all__ = ['_SPLIT', '_REWRITE', 'LaunchSummary', 'summary_of', 'unread_parts', '_is_unrelated']
