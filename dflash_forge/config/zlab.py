# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.config.dialects import _VLLM_TAPS as _VLLM_TAPS
from dflash_forge.config.dialects import _SPECULATORS_ONLY as _SPECULATORS_ONLY
from dflash_forge.config.dialects import write_zlab as write_zlab
from dflash_forge.config.dialects import _settle_window as _settle_window
from dflash_forge.config.dialects import _variant as _variant
__all__ = ['_VLLM_TAPS', '_SPECULATORS_ONLY', 'write_zlab', '_settle_window', '_variant']
