"""A GGUF target's metadata, put back into the config.json that it was converted from."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

from dflash_forge.checkpoint.table import Checkpoint
from dflash_forge.config.kinds import COUNT, FLAG, IDS, NUMBER, TEXT, Kind
from dflash_forge.core.findings import ForgeError

_DEEPEST = 4096  # layers; a damaged count must not be turned into a list
_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


class _Header:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.metadata, self.file = checkpoint.metadata, checkpoint.source
        self.architecture = str(self.metadata.get("general.architecture"))
        self.tensors = checkpoint.tensors
        self.shapes = {tensor.stored_name: tensor.shape for tensor in checkpoint.tensors.values()}

    def get(self, key: str, kind: Kind = COUNT) -> Any:
        """None where the file is silent, or where one value was asked and the layers differ."""
        key = f"{self.architecture}.{key}"
        value = self.metadata.get(key)
        if isinstance(value, list) and kind is COUNT:  # a layer that has no such part counts 0
            counts = set(filter(None, value))
            value = counts.pop() if len(counts) == 1 else None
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


def rebuilding_obstacle(checkpoint: Checkpoint) -> str | None:
    """Why `gguf_config` is not enough to build the model, if it is not."""
    header = _Header(checkpoint)
    is_mixtral = header.architecture == "llama" and header.get("expert_count")
    small_gemma = ("embedding_length_per_layer_input", "attention.shared_kv_layers")
    if header.architecture in _REBUILT and not is_mixtral and not any(map(header.get, small_gemma)):
        return None
    return f"no model is rebuilt from GGUF files of this kind of {header.architecture}"


def gguf_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """Any architecture gives its sizes, so that it gets the checks that its config would."""
    header = _Header(checkpoint)
    _refuse_other_files(header)
    embedding = header.shapes.get("token_embd.weight")
    hidden, heads = header.get("embedding_length"), header.get("attention.head_count")
    ends = [header.metadata.get(f"tokenizer.ggml.{end}_token_id") for end in ("eos", "eot", "eom")]
    model_type, model_class = _NAMES.get(header.architecture, (None, None))
    types: Counter[str] = Counter()
    for tensor in checkpoint.tensors.values():
        types[tensor.dtype] += tensor.elements
    config = {
        "model_type": model_type,
        "architectures": model_class and [model_class],
        # A quantized file does not say what it was made from.
        "dtype": _DTYPES.get(max(types, key=types.__getitem__, default="")),
        "num_nextn_predict_layers": header.get("nextn_predict_layers"),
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
    config |= _REBUILT.get(header.architecture, _other)(header, config)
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


def _partial_rope(header: _Header, config: dict[str, Any]) -> dict[str, Any]:
    rotated, rope = header.get("rope.dimension_count"), dict(config["rope_parameters"])
    if rotated and config["head_dim"]:
        rope["partial_rotary_factor"] = rotated / config["head_dim"]
    if sections := header.get("rope.dimension_sections", IDS):
        rope |= {"mrope_section": list(sections[:3]), "mrope_interleaved": True}
    return rope


def _dense(header: _Header, config: dict[str, Any]) -> dict[str, Any]:
    return {"attention_bias": header.has("attn_output.bias"), "mlp_bias": header.has("ffn_up.bias")}


def _llama(header: _Header, config: dict[str, Any]) -> dict[str, Any]:
    if header.get("expert_count"):  # llama.cpp files it under this name too
        return {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"]}
    rope = config["rope_parameters"] | _llama3_scaling(header, config["rope_parameters"])
    return _dense(header, config) | {"rope_parameters": rope}


def _llama3_scaling(header: _Header, rope: dict[str, Any]) -> dict[str, Any]:
    """No key holds it, so it is solved from the divisor that the file has for each frequency.

    Those rise from 1 to `factor`. On the way, 1 / divisor is a straight line in the frequency.
    """
    stored = header.tensors.get("rope_freqs.weight")
    if not (stored and stored.file and stored.dtype == "F32" and rope.get("rope_theta", 0) > 1):
        return {}
    from dflash_forge.checkpoint.values import read_values

    divisors = read_values(stored).ravel().tolist()
    factor = max(divisors, default=1)
    ramp = [
        (rope["rope_theta"] ** (-at / len(divisors)) / math.tau, (factor / each - 1) / (factor - 1))
        for at, each in enumerate(divisors)
        if 1 < each < factor
    ]
    if len(ramp) < 2 or not 0 < ramp[-1][1] < ramp[0][1] < math.inf:
        return {}
    (fast, high), (slow, low) = ramp[0], ramp[-1]
    slope = (high - low) / (fast - slow)
    start = slow - low / slope
    if start <= 0:
        return {}
    return {
        "rope_type": "llama3",
        "factor": factor,
        "low_freq_factor": 1.0,  # only its ratios to the next two have an effect
        "high_freq_factor": round(1 + 1 / (slope * start), 3),
        "original_max_position_embeddings": round(1 / start),
    }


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
    recurrent = [f"blk.{layer}.ssm_a" in header.shapes for layer in range(header.depth)]
    return {
        **(_experts(header, config) if header.get("expert_count") else {}),
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurrent],
        "linear_conv_kernel_dim": header.get("ssm.conv_kernel"),
        "linear_key_head_dim": header.get("ssm.state_size"),
        "linear_num_key_heads": header.get("ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": inner and value_heads and inner // value_heads,
        "rope_parameters": _partial_rope(header, config),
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
        "num_kv_shared_layers": header.get("attention.shared_kv_layers"),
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


def _other(header: _Header, config: dict[str, Any]) -> dict[str, Any]:
    """What the checks need of a family that is not run here, by the keys that all share."""
    kinds = []
    by_layer = map(header.by_layer, ("attention.sliding_window_pattern", "attention.head_count_kv"))
    for layer, (slides, kv_heads) in enumerate(zip(*by_layer, strict=False)):
        if f"blk.{layer}.ssm_a" in header.shapes:
            kinds.append("linear_attention")
        elif f"blk.{layer}.shortconv.conv.weight" in header.shapes:
            kinds.append("conv")
        elif kv_heads == 0:
            kinds.append("mlp")
        else:
            kinds.append("sliding_attention" if slides is True else "full_attention")
    window, latent = header.get("attention.sliding_window"), header.get("attention.kv_lora_rank")
    # Many files give a window and not its layers, which llama.cpp knows by the family.
    is_known = set(kinds) != {"full_attention"} and (not window or "sliding_attention" in kinds)
    settings = {"layer_types": kinds if is_known else None, "sliding_window": window}
    if latent:
        rotated = header.get("rope.dimension_count")
        return settings | {"kv_lora_rank": latent, "qk_rope_head_dim": rotated, "head_dim": rotated}
    rope = _partial_rope(header, config)
    if rope.get("partial_rotary_factor") == 1:  # which a config leaves unsaid
        del rope["partial_rotary_factor"]
    is_muse = header.architecture.startswith("muse")  # others divide by their logit_scale
    return settings | {
        "v_head_dim": header.get("attention.value_length"),
        "output_multiplier": header.get("logit_scale", NUMBER) if is_muse else None,
        "rope_parameters": rope,
    }


# By llama.cpp's name: transformers' model_type and class, as the family is usually published.
_NAMES = {
    "deepseek2": ("deepseek_v3", "DeepseekV3ForCausalLM"),
    "deepseek32": ("deepseek_v32", "DeepseekV32ForCausalLM"),
    "deepseek4": ("deepseek_v4", "DeepseekV4ForCausalLM"),
    "gemma": ("gemma", "GemmaForCausalLM"),
    "gemma2": ("gemma2", "Gemma2ForCausalLM"),
    "gemma3": ("gemma3_text", "Gemma3ForConditionalGeneration"),
    "gemma3n": ("gemma3n_text", "Gemma3nForConditionalGeneration"),
    "gemma4": ("gemma4_text", "Gemma4ForConditionalGeneration"),
    "glm-dsa": ("glm_moe_dsa", "GlmMoeDsaForCausalLM"),
    "glm4moe": ("glm4_moe", "Glm4MoeForCausalLM"),
    "glm5-next": ("glm5_next_text", "Glm5NextForConditionalGeneration"),
    "gpt-oss": ("gpt_oss", "GptOssForCausalLM"),
    "kimi-k3": ("kimi_linear", "KimiK3ForConditionalGeneration"),
    "kimi-linear": ("kimi_linear", "KimiLinearForCausalLM"),
    "laguna": ("laguna", "LagunaForCausalLM"),
    "lfm2": ("lfm2", "Lfm2ForCausalLM"),
    "llama": ("llama", "LlamaForCausalLM"),
    "mimo2": ("mimo_v2_flash", "MiMoV2FlashForCausalLM"),
    "minimax-m2": ("minimax_m2", "MiniMaxM2ForCausalLM"),
    "muse-glimmer": ("muse_glimmer_text", "MuseGlimmerForConditionalGeneration"),
    "muse-spark": ("muse_spark_text", "MuseSparkForConditionalGeneration"),
    "nemotron_h": ("nemotron_h", "NemotronHForCausalLM"),
    "nemotron_h_moe": ("nemotron_h", "NemotronHForCausalLM"),
    "qwen2": ("qwen2", "Qwen2ForCausalLM"),
    "qwen3": ("qwen3", "Qwen3ForCausalLM"),
    "qwen35": ("qwen3_5_text", "Qwen3_5ForConditionalGeneration"),
    "qwen35moe": ("qwen3_5_moe_text", "Qwen3_5MoeForConditionalGeneration"),
    "qwen3moe": ("qwen3_moe", "Qwen3MoeForCausalLM"),
    "qwen3next": ("qwen3_next", "Qwen3NextForCausalLM"),
    "qwen3vl": ("qwen3_vl_text", "Qwen3VLForConditionalGeneration"),
    "qwen3vlmoe": ("qwen3_vl_moe_text", "Qwen3VLMoeForConditionalGeneration"),
    "qwen4exp": ("qwen4_exp_text", "Qwen4ExpForConditionalGeneration"),
}
# The families that can be run, and their settings beyond the common ones.
_REBUILT: dict[str, Callable[[_Header, dict[str, Any]], dict[str, Any]]] = {
    "llama": _llama,
    "qwen2": _dense,
    "qwen3": _dense,
    "qwen3moe": _experts,
    "qwen3next": _hybrid,
    "qwen35": _hybrid,
    "qwen35moe": _hybrid,
    "gpt-oss": _gpt_oss,
    "gemma4": _gemma4,
}
