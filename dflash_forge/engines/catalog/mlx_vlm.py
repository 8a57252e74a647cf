"""How mlx-vlm reads a config. Each of its drafter classes has its own rules."""

from __future__ import annotations

from dflash_forge.config.dialects import LAYERS, NON_CAUSAL, TAPS
from dflash_forge.config.model import SLIDING
from dflash_forge.drafters.registry import variant_named
from dflash_forge.engines.conditions import quantized_layer
from dflash_forge.engines.effective import EffectiveConfig, NoValue
from dflash_forge.engines.setup import Setup

_WIDE_HEAD = "confidence_head_with_markov"
_MUSE = "muse_glimmer_assistant"
_MASK_BY_MODEL_TYPE = {"qwen3": 248070, "gemma4": 4}


def read(effective: EffectiveConfig) -> None:
    effective.source = "utils.py"
    if _has_unrecorded_class(effective):
        effective.caution(
            "engine-not-verified",
            "picks a class for this drafter whose rules are not recorded here",
            "Load it in mlx-vlm to check it.",
        )
    elif effective.get("speculators_model_type") == "dspark":
        with effective.flattened():
            _read_flat(effective)
    elif not effective.refuses_speculators_layout():
        _read_flat(effective)


def _has_unrecorded_class(effective: EffectiveConfig) -> bool:
    """Laguna's, and those for the DSpark drafters of Gemma 4 and of other vendors."""
    is_laguna = effective.get("model_type") == "laguna" and effective.has("dflash_config")
    plain = variant_named("dspark").other_architectures
    return is_laguna or effective.is_vendors_dspark(*plain)


def _read_flat(effective: EffectiveConfig) -> None:
    variant = _variant(effective)
    effective.set("variant", variant_named(variant).family, key="architectures")
    effective.take_fields("common")
    if variant == "dspark":
        effective.take_fields("dspark_sizes")
    mask = _MASK_BY_MODEL_TYPE.get(str(effective.get("model_type")), 248070)
    effective.take_nested_first("mask_token_id", mask)
    effective.take_layer_types()
    has_parameters = isinstance(effective.get("rope_parameters"), dict)
    effective.use_mlx_scaling("rope_parameters" if has_parameters else "rope_scaling")

    effective.take_fields(variant)
    _READERS[variant](effective)
    effective.require_window()
    effective.require_taps_in_target(lowest=0)
    _require_same_target(effective)


def _variant(effective: EffectiveConfig) -> str:
    """As get_model_type picks the package."""
    get = effective.get
    if known := effective.variant_of_class:
        return known
    if get("speculators_model_type") == "dspark":
        return "dspark"
    if get("dflash_config") is None:
        return "muse_glimmer" if get("model_type") == _MUSE else "dflash"
    has_head = get("markov_rank") or get("dflash_config.markov_rank")
    return "dspark" if get("dflash_config.projector_type") == "dspark" or has_head else "dflash"


def _use_causality(effective: EffectiveConfig) -> None:
    """Only a null is_causal, or the speculators layout, lets the layer types decide."""
    is_null = effective.get("is_causal", None if effective.has(LAYERS) else False) is None
    follows_types = is_null and not effective.get(NON_CAUSAL)
    paths = ("dflash_config.causal", "dflash_query_causal", "is_causal")
    effective.use_causality(*paths, default=None if follows_types else False)


def _read_dflash(effective: EffectiveConfig) -> None:
    layers = effective.value("num_hidden_layers") or 0
    # It indexes the list, and checks nothing.
    effective.revise("layer_types", effective.plain_layer_types[:layers])
    effective.require_layer_types()
    _use_causality(effective)
    effective.capture_in_layer_order()
    effective.source = "utils.py"
    if effective.get("model_type") == _MUSE:
        message = "finds its class for Muse's assistant only where there is no dflash_config"
        effective.stop("config-key-misplaced", message, "Move its keys to the top level.")
    elif effective.get("model_type") not in _MASK_BY_MODEL_TYPE:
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
    if not (effective.value("enable_confidence_head") and effective.values[_WIDE_HEAD].key):
        effective.set(_WIDE_HEAD, NoValue.UNUSED)  # a default is judged only against the tensors
    effective.take_nested_first("block_size")
    effective.take_nested_first("mask_token_id")
    effective.take_nested_first("target_layer_ids")
    if effective.has(TAPS) and not effective.has("dflash_config"):
        note = "one layer late, since it takes these ids for the layers whose outputs it reads"
        effective.set("target_layer_ids", effective.get(TAPS), key=TAPS, note=note)
    for name, code in (
        ("block_size", "block-size-missing"),
        ("mask_token_id", "mask-missing"),
        ("target_layer_ids", "taps-missing"),
    ):
        if effective.value(name) is None:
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


def _read_muse(effective: EffectiveConfig) -> None:
    sliding = [SLIDING] * (effective.value("num_hidden_layers") or 0)
    kinds = effective.take("layer_types", "layer_types", default=sliding, skip_null=True)
    effective.use_causality(default=False)
    effective.require_increasing_taps()
    if kinds != sliding or len(effective.value("target_layer_ids") or sliding) != len(sliding):
        message = "has Muse's assistant only with sliding layers, and one tap for each"
        effective.stop("engine-unsupported", message, "Use another engine.")


_READERS = {
    "dflash": _read_dflash,
    "dflash2": _read_dflash2,
    "dspark": _read_dspark,
    "muse_glimmer": _read_muse,
}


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
    if setup.value("enable_confidence_head") and _WIDE_HEAD in built:
        built[_WIDE_HEAD] = built[_WIDE_HEAD] is not False
    return ", ".join(name for name, value in built.items() if value not in (None, shown[name]))


def layer_not_packed_by_mlx(setup: Setup) -> str:
    return "" if quantized_layer(setup, scheme="mlx") else quantized_layer(setup)


def unlisted_target_type(setup: Setup, types: list[str]) -> str:
    return "" if setup.target_type.removesuffix("_text") in types else setup.target_type
