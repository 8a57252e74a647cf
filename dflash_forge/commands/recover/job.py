# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.commands.recover import NEW_TOKENS as NEW_TOKENS
from dflash_forge.commands.recover import recover as recover
from dflash_forge.commands.recover import _check_options as _check_options

__all__ = ["NEW_TOKENS", "recover", "_check_options"]
