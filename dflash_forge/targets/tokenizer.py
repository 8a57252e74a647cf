# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.targets.tokens import ROLES as ROLES
from dflash_forge.targets.tokens import _VOCABULARY as _VOCABULARY
from dflash_forge.targets.tokens import _MERGES as _MERGES
from dflash_forge.targets.tokens import ReadFile as ReadFile
from dflash_forge.targets.tokens import with_tokens as with_tokens
from dflash_forge.targets.tokens import _with_stop_tokens as _with_stop_tokens
from dflash_forge.targets.tokens import read_tokenizer as read_tokenizer
from dflash_forge.targets.tokens import _content as _content
from dflash_forge.targets.tokens import _abridged as _abridged
from dflash_forge.targets.tokens import _facts as _facts
__all__ = ['ROLES', '_VOCABULARY', '_MERGES', 'ReadFile', 'with_tokens', '_with_stop_tokens', 'read_tokenizer', '_content', '_abridged', '_facts']
