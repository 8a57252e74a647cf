# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.targets.model import load_model as load_model
from dflash_forge.targets.model import _Place as _Place
from dflash_forge.targets.model import _install as _install
from dflash_forge.targets.model import _move_inputs as _move_inputs
__all__ = ['load_model', '_Place', '_install', '_move_inputs']
