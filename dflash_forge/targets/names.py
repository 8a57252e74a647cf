# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.targets.facts import _QUANTIZED as _QUANTIZED
from dflash_forge.targets.facts import public_name as public_name
from dflash_forge.targets.facts import hub_name as hub_name
from dflash_forge.targets.facts import goes_by as goes_by
from dflash_forge.targets.facts import _model_name as _model_name
__all__ = ['_QUANTIZED', 'public_name', 'hub_name', 'goes_by', '_model_name']
