# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.measure.score import Z as Z
from dflash_forge.measure.score import _SMALL_SAMPLE_T as _SMALL_SAMPLE_T
from dflash_forge.measure.score import Acceptance as Acceptance
from dflash_forge.measure.score import PairedDifference as PairedDifference
from dflash_forge.measure.score import ratio_errors as ratio_errors
from dflash_forge.measure.score import half_width as half_width
from dflash_forge.measure.score import _stretches as _stretches
from dflash_forge.measure.score import student_t as student_t
__all__ = ['Z', '_SMALL_SAMPLE_T', 'Acceptance', 'PairedDifference', 'ratio_errors', 'half_width', '_stretches', 'student_t']
