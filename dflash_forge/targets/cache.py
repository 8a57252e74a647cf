"""What a server caches for a target, by its config."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

_FULL = ("full_attention", "attention", "indexed_attention", "deepseek_sparse_attention")
_RECURRENT = ("linear_attention", "mamba")
_OTHER = ("sliding_attention", "chunked_attention", "moe", "mlp")
_LETTERS = {"*": "attention", "M": "mamba", "E": "moe", "-": "mlp"}  # Nemotron-H's


@dataclass(frozen=True)
class CacheShape:
    full_layers: int  # those whose cache grows with the whole context
    kv_heads: int  # 1 for latent attention
    values_per_head: int  # keys and values of one token in one such layer
    recurrent_state_bytes: int  # of all recurrent layers, for one request


def read_cache_shape(text: dict[str, Any], depth: int) -> CacheShape | None:
    """None where the text model's config does not tell, or in words that are not known here."""
    try:
        full, recurrent = _count_layers(text, depth)
        shape = (full, *_attention(text), recurrent * _state_bytes(text) if recurrent else 0)
    except (AttributeError, LookupError, TypeError, ZeroDivisionError):
        return None
    return CacheShape(*shape) if all(type(size) is int and size >= 0 for size in shape) else None


def _count_layers(text: dict[str, Any], depth: int) -> tuple[int, int]:
    if kimi := text.get("linear_attn_config"):
        return len(kimi["full_attn_layers"]), len(kimi["kda_layers"])
    kinds = text.get("layer_types") or text.get("layers_block_type")
    kinds = kinds or [_LETTERS[letter] for letter in text.get("hybrid_override_pattern") or ""]
    if not kinds and (interval := text.get("full_attention_interval")):
        return depth // interval, depth - depth // interval
    if not kinds:
        slides = text.get("sliding_window") and text.get("use_sliding_window", True)
        if slides or any(key.startswith(("mamba", "linear_", "attn_layer")) for key in text):
            raise LookupError("layer_types")
        return depth, 0
    if set(kinds).difference(_FULL, _RECURRENT, _OTHER) or text.get("num_kv_shared_layers"):
        raise LookupError("layer_types")
    return sum(kind in _FULL for kind in kinds), sum(kind in _RECURRENT for kind in kinds)


def _attention(text: dict[str, Any]) -> tuple[int, int]:
    if latent := text.get("kv_lora_rank"):
        return 1, _count(latent) + text["qk_rope_head_dim"]
    if text.get("per_layer_config"):
        raise LookupError("head_dim")
    heads = text["num_attention_heads"]
    width = text.get("global_head_dim") or text.get("head_dim") or text["hidden_size"] // heads
    kv_heads = text.get("num_global_key_value_heads") or text.get("num_key_value_heads") or heads
    return kv_heads, _count(width) + (text.get("v_head_dim") or width)


def _state_bytes(text: dict[str, Any]) -> int:
    if kimi := text.get("linear_attn_config"):  # always float32
        return _count(kimi["num_heads"]) * _count(kimi["head_dim"]) ** 2 * 4
    keys = ("linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim")
    if "mamba_num_heads" in text:
        keys = ("mamba_num_heads", "mamba_head_dim", "ssm_state_size")
    dtype = text.get("mamba_ssm_dtype") or text.get("mamba_ssm_cache_dtype")
    heads, rows, columns = (_count(text[key]) for key in keys)
    return heads * rows * columns * (4 if dtype == "float32" else 2)


def _count(value: Any) -> int:
    if type(value) is not int:
        raise TypeError(value)
    return value
