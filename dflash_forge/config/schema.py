# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.config.dialects import SCHEMA_NAME as SCHEMA_NAME
from dflash_forge.config.dialects import schema_problem as schema_problem
__all__ = ['SCHEMA_NAME', 'schema_problem']
