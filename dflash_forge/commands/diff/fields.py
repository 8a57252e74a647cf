"""Differences between two drafters' fields."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from dflash_forge.checks.meaning import same
from dflash_forge.commands.diff.described import Described
from dflash_forge.commands.diff.difference import Difference, Impact
from dflash_forge.config.model import DFLASH2_SHAPES, FULL, SLIDING

SHAPE_FIELDS = (
    *("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"),
    *("head_dim", "intermediate_size", "num_taps", "target_hidden_size", "draft_vocab_size"),
    *DFLASH2_SHAPES,
)
_ROPE = "queries and keys are rotated differently than in training"
_LOGITS = "draft probabilities are scaled differently"

RATINGS: dict[str, tuple[Impact, str]] = {
    "variant": ("breaks", "another architecture, with other tensors"),
    **dict.fromkeys(SHAPE_FIELDS, ("breaks", "it fixes the shapes of tensors")),
    "attention_bias": ("breaks", "it decides whether the projections have bias tensors"),
    "attention_sink_bias": ("breaks", "it decides whether attention has sink tensors"),
    "has_own_lm_head": ("breaks", "it decides whether the checkpoint must hold an output head"),
    "quantization_config": ("breaks", "it decides how the weights are stored"),
    "vocab_size": ("breaks", "it must be the target's vocabulary"),
    "num_target_layers": ("breaks", "it must be the target's depth"),
    "target_layer_ids": ("acceptance", "fc is fed other layers of the target"),
    "mask_token_id": ("acceptance", "masked positions get another embedding"),
    "block_size": ("acceptance", "another number of tokens is drafted at once"),
    **dict.fromkeys(
        ("rope_theta", "rope_scaling", "partial_rotary_factor", "rope_is_neox_style"),
        ("acceptance", _ROPE),
    ),
    "mrope_section": ("breaks", "vLLM refuses sections that do not add up to half a head"),
    "layer_types": ("acceptance", "a sliding layer sees less context and is causal by default"),
    "sliding_window": ("acceptance", "sliding layers see another length of context"),
    "is_causal": ("acceptance", "it decides whether a position sees later ones in its block"),
    "sample_from_anchor": ("acceptance", "every draft is shifted by one position"),
    "rms_norm_eps": ("acceptance", "every norm gives a slightly different output"),
    "hidden_act": ("acceptance", "the MLP computes another function"),
    "selector_top_k": ("acceptance", "the selector chooses among another number of candidates"),
    "input_embedding_scale": ("acceptance", "the drafter's input has another scale"),
    "attention_value_scale": ("acceptance", "attention outputs have another scale"),
    "output_multiplier": ("acceptance", _LOGITS),
    "final_logit_softcapping": ("acceptance", _LOGITS),
    "max_position_embeddings": ("none", "it bounds the context length and changes no draft"),
    "dtype": ("none", "weights are cast on loading"),
    **dict.fromkeys(
        ("bos_token_id", "eos_token_id", "pad_token_id"),
        ("none", "the target starts and stops the text, not the drafter"),
    ),
}
_REQUIRED = ("target_layer_ids", "mask_token_id", "num_target_layers", "selector_top_k")
_SPELLINGS = {
    "use_sliding_window": "without it the window is cleared and sliding layers fail",
    "architectures": "engines pick the drafter's class by this name",
    "model_type": "engines pick the config class by this name",
}


def compare_fields(a: Described, b: Described) -> list[Difference]:
    """Only what both sides know is compared."""
    differences = []
    both_list_taps = all("target_layer_ids" in side.values for side in (a, b))
    for name in RATINGS:
        if name not in a.values or name not in b.values or (name == "num_taps" and both_list_taps):
            continue
        if not same(a.values[name], b.values[name]):
            impact, reason = _rate(name, a, b)
            for label, side in (("A", a), ("B", b)):
                reason += f"; {label}'s value is a silent default" * (name in side.defaulted)
            differences.append(Difference(name, a.values[name], b.values[name], impact, reason))
    return [*differences, *_compare_spellings(a, b), *_compare_other_keys(a, b)]


def not_compared(a: Described, b: Described) -> list[str]:
    """Fields that matter, and that one side sets but the other does not know."""
    return [
        name
        for name, (impact, _) in RATINGS.items()
        if impact != "none"
        and (name in a.values) != (name in b.values)
        and (a.values | b.values)[name] not in (None, False, 1)
    ]


def _rate(name: str, a: Described, b: Described) -> tuple[Impact, str]:
    for label, side in (("A", a), ("B", b)):
        if fault := _unloadable(name, side.values):
            return "breaks", f"in {label}, {fault}"
    if name == "target_layer_ids" and a.values["num_taps"] != b.values["num_taps"]:
        return "breaks", "the number of taps fixes the shape of fc"
    return RATINGS[name]


def _unloadable(name: str, values: dict[str, Any]) -> str | None:
    """Why a value that would only change acceptance cannot be loaded at all."""
    value = values[name]
    if value in (None, []) and name in _REQUIRED:
        return "it is missing, which stops some engines"
    if name == "target_layer_ids":
        depth = values.get("num_target_layers")
        if depth and max(value) >= depth:
            return "a tap lies past the target's last layer"
    if name == "mask_token_id" and not 0 <= value < (values.get("vocab_size") or value + 1):
        return "it lies outside the vocabulary"
    if name == "layer_types" and value is not None:
        if set(value) - {FULL, SLIDING}:
            return "it holds a type that drafters do not have"
        if len(value) != (values.get("num_hidden_layers") or len(value)):
            return "it does not have one entry for each layer"
    if name == "sliding_window" and value is None and SLIDING in (values.get("layer_types") or ()):
        return "sliding layers have no window"
    return None


def _compare_spellings(a: Described, b: Described) -> Iterator[Difference]:
    for key, (_, working) in (a.misspelt | b.misspelt).items():
        first, second = (side.misspelt.get(key, (working,))[0] for side in (a, b))
        if first != second and not (_is_bare_weights(a) or _is_bare_weights(b)):
            yield Difference(key, first, second, "breaks", _SPELLINGS[key])


def _is_bare_weights(side: Described) -> bool:
    return "target_layer_ids" not in side.values


def _compare_other_keys(a: Described, b: Described) -> Iterator[Difference]:
    if a.other_keys is None or b.other_keys is None:
        return
    for key in a.other_keys | b.other_keys:
        first, second = a.other_keys.get(key), b.other_keys.get(key)
        if not same(first, second):
            yield Difference(key, first, second, "none", "no rule here reads this key; not rated")
