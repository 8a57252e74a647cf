# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.drafters.model import Vocabulary as Vocabulary

__all__ = ["Vocabulary"]
