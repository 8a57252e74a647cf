# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.commands.tune import USUAL_CONTEXT as USUAL_CONTEXT
from dflash_forge.commands.tune import MOST_CONCURRENCY as MOST_CONCURRENCY
from dflash_forge.commands.tune import _CANNOT_MEASURE as _CANNOT_MEASURE
from dflash_forge.commands.tune import tune as tune
from dflash_forge.commands.tune import _check_options as _check_options
__all__ = ['USUAL_CONTEXT', 'MOST_CONCURRENCY', '_CANNOT_MEASURE', 'tune', '_check_options']
