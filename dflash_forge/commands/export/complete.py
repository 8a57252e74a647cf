"""A spec with nothing left for an engine to fill in by itself."""

from __future__ import annotations

from dataclasses import asdict, replace
from typing import Any

from dflash_forge.checkpoint.anatomy import Anatomy
from dflash_forge.config.model import DFLASH2_SHAPES, FULL, DrafterSpec
from dflash_forge.engines.config_class import QWEN3_DEFAULTS
from dflash_forge.findings import Finding, ForgeError, warning
from dflash_forge.io import limits
from dflash_forge.targets.facts import TargetFacts

_MUST_BE_STATED = ("target_layer_ids", "mask_token_id", "block_size", "rope_theta")
_FROM_SHAPES = (
    *("variant", "attention_bias", "draft_vocab_size", "dtype", "quantization_config"),
    *DFLASH2_SHAPES,
)
_FROM_CONFIG_CLASS = ("rms_norm_eps", "hidden_act", "max_position_embeddings")


def complete(
    spec: DrafterSpec, anatomy: Anatomy, target: TargetFacts, origin: str
) -> tuple[DrafterSpec, list[Finding]]:
    """Gaps that the shapes or the target settle are filled. A stated value is never changed."""
    facts = {
        **(asdict(anatomy.geometry) if anatomy.geometry else {}),
        **{name: getattr(anatomy, name) for name in _FROM_SHAPES},
        "attention_sink_bias": anatomy.attention_sink_bias or None,
        "vocab_size": target.vocab_size,
        "num_target_layers": target.num_hidden_layers,
    }
    facts.pop("num_taps", None)
    spec = replace(spec, **_gaps(spec, facts))
    if spec.variant == "dflash" and anatomy.variant == "mimo":
        spec = replace(spec, variant="mimo")

    required = [*_MUST_BE_STATED, "num_hidden_layers", "num_attention_heads", "num_key_value_heads"]
    required += ["selector_top_k"] if spec.selector_rank else []
    required += ["layer_types"] if spec.sliding_window else []
    if missing := [name for name in required if getattr(spec, name) is None]:
        raise ForgeError(
            "config-key-missing",
            f"{origin} does not give {', '.join(missing)}, and the weights cannot show that.",
            "Add it, or write a whole config with `dflash-forge infer-config` or `recover`.",
        )

    if (spec.block_size or 0) < 2:
        message = f"{origin} sets block_size to {spec.block_size}, which leaves room for no draft."
        raise ForgeError("config-value-invalid", message, "Use the block size from training.")

    defaults = {name: QWEN3_DEFAULTS[name] for name in _FROM_CONFIG_CLASS}
    depth = min(spec.num_hidden_layers or 0, limits.DRAFTER_LAYERS)
    defaults = _gaps(spec, {**defaults, "layer_types": (FULL,) * depth})
    if not defaults:
        return spec, []
    listed = ", ".join(
        f"{n} {'all full' if n == 'layer_types' else v}" for n, v in defaults.items()
    )
    message = f"{origin} leaves values out, so transformers' defaults were written: {listed}."
    fix = "State them in the config if the drafter was trained with others."
    return replace(spec, **defaults), [warning("config-fallback", message, fix)]


def _gaps(spec: DrafterSpec, values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if getattr(spec, name) is None}
