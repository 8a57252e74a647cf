# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.commands.validate import validate as validate
from dflash_forge.commands.validate import _rewrite as _rewrite
from dflash_forge.commands.validate import _beyond_repair as _beyond_repair
from dflash_forge.commands.validate import _repairs as _repairs
__all__ = ['validate', '_rewrite', '_beyond_repair', '_repairs']
