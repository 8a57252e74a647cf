# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.targets.skeleton import quiet_transformers as quiet_transformers
__all__ = ['quiet_transformers']
