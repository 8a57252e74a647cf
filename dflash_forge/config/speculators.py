# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.config.dialects import LAYERS as LAYERS
from dflash_forge.config.dialects import TAPS as TAPS
from dflash_forge.config.dialects import NON_CAUSAL as NON_CAUSAL
from dflash_forge.config.dialects import _layer_keys as _layer_keys
from dflash_forge.config.dialects import _auto_map as _auto_map
from dflash_forge.config.dialects import write_speculators as write_speculators
from dflash_forge.config.dialects import verifier_name as verifier_name
__all__ = ['LAYERS', 'TAPS', 'NON_CAUSAL', '_layer_keys', '_auto_map', 'write_speculators', 'verifier_name']
