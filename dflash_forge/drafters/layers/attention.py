# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.drafters.decoder import KeysValues as KeysValues
from dflash_forge.drafters.decoder import without_cudnn_attention as without_cudnn_attention
from dflash_forge.drafters.decoder import Rotation as Rotation
from dflash_forge.drafters.decoder import Rope as Rope
from dflash_forge.drafters.decoder import visibility as visibility
from dflash_forge.drafters.decoder import RMSNorm as RMSNorm

__all__ = ["KeysValues", "without_cudnn_attention", "Rotation", "Rope", "visibility", "RMSNorm"]
