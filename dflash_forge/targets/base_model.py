# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.targets.stored import cannot_run as cannot_run
from dflash_forge.targets.stored import use_the_base as use_the_base
from dflash_forge.targets.stored import _base_in_model_card as _base_in_model_card
from dflash_forge.targets.stored import _same_shape as _same_shape
__all__ = ['cannot_run', 'use_the_base', '_base_in_model_card', '_same_shape']
