# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.targets.facts import _MOST_PADDING as _MOST_PADDING
from dflash_forge.targets.facts import lacks_only_padding as lacks_only_padding
from dflash_forge.targets.facts import is_padded_size as is_padded_size
__all__ = ['_MOST_PADDING', 'lacks_only_padding', 'is_padded_size']
