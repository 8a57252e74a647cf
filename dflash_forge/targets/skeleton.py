# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.targets.weights import slots as slots
from dflash_forge.targets.weights import _unquantized as _unquantized
from dflash_forge.targets.weights import _explained as _explained
from dflash_forge.targets.weights import decoder_of as decoder_of
from dflash_forge.targets.weights import quiet_transformers as quiet_transformers

__all__ = ["slots", "_unquantized", "_explained", "decoder_of", "quiet_transformers"]
