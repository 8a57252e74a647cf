"""What the transformers config class does to a config before an engine sees it."""

from __future__ import annotations

from typing import Any

from dflash_forge.config.model import FULL, SLIDING
from dflash_forge.engines.effective import EffectiveConfig, NoValue

SOURCE = "transformers 5.27.1 {}"
DEFAULT_THETA = 10_000.0
MUSE = "muse_glimmer_assistant"

QWEN3_DEFAULTS: dict[str, Any] = {
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "head_dim": 128,
    "intermediate_size": 22016,
    "vocab_size": 151936,
    "attention_bias": False,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 32768,
}
_LLAMA_DEFAULTS = QWEN3_DEFAULTS | {
    "num_key_value_heads": None,
    "head_dim": None,
    "intermediate_size": 11008,
    "vocab_size": 32000,
    "max_position_embeddings": 2048,
}
# The classes check these types strictly, whether or not the engine goes on to use the value.
TYPED_KEYS = frozenset(QWEN3_DEFAULTS) | {
    "attention_dropout",
    "bos_token_id",
    "eos_token_id",
    "max_window_layers",
    "pad_token_id",
    "sliding_window",
    "use_sliding_window",
}


def load_by_model_type(
    effective: EffectiveConfig, prefix: str = "", fallback: str | None = None
) -> None:
    """As AutoConfig does it. `prefix` is the path of the object that holds the keys."""
    model_type = effective.get(f"{prefix}model_type", fallback)
    if model_type == "qwen3":
        load_qwen3(effective, prefix)
    elif model_type == "llama":
        effective.source = SOURCE.format("configuration_llama.py")
        load_as_written(effective, prefix, _LLAMA_DEFAULTS)
        effective.require_layer_count()
    else:
        _load_unmodelled(effective, prefix, model_type)


def load_in_server(effective: EffectiveConfig, source: str) -> None:
    """A server's classes for Laguna and Muse keep what a config states. Their defaults differ."""
    has_theta = effective.get("rope_theta") or effective.get("rope_parameters.rope_theta")
    is_whole = has_theta and effective.get("layer_types") and effective.get("sliding_window")
    if is_whole and effective.get("model_type") in ("laguna", MUSE):
        effective.source = source
        load_as_written(effective, "", dict.fromkeys(QWEN3_DEFAULTS, NoValue.UNKNOWN))
    else:
        load_by_model_type(effective)


def load_qwen3(effective: EffectiveConfig, prefix: str = "") -> None:
    effective.source = SOURCE.format("configuration_qwen3.py")
    _take_sizes(effective, prefix, QWEN3_DEFAULTS)
    window = effective.take("sliding_window", f"{prefix}sliding_window", default=4096)
    if not effective.get(f"{prefix}use_sliding_window"):
        window = effective.set("sliding_window", None, note="use_sliding_window is not true")
    first_sliding = effective.get(f"{prefix}max_window_layers", 28)
    if first_sliding is None:
        effective.stop(
            "config-value-type", "refuses a null max_window_layers", "Remove max_window_layers."
        )
        first_sliding = 28
    by_position = [
        SLIDING if window is not None and layer >= first_sliding else FULL
        for layer in range(effective.value("num_hidden_layers") or 0)
    ]
    effective.take("layer_types", f"{prefix}layer_types", default=by_position, skip_null=True)
    effective.require_layer_count()
    effective.source = SOURCE.format("modeling_rope_utils.py")
    _take_rope(effective, prefix, DEFAULT_THETA)


def load_as_written(
    effective: EffectiveConfig, prefix: str, defaults: dict[str, Any], theta: float = DEFAULT_THETA
) -> None:
    """A class that knows nothing of sliding windows leaves those keys alone."""
    _take_sizes(effective, prefix, defaults)
    effective.take_layer_types(prefix)
    effective.take("sliding_window", f"{prefix}sliding_window")
    _take_rope(effective, prefix, theta)


def _take_rope(effective: EffectiveConfig, prefix: str, theta: float) -> None:
    """A rope_scaling replaces rope_parameters whole; top-level keys only fill its gaps."""
    scaling = f"{prefix}rope_scaling"
    group = scaling if effective.get(scaling) else f"{prefix}rope_parameters"
    for name, default in (("rope_theta", theta), ("partial_rotary_factor", 1.0)):
        effective.take(name, f"{group}.{name}", prefix + name, default=default, skip_null=True)
    effective.take("mrope_section", f"{group}.mrope_section")
    parameters = effective.get(group) or {}
    if any(isinstance(value, dict) for value in parameters.values()):
        effective.set("rope_theta", NoValue.UNKNOWN, note="RoPE is given by layer type")
    effective.take_scaling(group, parameters.get("rope_type", parameters.get("type", "default")))


def use_transformers_rotary(effective: EffectiveConfig) -> None:
    """Qwen3RotaryEmbedding rotates whole heads, by one position per token."""
    effective.source = SOURCE.format("modeling_qwen3.py")
    is_partial = effective.value("partial_rotary_factor") not in (1, None)
    if is_partial and effective.value("rope_scaling"):
        effective.stop(
            "rope-partial",
            "builds scaled RoPE for part of a head but applies it to all of it",
            "Remove partial_rotary_factor.",
        )
    effective.set("partial_rotary_factor", 1.0)
    effective.set("mrope_section", None)


def _take_sizes(effective: EffectiveConfig, prefix: str, defaults: dict[str, Any]) -> None:
    for name, default in defaults.items():
        effective.take(name, prefix + name, default=default)
    heads, hidden = effective.value("num_attention_heads"), effective.value("hidden_size")
    if effective.values["num_key_value_heads"].value is None:
        effective.set("num_key_value_heads", heads)
    is_derived = effective.values["head_dim"].value is None and defaults["head_dim"] is None
    if is_derived and heads and hidden:
        effective.set("head_dim", hidden // heads)
    for name in defaults:
        if effective.values[name].value is None:
            effective.stop(
                "head-dim-missing" if name == "head_dim" else "config-key-missing",
                f"needs a value for {name}",
                f"Set {name}.",
            )


def _load_unmodelled(effective: EffectiveConfig, prefix: str, model_type: str | None) -> None:
    effective.source = SOURCE.format("configuration_auto.py")
    load_as_written(effective, prefix, dict.fromkeys(QWEN3_DEFAULTS, NoValue.UNKNOWN))
    for name in ("rope_theta", "rope_scaling", "partial_rotary_factor"):
        effective.set(name, NoValue.UNKNOWN, note=f"up to the config class of {model_type}")
    if model_type is None:
        effective.stop(
            "model-type-foreign",
            "cannot pick a config class without model_type",
            'Set model_type to "qwen3".',
        )
    else:
        effective.caution(
            "engine-not-verified",
            f"loads the config class of {model_type}, whose defaults are not verified here",
            "Check the engine's log for the RoPE settings it took.",
        )
