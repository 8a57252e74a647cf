"""The layout of the speculators library. It numbers each tap one higher than z-lab does."""

from __future__ import annotations

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

from dflash_forge.config.keys import ARCHITECTURES, KEYS, NESTED
from dflash_forge.config.model import DrafterSpec
from dflash_forge.config.rope import ROPE_KEYS
from dflash_forge.config.values import FLAG, IDS, OBJECT, TEXT
from dflash_forge.config.zlab import read_zlab, write_zlab

LAYERS = "transformer_layer_config"
TAPS = "aux_hidden_state_layer_ids"
NON_CAUSAL = "sliding_window_non_causal"

# What lives under LAYERS; every other field is at the top level.
_LAYER_KEYS = (
    *("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"),
    *("head_dim", "intermediate_size", "hidden_act", "attention_bias", "vocab_size"),
    *("layer_types", "sliding_window", "use_sliding_window", "max_position_embeddings"),
    *("rms_norm_eps", "bos_token_id", "eos_token_id", "pad_token_id", "model_type", *ROPE_KEYS),
)
_AUTO_MAPS = {
    "dflash": {"": "config.DFlashSpeculatorConfig"},
    "dflash2": {"": "config.DFlash2SpeculatorConfig"},
}


def read_speculators(config: dict[str, Any], origin: str) -> DrafterSpec:
    top = deepcopy(config)
    layers = OBJECT.read(top.pop(LAYERS, None) or {}, LAYERS, origin)
    variant = TEXT.read(
        top.pop("speculators_model_type", None) or "dflash", "speculators_model_type", origin
    )
    taps, non_causal = top.pop(TAPS, None), top.pop(NON_CAUSAL, None)
    if top.get("auto_map") in _AUTO_MAPS.values():
        del top["auto_map"]
    known = {key: layers.pop(key) for key in (*_LAYER_KEYS, *KEYS) if key in layers}
    spec = read_zlab({**known, **top, "architectures": [ARCHITECTURES["dflash"]]}, origin)

    if non_causal is None:
        non_causal = variant == "dflash2"
    # Full layers are bidirectional either way, so the key matters only where a layer slides.
    bidirectional = FLAG.read(non_causal, NON_CAUSAL, origin) and (
        spec.slides or variant == "dflash2"
    )
    extras = {**spec.extras, **({LAYERS: layers} if layers else {})}
    if variant not in ARCHITECTURES and "architectures" in top:
        extras["architectures"] = top["architectures"]
    return replace(
        spec,
        variant=variant,
        target_layer_ids=(
            spec.target_layer_ids
            if taps is None
            else tuple(tap - 1 for tap in IDS.read(taps, TAPS, origin))
        ),
        is_causal=False if bidirectional else spec.is_causal,
        extras=extras,
    )


def write_speculators(
    spec: DrafterSpec, target_name: str, target_architectures: Sequence[str] = ()
) -> dict[str, Any]:
    """This layout cannot make a full-attention layer causal; the caller checks for that."""
    top = write_zlab(replace(spec, target_layer_ids=None, is_causal=None))
    nested = top.pop(NESTED)
    top.update({key: nested.pop(key) for key in KEYS if key in nested})
    layers = {key: top.pop(key) for key in _LAYER_KEYS if key in top}
    variant = spec.variant or "dflash"
    drafts = spec.block_size and spec.block_size - (not spec.sample_from_anchor)
    proposal = {
        "proposal_type": "greedy",
        "speculative_tokens": drafts,
        "verifier_accept_k": 1,
        "accept_tolerance": 0.0,
    }
    if variant in _AUTO_MAPS:
        top["auto_map"] = _AUTO_MAPS[variant]
    if "speculators_version" in spec.extras:
        top["speculators_version"] = spec.extras["speculators_version"]
    return {
        **top,
        **({NESTED: nested} if nested else {}),
        "speculators_model_type": variant,
        "draft_vocab_size": spec.draft_vocab_size or spec.vocab_size,
        TAPS: spec.target_layer_ids and [tap + 1 for tap in spec.target_layer_ids],
        # vLLM reads false as "every layer is causal", so true is written wherever it holds.
        NON_CAUSAL: spec.is_causal is False or not spec.slides,
        LAYERS: {**deepcopy(spec.extras.get(LAYERS, {})), **layers},
        "speculators_config": {
            "algorithm": variant,
            "default_proposal_method": "greedy",
            "proposal_methods": [proposal],
            "verifier": {"name_or_path": target_name, "architectures": list(target_architectures)},
        },
    }


def verifier_name(config: dict[str, Any]) -> str | None:
    match config:
        case {"speculators_config": {"verifier": {"name_or_path": str(name)}}} if name:
            return name
    return None
