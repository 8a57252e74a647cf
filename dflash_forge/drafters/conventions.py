# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.drafters.inference import conventional_taps as conventional_taps
from dflash_forge.drafters.inference import conventional_mask as conventional_mask
__all__ = ['conventional_taps', 'conventional_mask']
