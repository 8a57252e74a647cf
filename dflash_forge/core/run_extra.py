# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.core.extra import require_run_extra as require_run_extra
__all__ = ['require_run_extra']
