# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.drafters.model import KeysValues as KeysValues
from dflash_forge.drafters.model import Rotation as Rotation
from dflash_forge.drafters.model import RotaryEmbedding as RotaryEmbedding
from dflash_forge.drafters.dflash.model import visibility as visibility
from dflash_forge.drafters.model import RMSNorm as RMSNorm
from dflash_forge.drafters.dflash.model import BlockAttention as BlockAttention
from dflash_forge.drafters.model import MLP as MLP
__all__ = ['KeysValues', 'Rotation', 'RotaryEmbedding', 'visibility', 'RMSNorm', 'BlockAttention', 'MLP']
