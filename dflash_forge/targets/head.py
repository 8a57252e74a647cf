# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.targets.quantization import _HEAD as _HEAD
from dflash_forge.targets.quantization import _is_head as _is_head
from dflash_forge.targets.quantization import _modelopt_covers_head as _modelopt_covers_head
from dflash_forge.targets.quantization import _compressed_head as _compressed_head
__all__ = ['_HEAD', '_is_head', '_modelopt_covers_head', '_compressed_head']
