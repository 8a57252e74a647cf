# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.engines.parallel import _LARGEST as _LARGEST
from dflash_forge.engines.parallel import parallel_sizes as parallel_sizes
from dflash_forge.engines.parallel import require_parallel_size as require_parallel_size
from dflash_forge.engines.parallel import _obstacle as _obstacle
__all__ = ['_LARGEST', 'parallel_sizes', 'require_parallel_size', '_obstacle']
