# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.drafters.decoder import KeysValues as KeysValues
from dflash_forge.drafters.decoder import Rotation as Rotation
from dflash_forge.drafters.decoder import RotaryEmbedding as Rope
from dflash_forge.drafters.decoder import visibility as visibility
from dflash_forge.drafters.decoder import RMSNorm as RMSNorm
__all__ = ['KeysValues', 'Rotation', 'Rope', 'visibility', 'RMSNorm']
