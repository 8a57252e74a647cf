# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.config.model import _YARN_DEFAULTS as _YARN_DEFAULTS
from dflash_forge.config.model import _REDUNDANT_WITH as _REDUNDANT_WITH
from dflash_forge.config.model import comparable as comparable
from dflash_forge.config.model import one_spelling as one_spelling
from dflash_forge.config.model import same as same
__all__ = ['_YARN_DEFAULTS', '_REDUNDANT_WITH', 'comparable', 'one_spelling', 'same']
