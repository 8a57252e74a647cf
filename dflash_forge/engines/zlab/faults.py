"""The faults of z-lab's loader and of its decoding loop."""

from __future__ import annotations

from dflash_forge.engines import common_faults as common
from dflash_forge.engines import loading
from dflash_forge.engines.faults import KnownFault

_MODEL = "dflash/model.py"


def _reads_name(stored: str, name: str) -> bool:
    is_plain = stored.removeprefix("model.") in (name, f"{name}.weight")
    return is_plain and not name.startswith("encoder.")


KNOWN_FAULTS = (
    loading.standard_names_only(),
    loading.names_not_read(
        _reads_name,
        effect="ruins",
        does="skips tensors under other names than its own, and drafts with random weights",
        source=_MODEL,
    ),
    loading.quantization_unchecked(source=_MODEL),
    common.own_vocabulary_ignored(source=_MODEL),
    common.mask_file_ignored(source=_MODEL),
    KnownFault(
        code="engine-will-ignore",
        effect="weakens",
        does="has no reduced draft vocabulary, and drafts with the target's whole head",
        source=_MODEL,
        holds=lambda setup: bool(setup.anatomy and setup.anatomy.draft_vocab_size),
        fix="Serve the drafter with vLLM, which reads d2t.",
    ),
    KnownFault(
        code="engine-target-unsupported",
        effect="risks",
        does="does not roll a hybrid target's recurrent state back after a rejected draft, so "
        "its transformers loop writes wrong text or raises an IndexError with this target",
        source=_MODEL,
        holds=lambda setup: setup.target_is_recurrent,
        fix="Use another engine for this target; `dflash-forge smoke` decodes it rightly.",
    ),
)
