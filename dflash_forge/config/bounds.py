# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.config.rope import ROPE_TYPES as ROPE_TYPES
from dflash_forge.config.rope import SERVER_ROPE_TYPES as SERVER_ROPE_TYPES
from dflash_forge.config.rope import SCALING_PARAMETERS as SCALING_PARAMETERS
from dflash_forge.config.rope import _MAY_BE_ZERO as _MAY_BE_ZERO
from dflash_forge.config.rope import ROPE_PARAMETERS as ROPE_PARAMETERS
from dflash_forge.config.model import value_faults as value_faults
from dflash_forge.config.rope import rope_faults as rope_faults
from dflash_forge.config.rope import scaling_fault as scaling_fault
from dflash_forge.config.rope import _fits as _fits
__all__ = ['ROPE_TYPES', 'SERVER_ROPE_TYPES', 'SCALING_PARAMETERS', '_MAY_BE_ZERO', 'ROPE_PARAMETERS', 'value_faults', 'rope_faults', 'scaling_fault', '_fits']
