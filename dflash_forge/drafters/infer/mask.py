# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.drafters.conventions import _MOST_ALTERNATIVES as _MOST_ALTERNATIVES
from dflash_forge.drafters.conventions import conventional_mask as conventional_mask
from dflash_forge.drafters.conventions import _candidates as _candidates
from dflash_forge.drafters.conventions import _unused_tokens as _unused_tokens

__all__ = ["_MOST_ALTERNATIVES", "conventional_mask", "_candidates", "_unused_tokens"]
