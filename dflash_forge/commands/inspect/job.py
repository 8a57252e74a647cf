# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.commands.inspect import _NO_WEIGHTS as _NO_WEIGHTS
from dflash_forge.commands.inspect import _DRAFTER_CLASS as _DRAFTER_CLASS
from dflash_forge.commands.inspect import _NOT_IN_SHAPES as _NOT_IN_SHAPES
from dflash_forge.commands.inspect import _FEATURES as _FEATURES
from dflash_forge.commands.inspect import inspect as inspect
from dflash_forge.commands.inspect import _as_target as _as_target
from dflash_forge.commands.inspect import _next_command as _next_command
from dflash_forge.commands.inspect import _cannot_tell as _cannot_tell
from dflash_forge.commands.inspect import _features as _features

__all__ = [
    "_NO_WEIGHTS",
    "_DRAFTER_CLASS",
    "_NOT_IN_SHAPES",
    "_FEATURES",
    "inspect",
    "_as_target",
    "_next_command",
    "_cannot_tell",
    "_features",
]
