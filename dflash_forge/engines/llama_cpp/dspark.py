"""DSpark in llama.cpp. Domino it does not serve."""

from __future__ import annotations

from dflash_forge.engines import heads
from dflash_forge.engines.effective import EffectiveConfig, NoValue, VariantSupport
from dflash_forge.engines.faults import KnownFault
from dflash_forge.engines.setup import Setup

_MODEL = "src/models/dspark.cpp"


def _read_keys(effective: EffectiveConfig) -> None:
    effective.take("sample_from_anchor", "sample_from_anchor", default=True)
    for name in ("markov_rank", "enable_confidence_head", "confidence_head_with_markov"):
        effective.set(name, NoValue.UNUSED, note="decided by the tensors")
    effective.set("markov_head_type", NoValue.UNUSED, note="it has only the vanilla head")


def _has_narrow_confidence_head(setup: Setup) -> bool:
    """An export leaves that head out, so this is for the converter's files."""
    has_head = heads.true_value(setup, "enable_confidence_head")
    is_narrow = has_head and heads.true_value(setup, "confidence_head_with_markov") is False
    return bool(is_narrow and heads.true_value(setup, "markov_rank"))


SUPPORT = VariantSupport(
    ("Qwen3DSparkModel", "DSparkDraftModel", "DSparkSpeculator"), _read_keys, method="draft-dspark"
)

HEAD_FAULTS = (
    heads.only_vanilla(source=_MODEL),
    heads.no_domino(source="conversion/qwen.py"),
    KnownFault(
        code="drafts-from-anchor",
        effect="ruins",
        does="runs a drafter without a Markov head as DFlash, whose anchor slot drafts nothing",
        source="src/models/dflash.cpp",
        holds=lambda setup: (
            heads.true_value(setup, "markov_rank") == 0
            and setup.effective.value("sample_from_anchor")
        ),
        fix="Serve the drafter with vLLM.",
    ),
    KnownFault(
        code="engine-cannot-express",
        effect="stops",
        does="has a confidence head only beside a Markov head",
        source="src/models/dflash.cpp",
        holds=lambda setup: (
            heads.true_value(setup, "markov_rank") == 0
            and heads.true_value(setup, "enable_confidence_head")
        ),
        fix="Use another engine.",
    ),
    KnownFault(
        code="engine-will-ignore",
        effect="risks",
        does="cannot load a confidence head that does not read the Markov embedding",
        source=_MODEL,
        holds=_has_narrow_confidence_head,
        fix="`dflash-forge export` leaves it out; only --spec-draft-p-min would use it.",
    ),
)
