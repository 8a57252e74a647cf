# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.measure.prompts import _CODING as _CODING
from dflash_forge.measure.prompts import _SUBJECTS as _SUBJECTS
from dflash_forge.measure.prompts import _CODE as _CODE
from dflash_forge.measure.prompts import _CHAT as _CHAT
from dflash_forge.measure.prompts import _MATHS as _MATHS
from dflash_forge.measure.prompts import built_in_questions as built_in_questions
__all__ = ['_CODING', '_SUBJECTS', '_CODE', '_CHAT', '_MATHS', 'built_in_questions']
