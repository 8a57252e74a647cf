"""How the speculators library reads a config. It converts a z-lab layout on loading."""

from __future__ import annotations

from collections.abc import Iterator

from dflash_forge.checkpoint.anatomy import Anatomy
from dflash_forge.config.model import FULL, SLIDING, ResolvedConfig, causal_layers
from dflash_forge.core.findings import Finding, warning
from dflash_forge.drafters.registry import variant_named
from dflash_forge.engines import hf_config
from dflash_forge.engines.effective import EffectiveConfig, NoValue
from dflash_forge.engines.serving import cannot_express
from dflash_forge.engines.setup import Setup

_NON_CAUSAL = "sliding_window_non_causal"


def read(effective: EffectiveConfig) -> None:
    if effective.is_speculators_layout:
        _read_own_layout(effective)
        usual = variant_named(effective.value("variant")).speculators_non_causal
        is_non_causal = effective.get(_NON_CAUSAL, usual)
    else:
        _convert(effective)
        is_non_causal = False
    hf_config.use_transformers_rotary(effective)

    effective.source = "models/dflash/core.py"
    effective.set("num_target_layers", NoValue.UNUSED)
    effective.use_plain_layer_types()
    kinds = effective.value("layer_types")
    if SLIDING in kinds and effective.values["sliding_window"].value is None:
        kinds = effective.revise("layer_types", [FULL] * len(kinds), "there is no window")
    effective.require_window()
    _check_padding(effective)
    effective.require_taps_in_target(lowest=-1)

    effective.source = "models/dflash/attention.py"
    flags = list(causal_layers(kinds, False if is_non_causal else None))
    effective.set("is_causal", flags, key=_NON_CAUSAL if effective.has(_NON_CAUSAL) else None)


def _check_padding(effective: EffectiveConfig) -> None:
    pad = effective.get("transformer_layer_config.pad_token_id") or effective.get("pad_token_id")
    rows = effective.value("vocab_size")
    if pad and rows and pad >= rows:
        message = f"cannot build an embedding of {rows} rows with pad_token_id {pad}"
        effective.stop("vocab-mismatch", message, "Take both values from the target.")


def _read_own_layout(effective: EffectiveConfig) -> None:
    hf_config.load_by_model_type(effective, "transformer_layer_config.", fallback="qwen3")
    effective.take_fields("config")
    variant = effective.value("variant")
    is_usual = "sample_from_anchor" in (variant_named(variant).defaults or {})
    effective.take("sample_from_anchor", "sample_from_anchor", default=is_usual)
    effective.take_speculators_taps()
    if not effective.value("target_layer_ids"):
        message = "cannot size fc without aux_hidden_state_layer_ids"
        effective.stop("taps-missing", message, "Set it to the taps plus one.")
    if variant in ("dflash2", "dspark"):
        effective.take_fields(variant)


def _convert(effective: EffectiveConfig) -> None:
    def stop_without(code: str, key: str) -> None:
        effective.stop(code, f"cannot convert a config without {key}", f"Set {key}.")

    hf_config.load_by_model_type(effective, fallback="qwen3")
    effective.take_fields("converter")
    effective.set("variant", "dflash", key="architectures")
    if not effective.value("block_size"):
        stop_without("block-size-missing", "block_size")
    if not effective.has("vocab_size"):
        stop_without("config-key-missing", "vocab_size")
    taps, target = effective.value("target_layer_ids"), effective.target
    if taps is None:
        stop_without("taps-missing", "dflash_config.target_layer_ids")
    elif target and target.num_hidden_layers - 1 in taps:
        kept = [tap for tap in taps if tap != target.num_hidden_layers - 1]
        effective.revise("target_layer_ids", kept, "a tap on the last layer is dropped")


def objections(config: ResolvedConfig, anatomy: Anatomy) -> Iterator[Finding]:
    if config.is_causal and FULL in config.layer_types:
        yield cannot_express("speculators", "a causal full-attention layer")
    if len(set(config.causal)) > 1:
        yield warning(
            "layout-misread-by-vllm",
            "speculators reads this folder rightly, but vLLM would make its full layers causal.",
            "To serve this drafter, export it for vllm.",
        )


def has_further_tensors(setup: Setup) -> bool:
    return any(map(setup.true_value, ("selector_rank", "markov_rank", "emb_dim")))
