"""DSpark in mlx-vlm, whose class for it reads and checks more than the one for DFlash."""

from __future__ import annotations

from dataclasses import replace

from dflash_forge.engines import heads
from dflash_forge.engines.effective import (
    Config,
    EffectiveConfig,
    NoValue,
    VariantSupport,
    require_window,
    use_causality,
)
from dflash_forge.engines.faults import KnownFault
from dflash_forge.engines.setup import Setup
from dflash_forge.engines.strict_rules import (
    no_place_for,
    require_increasing_taps,
    require_layer_types,
)

SOURCE = "speculative/drafters/dspark/config.py"
_MODEL = "speculative/drafters/dspark/dspark.py"
# Those that are not the DFlash class's.
DEFAULTS = {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "head_dim": 64,
    "rms_norm_eps": 1e-5,
    "vocab_size": 128000,
    "max_position_embeddings": 128000,
}
_NESTED_FIRST = {
    "markov_rank": 256,
    "markov_head_type": "vanilla",
    "enable_confidence_head": False,
    "confidence_head_with_markov": True,
    "sample_from_anchor": True,
    "attention_sink_bias": False,
    "num_target_layers": NoValue.UNUSED,
}
_REQUIRED = {
    "block_size": "block-size-missing",
    "mask_token_id": "mask-missing",
    "target_layer_ids": "taps-missing",
}


def is_dspark(config: Config) -> bool:
    get = EffectiveConfig(config).get
    has_head = get("markov_rank") or get("dflash_config.markov_rank")
    is_marked = get("dflash_config.projector_type") == "dspark" or has_head
    is_named = "Qwen3DSparkModel" in (get("architectures") or ())
    return bool(is_named or (get("dflash_config") is not None and is_marked))


def is_unrecorded(config: Config) -> bool:
    """Whether it has a class or a reading for this DSpark that has no rules here."""
    known = ("Qwen3DSparkModel", "DSparkDraftModel")
    is_named = "DSpark" in str(config.get("architectures"))
    is_vendors = is_named and heads.is_vendors(EffectiveConfig(config), known)
    return is_vendors or config.get("speculators_model_type") == "dspark"


def _read_keys(effective: EffectiveConfig) -> None:
    effective.source = SOURCE
    for name, default in _NESTED_FIRST.items():
        effective.take_nested_first(name, default)
    if not effective.value("enable_confidence_head"):
        effective.set("confidence_head_with_markov", NoValue.UNUSED)
    for name, code in _REQUIRED.items():
        if effective.take_nested_first(name) is None:
            effective.stop(code=code, message=f"needs {name}", fix=f"Set dflash_config.{name}.")
    effective.take("draft_vocab_size", "draft_vocab_size")
    effective.take("rope_is_neox_style", "rope_is_neox_style", default=True)
    effective.take("sliding_window", "dflash_config.swa_window_size", "sliding_window")
    require_layer_types(effective)
    require_increasing_taps(effective)
    require_window(effective)
    is_null = effective.get("is_causal", False) is None
    paths = ("dflash_config.causal", "dflash_query_causal", "is_causal")
    use_causality(effective, *paths, default=None if is_null else False)
    if not effective.value("markov_rank"):
        effective.stop(
            code="drafts-from-anchor",
            message="refuses a DSpark drafter whose markov_rank is 0",
            fix="Serve the drafter with vLLM.",
        )
    if effective.get("hidden_act", "silu") != "silu":
        message = "has DSpark only with the silu activation"
        effective.stop(code="engine-unsupported", message=message, fix="Use another engine.")


def _has_head(setup: Setup) -> bool:
    return "markov_rank" in setup.effective.values


def _other_head(setup: Setup) -> str:
    shown = setup.anatomy.variant_shapes if setup.anatomy and _has_head(setup) else {}
    built = {name: setup.effective.value(name) for name in shown if name != "markov_head_type"}
    return ", ".join(name for name, value in built.items() if value not in (None, shown[name]))


def only_without_head(fault: KnownFault) -> KnownFault:
    return replace(fault, holds=lambda setup: not _has_head(setup) and fault.holds(setup))


def _homeless_tensors() -> KnownFault:
    fault = no_place_for({"bias"}, source=_MODEL, skipped="confidence_head")
    return replace(
        fault,
        does=f"{fault.does}, in a DSpark drafter",
        holds=lambda setup: (
            _has_head(setup)
            and heads.true_value(setup, "markov_head_type") in (None, "vanilla")
            and fault.holds(setup)
        ),
    )


SUPPORT = VariantSupport(("Qwen3DSparkModel",), _read_keys)

HEAD_FAULTS = (
    KnownFault(
        code="engine-not-verified",
        fixed="0.8.6",
        effect="risks",
        does="was not read for DSpark, and may lack it",
        source=SOURCE,
        holds=_has_head,
    ),
    heads.only_vanilla(source=SOURCE),
    heads.no_domino(source="utils.py"),
    _homeless_tensors(),
    KnownFault(
        code="shape-mismatch",
        effect="stops",
        does="builds a DSpark drafter's heads from the config, and these do not fit the tensors",
        source=_MODEL,
        holds=_other_head,
        fix="`dflash-forge export` states what the tensors show.",
    ),
)
