# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.engines.vllm.launch import EXTRACTION_REQUEST as REQUEST
from dflash_forge.engines.vllm.launch import extraction_arguments as launch_arguments

__all__ = ["REQUEST", "launch_arguments"]
