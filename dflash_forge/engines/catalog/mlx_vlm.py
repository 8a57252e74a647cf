"""How mlx-vlm reads a config. Its classes for DFlash, DFlash 2 and DSpark each have their rules."""

from __future__ import annotations

from dflash_forge.config.model import SLIDING
from dflash_forge.engines.effective import EffectiveConfig, NoValue
from dflash_forge.engines.setup import Setup, quantized_layer

_MASK_BY_MODEL_TYPE = {"qwen3": 248070, "gemma4": 4}


def read(effective: EffectiveConfig) -> None:
    effective.source = "utils.py"
    is_vendors = effective.is_vendors_dspark("DSparkDraftModel")
    if is_vendors or effective.get("speculators_model_type") == "dspark":
        effective.caution(
            "engine-not-verified",
            "reads this class or layout of DSpark with rules that are not recorded here",
            "Write a folder for it with `dflash-forge export`.",
        )
        return
    if effective.refuses_speculators_layout():
        return
    variant = effective.set("variant", _variant(effective), key="architectures")
    effective.take_fields("common")
    if variant == "dspark":
        effective.take_fields("dspark_sizes")
    mask = _MASK_BY_MODEL_TYPE.get(str(effective.get("model_type")), 248070)
    effective.take_nested_first("mask_token_id", mask)
    effective.take_layer_types()
    has_parameters = isinstance(effective.get("rope_parameters"), dict)
    effective.use_mlx_scaling("rope_parameters" if has_parameters else "rope_scaling")

    effective.take_fields(variant)
    {"dflash": _read_dflash, "dflash2": _read_dflash2, "dspark": _read_dspark}[variant](effective)
    effective.require_window()
    effective.require_taps_in_target(lowest=0)
    _require_same_target(effective)


def _variant(effective: EffectiveConfig) -> str:
    get = effective.get
    has_head = get("markov_rank") or get("dflash_config.markov_rank")
    is_marked = get("dflash_config.projector_type") == "dspark" or has_head
    is_dspark = get("dflash_config") is not None and is_marked
    return effective.variant_of_class or ("dspark" if is_dspark else "dflash")


def _use_causality(effective: EffectiveConfig) -> None:
    """Only a null is_causal lets the layer types decide."""
    is_null = effective.get("is_causal", False) is None
    paths = ("dflash_config.causal", "dflash_query_causal", "is_causal")
    effective.use_causality(*paths, default=None if is_null else False)


def _read_dflash(effective: EffectiveConfig) -> None:
    layers = effective.value("num_hidden_layers") or 0
    # It indexes the list, and checks nothing.
    effective.revise("layer_types", effective.plain_layer_types[:layers])
    effective.require_layer_types()
    _use_causality(effective)
    effective.capture_in_layer_order()
    effective.source = "utils.py"
    if effective.get("model_type") not in _MASK_BY_MODEL_TYPE:
        message = f"has no DFlash class for model_type {effective.get('model_type')}"
        effective.stop("model-type-foreign", message, 'Set model_type to "qwen3".')
    elif effective.get("dflash_config") is None:
        effective.stop(
            "config-key-misplaced",
            "takes a config without dflash_config for an ordinary language model",
            "Move the taps and the mask id into dflash_config.",
        )


def _read_dflash2(effective: EffectiveConfig) -> None:
    effective.require_dflash2_keys("dflash_config.", "")
    if effective.value("block_size") is None:
        effective.stop("block-size-missing", "needs block_size", "Set it.")
    if effective.get("dflash_config.use_swa"):
        if not effective.get("layer_types"):
            sliding = [SLIDING] * len(effective.value("layer_types"))
            effective.set("layer_types", sliding, key="dflash_config.use_swa")
        paths = ("sliding_window", "dflash_config.swa_window_size")
        effective.take("sliding_window", *paths, skip_null=True)
    effective.require_layer_types()
    effective.require_increasing_taps()
    if not 0 <= (effective.value("mask_token_id") or 0) < (effective.value("vocab_size") or 1):
        effective.stop(
            "mask-out-of-range" if effective.values["mask_token_id"].key else "mask-missing",
            "refuses a mask id outside the vocabulary",
            "Set dflash_config.mask_token_id to the id from training.",
        )
    effective.use_causality("is_causal", default=False)
    if effective.get("is_causal") or effective.get("hidden_act", "silu") != "silu":
        message = "has DFlash 2 only with non-causal attention and the silu activation"
        effective.stop("engine-unsupported", message, "Use another engine.")


def _read_dspark(effective: EffectiveConfig) -> None:
    if not effective.value("enable_confidence_head"):
        effective.set("confidence_head_with_markov", NoValue.UNUSED)
    for name, code in (
        ("block_size", "block-size-missing"),
        ("mask_token_id", "mask-missing"),
        ("target_layer_ids", "taps-missing"),
    ):
        if effective.take_nested_first(name) is None:
            effective.stop(code, f"needs {name}", f"Set dflash_config.{name}.")
    effective.require_layer_types()
    effective.require_increasing_taps()
    effective.require_window()
    _use_causality(effective)
    if not effective.value("markov_rank"):
        message = "refuses a DSpark drafter whose markov_rank is 0"
        effective.stop("drafts-from-anchor", message, "Serve the drafter with vLLM.")
    if effective.get("hidden_act", "silu") != "silu":
        message = "has DSpark only with the silu activation"
        effective.stop("engine-unsupported", message, "Use another engine.")


def _require_same_target(effective: EffectiveConfig) -> None:
    """Its DFlash 1 class does not read num_target_layers, nor compare itself with the target."""
    target = effective.target
    if not target or effective.values["num_target_layers"].value is NoValue.UNUSED:
        return
    effective.source = "speculative/drafters/compatibility.py"
    for name, code, value in (
        ("num_target_layers", "num-target-layers-mismatch", target.num_hidden_layers),
        ("vocab_size", "vocab-mismatch", target.vocab_size),
    ):
        if effective.value(name) not in (None, value):
            message = f"refuses a {name} that is not the target's"
            effective.stop(code, message, f"Set {name} to {value}.")


def misfit_head_sizes(setup: Setup) -> str:
    shown = setup.shapes
    built = {name: setup.value(name) for name in shown if name != "markov_head_type"}
    return ", ".join(name for name, value in built.items() if value not in (None, shown[name]))


def layer_not_packed_by_mlx(setup: Setup) -> str:
    return "" if quantized_layer(setup, scheme="mlx") else quantized_layer(setup)


def unlisted_target_type(setup: Setup, types: list[str]) -> str:
    return "" if setup.target_type.removesuffix("_text") in types else setup.target_type
