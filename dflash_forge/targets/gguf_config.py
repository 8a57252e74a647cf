"""A GGUF target's metadata, put back into the config.json that it was converted from."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dflash_forge.checkpoint.table import Checkpoint
from dflash_forge.config.values import COUNT, FLAG, IDS, NUMBER, TEXT, Kind
from dflash_forge.core.findings import ForgeError

_DEEPEST = 4096  # layers; a damaged count must not be turned into a list


class _Header:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.metadata, self.file = checkpoint.metadata, checkpoint.source
        self.architecture = architecture_of(checkpoint)
        self.shapes = {tensor.stored_name: tensor.shape for tensor in checkpoint.tensors.values()}

    def get(self, key: str, kind: Kind = COUNT) -> Any:
        """None where the file is silent, or gives one value for each layer and one was asked."""
        key = f"{self.architecture}.{key}"
        value = self.metadata.get(key)
        if value is None or (isinstance(value, list | dict) and kind in (COUNT, NUMBER)):
            return None
        value = kind.read(value, key, self.file)
        return float(value) if kind is NUMBER else value  # transformers insists on the type

    def by_layer(self, key: str) -> list[Any]:
        value = self.metadata.get(f"{self.architecture}.{key}")
        return value[: self.depth] if isinstance(value, list) else [value] * self.depth

    @property
    def depth(self) -> int:
        """The count in the file includes the blocks of a multi-token prediction head."""
        count = (self.get("block_count") or 0) - (self.get("nextn_predict_layers") or 0)
        return count if count <= _DEEPEST else 0

    def has(self, tensor: str) -> bool:
        return any(name.endswith(tensor) for name in self.shapes)


def architecture_of(checkpoint: Checkpoint) -> str:
    return str(checkpoint.metadata.get("general.architecture"))


def gguf_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """Any architecture gives its sizes. Only those that can be run here get a `model_type`."""
    header = _Header(checkpoint)
    _refuse_other_files(header)
    embedding = header.shapes.get("token_embd.weight")
    hidden, heads = header.get("embedding_length"), header.get("attention.head_count")
    ends = [header.metadata.get(f"tokenizer.ggml.{end}_token_id") for end in ("eos", "eot", "eom")]
    config = {
        "hidden_size": hidden,
        "num_hidden_layers": header.depth,
        "vocab_size": embedding[0] if embedding else header.get("vocab_size"),
        "num_attention_heads": heads,
        "num_key_value_heads": header.get("attention.head_count_kv"),
        "head_dim": header.get("attention.key_length") or (hidden and heads and hidden // heads),
        "intermediate_size": header.get("feed_forward_length"),
        "rms_norm_eps": header.get("attention.layer_norm_rms_epsilon", NUMBER),
        "max_position_embeddings": header.get("context_length"),
        "final_logit_softcapping": header.get("final_logit_softcapping", NUMBER),
        "rope_parameters": _rope(header),
        "tie_word_embeddings": "output.weight" not in header.shapes,
        "bos_token_id": header.metadata.get("tokenizer.ggml.bos_token_id"),
        "eos_token_id": [token for token in ends if token is not None] or None,
        "pad_token_id": header.metadata.get("tokenizer.ggml.padding_token_id"),
    }
    if header.architecture in _FAMILIES:
        model_type, family = _FAMILIES[header.architecture]
        config |= {"model_type": model_type, **family(header, config)}
    return {key: value for key, value in config.items() if value is not None}


def _refuse_other_files(header: _Header) -> None:
    if header.architecture.startswith(("dflash", "eagle")):
        raise ForgeError(
            "target-is-drafter",
            f"{header.file} is a drafter, not a target.",
            "Pass the large model that the drafter was trained for as the target.",
        )
    kind = header.metadata.get("general.type", "model")
    if kind != "model" or header.architecture == "clip":
        raise ForgeError(
            "target-config-invalid",
            f"{header.file} is no language model: its general.type is {kind}.",
            "Pass the file that llama.cpp gets as -m, or an adapter's PEFT folder, as the target.",
        )


def _rope(header: _Header) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": header.get("rope.freq_base", NUMBER)}
    if header.get("rope.scaling.type", TEXT) not in (None, "none"):
        rope |= {
            "rope_type": header.get("rope.scaling.type", TEXT),
            "factor": header.get("rope.scaling.factor", NUMBER),
            "original_max_position_embeddings": header.get("rope.scaling.original_context_length"),
            "attention_factor": header.get("rope.scaling.yarn_attn_factor", NUMBER),
            "beta_fast": header.get("rope.scaling.yarn_beta_fast", NUMBER),
            "beta_slow": header.get("rope.scaling.yarn_beta_slow", NUMBER),
            "truncate": header.get("rope.scaling.yarn_truncate", FLAG),
        }
    return {key: value for key, value in rope.items() if value is not None}


def _dense(header: _Header, config: dict[str, Any]) -> dict[str, Any]:
    return {"attention_bias": header.has("attn_output.bias"), "mlp_bias": header.has("ffn_up.bias")}


def _llama(header: _Header, config: dict[str, Any]) -> dict[str, Any]:
    """llama.cpp files Mixtral under this name too."""
    return {"model_type": None} if header.get("expert_count") else _dense(header, config)


def _experts(header: _Header, config: dict[str, Any]) -> dict[str, Any]:
    return {
        "num_experts": header.get("expert_count"),
        "num_experts_per_tok": header.get("expert_used_count"),
        "moe_intermediate_size": header.get("expert_feed_forward_length"),
        "shared_expert_intermediate_size": header.get("expert_shared_feed_forward_length"),
        "norm_topk_prob": True,  # as llama.cpp runs these families
    }


def _hybrid(header: _Header, config: dict[str, Any]) -> dict[str, Any]:
    value_heads, inner = header.get("ssm.time_step_rank"), header.get("ssm.inner_size")
    rotated, rope = header.get("rope.dimension_count"), dict(config["rope_parameters"])
    if rotated and config["head_dim"]:
        rope["partial_rotary_factor"] = rotated / config["head_dim"]
    if sections := header.get("rope.dimension_sections", IDS):
        rope |= {"mrope_section": list(sections[:3]), "mrope_interleaved": True}
    recurrent = [f"blk.{layer}.ssm_a" in header.shapes for layer in range(header.depth)]
    return {
        **(_experts(header, config) if header.get("expert_count") else {}),
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurrent],
        "linear_conv_kernel_dim": header.get("ssm.conv_kernel"),
        "linear_key_head_dim": header.get("ssm.state_size"),
        "linear_num_key_heads": header.get("ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": inner and value_heads and inner // value_heads,
        "rope_parameters": rope,
    }


def _gpt_oss(header: _Header, config: dict[str, Any]) -> dict[str, Any]:
    return {
        "num_local_experts": header.get("expert_count"),
        "num_experts_per_tok": header.get("expert_used_count"),
        "sliding_window": header.get("attention.sliding_window"),
        "layer_types": _window_types([layer % 2 == 0 for layer in range(header.depth)]),
        "rope_parameters": {"truncate": False, **config["rope_parameters"]},
    }


def _gemma4(header: _Header, config: dict[str, Any]) -> dict[str, Any]:
    """The small models, with inputs for each layer and shared caches, are not rebuilt."""
    if header.get("embedding_length_per_layer_input") or header.get("attention.shared_kv_layers"):
        return {"model_type": None}
    slides = header.by_layer("attention.sliding_window_pattern")
    heads = dict(zip(map(bool, slides), header.by_layer("attention.head_count_kv"), strict=False))
    full = {"rope_type": "proportional", "partial_rotary_factor": 0.25}
    values = [f"blk.{layer}.attn_v.weight" in header.shapes for layer in range(header.depth)]
    return {
        "layer_types": _window_types(slides),
        "sliding_window": header.get("attention.sliding_window"),
        "head_dim": header.get("attention.key_length_swa"),
        "global_head_dim": header.get("attention.key_length"),
        "num_key_value_heads": heads.get(True),
        "num_global_key_value_heads": heads.get(False),
        "attention_k_eq_v": not all(values),
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": bool(header.get("expert_count")),
        "num_experts": header.get("expert_count"),
        "top_k_experts": header.get("expert_used_count"),
        "moe_intermediate_size": header.get("expert_feed_forward_length"),
        "rope_parameters": {
            "full_attention": config["rope_parameters"] | full,
            "sliding_attention": {
                "rope_type": "default",
                "rope_theta": header.get("rope.freq_base_swa", NUMBER),
            },
        },
    }


def _window_types(slides: list[Any]) -> list[str]:
    return ["sliding_attention" if each else "full_attention" for each in slides]


# By llama.cpp's name: transformers' name, and the settings that the common ones leave out.
_FAMILIES: dict[str, tuple[str, Callable[[_Header, dict[str, Any]], dict[str, Any]]]] = {
    "llama": ("llama", _llama),
    "qwen2": ("qwen2", _dense),
    "qwen3": ("qwen3", _dense),
    "qwen3moe": ("qwen3_moe", _experts),
    "qwen3next": ("qwen3_next", _hybrid),
    "qwen35": ("qwen3_5_text", _hybrid),
    "qwen35moe": ("qwen3_5_moe_text", _hybrid),
    "gpt-oss": ("gpt_oss", _gpt_oss),
    "gemma4": ("gemma4_text", _gemma4),
}
