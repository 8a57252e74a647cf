# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.drafters.conventions import usable as usable
from dflash_forge.drafters.conventions import conventional_taps as conventional_taps

__all__ = ["usable", "conventional_taps"]
