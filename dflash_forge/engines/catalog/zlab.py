"""How z-lab's PyTorch loader, the `dflash` package, reads a config."""

from __future__ import annotations

from dflash_forge.config.model import comparable
from dflash_forge.engines import hf_config
from dflash_forge.engines.effective import EffectiveConfig, NoValue
from dflash_forge.engines.setup import Setup


def read(effective: EffectiveConfig) -> None:
    effective.source = "dflash/benchmark.py"
    if effective.refuses_speculators_layout():
        return
    if not effective.has("model_type"):
        message = "cannot open a config without model_type"
        effective.stop("model-type-foreign", message, 'Set model_type to "qwen3".')
    variant = effective.variant_of_class or "dflash"
    effective.set("variant", variant, key="architectures")
    # The model class names Qwen3Config itself, whatever model_type says.
    hf_config.load_qwen3(effective)
    hf_config.use_transformers_rotary(effective)

    effective.take_fields("model")
    _read_taps(effective)
    _check_mask(effective)
    if "linear_attention" in effective.value("layer_types"):
        effective.stop(
            "layer-types-foreign",
            "builds a cache without keys and values for linear_attention layers",
            "Use full_attention and sliding_attention only.",
        )
    effective.use_plain_layer_types()
    effective.require_window()
    effective.use_causality("is_causal")
    if variant == "dflash2":
        effective.require_dflash2_keys("dflash_config.", "")


def _read_taps(effective: EffectiveConfig) -> None:
    depth = effective.value("num_target_layers")
    if depth is None:
        effective.stop(
            "num-target-layers-missing",
            "needs num_target_layers at the top level, even beside explicit taps",
            "Set num_target_layers to the target's number of layers.",
        )
    spaced = effective.spaced_taps(depth) or NoValue.UNKNOWN
    if effective.take_nested_first("target_layer_ids", spaced) is None:
        effective.stop("taps-missing", "fails on null taps", "List the taps.")
    if effective.target:  # Python's negative indices make the lowest ids wrap around
        effective.require_taps_in_target(lowest=-effective.target.num_hidden_layers - 2)


def _check_mask(effective: EffectiveConfig) -> None:
    mask = effective.value("mask_token_id")
    if mask is None:
        message = "fails at the first draft without a mask id"
        effective.stop("mask-missing", message, "Set dflash_config.mask_token_id.")
    else:
        effective.require_mask_in_target(f"finds no row {mask} in the target's embedding")


def drafts_from_anchor_with_head(setup: Setup) -> bool:
    has_head = setup.true_value("markov_rank") or setup.true_value("emb_dim")
    return bool(has_head and comparable(setup.stated)["sample_from_anchor"])
