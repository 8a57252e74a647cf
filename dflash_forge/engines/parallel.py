# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.engines.serving import parallel_sizes as parallel_sizes
from dflash_forge.engines.serving import require_parallel_size as require_parallel_size
