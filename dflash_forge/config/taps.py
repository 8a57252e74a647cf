# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.config.model import Taps as Taps
from dflash_forge.config.model import even_taps as even_taps
from dflash_forge.config.model import spread as spread
__all__ = ['Taps', 'even_taps', 'spread']
