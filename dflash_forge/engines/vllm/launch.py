# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.engines.catalog.vllm import EXTRACTION_REQUEST as EXTRACTION_REQUEST
from dflash_forge.engines.catalog.vllm import extraction_arguments as extraction_arguments
