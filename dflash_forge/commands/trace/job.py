# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.commands.trace import trace as trace
from dflash_forge.commands.trace import _parse_layers as _parse_layers
__all__ = ['trace', '_parse_layers']
