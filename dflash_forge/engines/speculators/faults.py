"""The faults of speculators' loader."""

from __future__ import annotations

from dflash_forge.engines import common_faults as common
from dflash_forge.engines import loading

_MODEL = "models/dflash/core.py"

KNOWN_FAULTS = (
    common.no_dflash(fixed="0.5.0", source=_MODEL),
    loading.standard_names_only(),
    loading.quantization_unchecked(source=_MODEL),
    common.own_vocabulary_ignored(source=_MODEL),
    common.mask_file_ignored(source=_MODEL),
)
