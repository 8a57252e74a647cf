# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.commands.infer_config import InferReport as InferReport

__all__ = ["InferReport"]
