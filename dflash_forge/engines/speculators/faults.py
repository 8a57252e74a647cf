"""The faults of speculators' loader."""

from __future__ import annotations

from dflash_forge.engines import common_faults as common
from dflash_forge.engines import loading

_MODEL = "models/dflash/core.py"

KNOWN_FAULTS = (
    loading.standard_names_only(),
    loading.quantization_unchecked(source=_MODEL),
    common.own_vocabulary_ignored(source=_MODEL),
    common.mask_file_ignored(source=_MODEL),
)
