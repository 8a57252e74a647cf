"""What is known of a drafter, by flat field name, from a config, a record or a header."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any

from dflash_forge.checkpoint.anatomy import Anatomy
from dflash_forge.checks.attention import window_is_switched_off
from dflash_forge.checks.identity import has_foreign_architectures, has_foreign_model_type
from dflash_forge.checks.inputs import CheckInputs
from dflash_forge.checks.meaning import NEUTRAL, family, meaning
from dflash_forge.config.keys import ARCHITECTURES, NESTED
from dflash_forge.config.model import DFLASH2_KEYS, DFLASH2_SHAPES
from dflash_forge.config.speculators import LAYERS
from dflash_forge.engines.config_class import QWEN3_DEFAULTS
from dflash_forge.references.records import Reference

# Nothing depends on these, so one side's silence is no difference.
_INFORMATIVE = ("bos_token_id", "eos_token_id", "pad_token_id", "dtype")
# What a layout has no key for.
_NOT_HELD = {
    "speculators": ("num_target_layers",),
    "gguf": (
        *("num_target_layers", "attention_bias", "attention_sink_bias", "has_own_lm_head"),
        *("draft_vocab_size", "quantization_config", "rope_is_neox_style"),
    ),
}
# Keys that say how a file was saved, or repeat a field.
_BOOKKEEPING = {
    *("_name_or_path", "architectures", "attention_dropout", "auto_map", "dflash_forge"),
    *("initializer_range", "max_window_layers", "model_type", "mrope_interleaved", "mrope_section"),
    *("speculators_config", "speculators_version", "tie_word_embeddings", "transformers_version"),
    "use_cache",
}


@dataclass(frozen=True)
class Described:
    """A name that is missing from `values` is unknown; `None` is known to be unset."""

    values: dict[str, Any]
    defaulted: frozenset[str] = frozenset()  # filled in silently, as an engine would
    other_keys: dict[str, Any] | None = None  # keys that no field explains, if all were seen
    # Spellings that stop an engine, by key: what is written, and what would work.
    misspelt: dict[str, tuple[Any, Any]] = field(default_factory=dict)


def describe_config(inputs: CheckInputs) -> Described:
    values = meaning(inputs.spec)
    filled = {name: inputs.loaded.value(name) for name in (*QWEN3_DEFAULTS, "layer_types")}
    filled["block_size"] = 8 if inputs.layout == "speculators" else 16
    filled = {name: value for name, value in filled.items() if values[name] is None and value}
    if (theta := inputs.loaded.value("rope_theta")) not in (None, values["rope_theta"]):
        filled["rope_theta"] = theta
    values |= filled
    if filled.get("layer_types") and len(set(filled["layer_types"])) == 1:
        values["is_causal"] = values["is_causal"] or None
    for name in (*_INFORMATIVE, *_NOT_HELD.get(inputs.layout, ())):
        if values[name] in (None, NEUTRAL.get(name)):
            del values[name]
    if values["target_layer_ids"]:
        values["num_taps"] = len(values["target_layer_ids"])
    return Described(values, frozenset(filled), _other_keys(inputs), _misspelt(inputs))


def describe_reference(reference: Reference) -> Described:
    """A record of a whole config knows that the features it does not mention are off."""
    seen = {*reference.values, "variant"}
    if reference.whole:
        seen |= {*NEUTRAL, *DFLASH2_KEYS, "is_causal", "quantization_config", "sliding_window"}
    values = {name: value for name, value in meaning(reference.spec).items() if name in seen}
    values = {k: v for k, v in values.items() if v is not None or k not in _INFORMATIVE}
    if values.get("target_layer_ids"):
        values["num_taps"] = len(values["target_layer_ids"])
    return Described(values)


def describe_weights(anatomy: Anatomy) -> Described:
    values: dict[str, Any] = {"variant": family(anatomy.variant)}
    if anatomy.geometry:
        shown = ("attention_bias", "attention_sink_bias", "draft_vocab_size", *DFLASH2_SHAPES)
        values |= asdict(anatomy.geometry) | {name: getattr(anatomy, name) for name in shown}
    if anatomy.vocab_size:
        values["vocab_size"] = anatomy.vocab_size
    return Described(values)


def _other_keys(inputs: CheckInputs) -> dict[str, Any]:
    """Without their sections, which differ between layouts."""
    keys = dict(inputs.spec.extras)
    for section in (NESTED, LAYERS, "rope_parameters", "gguf"):
        if isinstance(keys.get(section), dict):
            keys |= keys.pop(section)
    return {key: value for key, value in keys.items() if key not in _BOOKKEEPING}


def _misspelt(inputs: CheckInputs) -> dict[str, tuple[Any, Any]]:
    found: dict[str, tuple[Any, Any]] = {}
    if window_is_switched_off(inputs):
        found["use_sliding_window"] = (False, True)
    if inputs.spec.variant in ARCHITECTURES:
        if has_foreign_architectures(inputs):
            usual = [ARCHITECTURES[inputs.spec.variant]]
            found["architectures"] = (inputs.get("architectures"), usual)
        if has_foreign_model_type(inputs):
            found["model_type"] = (inputs.get("model_type"), "qwen3")
    return found
