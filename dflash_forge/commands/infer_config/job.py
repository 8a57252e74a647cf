# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.commands.infer_config import infer_config as infer_config
from dflash_forge.commands.infer_config import _unmeasured_taps as _unmeasured_taps

__all__ = ["infer_config", "_unmeasured_taps"]
