# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.measure.texts import NEW_TOKENS as NEW_TOKENS
from dflash_forge.measure.texts import MOST_NEW_TOKENS as MOST_NEW_TOKENS
from dflash_forge.measure.prompt_files import Prompts as Prompts
from dflash_forge.measure.prompt_files import Conversations as Conversations
from dflash_forge.measure.texts import TextOptions as TextSource
__all__ = ['NEW_TOKENS', 'MOST_NEW_TOKENS', 'Prompts', 'Conversations', 'TextSource']
