# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.drafters.inference import require_fit as require_fit

__all__ = ["require_fit"]
