"""A GGUF target's header: its facts, and the config.json that it was converted from."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from dflash_forge.checkpoint.anatomy import FLOAT_DTYPES
from dflash_forge.checkpoint.gguf import read_gguf_part, read_hub_gguf_part
from dflash_forge.checkpoint.table import Checkpoint
from dflash_forge.config.gguf import SCALING_KEYS
from dflash_forge.config.kinds import COUNT, FLAG, IDS, NUMBER, TEXT, Kind
from dflash_forge.config.model import FULL, SLIDING
from dflash_forge.core import files, hub
from dflash_forge.core.findings import ForgeError
from dflash_forge.targets.config import is_drafter, read_target_config
from dflash_forge.targets.facts import TargetFacts, TokenFacts
from dflash_forge.targets.folder import Place, part_names
from dflash_forge.targets.quantization import UNQUANTIZED, Quantization

Config = dict[str, Any]

_TOKENS, _TOKEN_TYPES = "tokenizer.ggml.tokens", "tokenizer.ggml.token_type"
_CONTROL, _USER_DEFINED, _UNUSED = 3, 4, 5
_ROLES = {"bos": "bos", "eos": "eos", "pad": "padding", "unk": "unknown", "mask": "mask"}
_DEEPEST = 4096  # layers; a damaged count must not be turned into a list
_KINDS = {str: TEXT, int: COUNT, float: NUMBER, bool: FLAG}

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


def read_target_gguf(place: Place) -> Checkpoint:
    """Any part of a split file stands for all of them. The first holds the metadata."""
    names = part_names(place.name if isinstance(place, Path) else place.path)
    parts = [_read_part(place, name, len(names)) for name in names]
    first, tensors = parts[0], {key: each for part in parts for key, each in part.tensors.items()}
    count = first.metadata.get("split.count") or 1
    stated_tensors = first.metadata.get("split.tensors.count", len(tensors))
    if count != len(parts) or stated_tensors != len(tensors):
        raise ForgeError(
            "shard-missing",
            f"{first.source} is one of {count} parts, and the others were not all found beside it.",
            "Keep the parts of one split together, named as llama-gguf-split named them.",
        )
    size, paths = sum(part.size for part in parts), [path for part in parts for path in part.files]
    return replace(first, tensors=tensors, size=size, files=tuple(paths))


def _read_part(place: Place, name: str, count: int) -> Checkpoint:
    part = None
    if isinstance(place, hub.Repo):
        part = read_hub_gguf_part(place, name, (_TOKENS, _TOKEN_TYPES))
    elif files.occupied(place.with_name(name)):
        part = read_gguf_part(place.with_name(name), (_TOKENS, _TOKEN_TYPES))
    if part is not None:
        return part
    if count == 1:
        raise ForgeError("checkpoint-not-found", f"{place} has no file {name}.", "Check the name.")
    message = f"{place} is split into {count} parts, and {name} is missing."
    raise ForgeError("shard-missing", message, "Download that part into the same folder.")


class GgufHeader:
    """Any architecture gives its sizes, so that it gets the checks that its config would."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.metadata, self.tensors = checkpoint.metadata, checkpoint.tensors
        self.file = checkpoint.source
        self.architecture = str(self.metadata.get("general.architecture"))
        self._refuse_other_files()
        # The count in the file includes the blocks of a multi-token prediction head.
        depth = (self.get("block_count") or 0) - (self.get("nextn_predict_layers") or 0)
        self.depth = depth if depth <= _DEEPEST else 0
        values: Counter[str] = Counter()
        for tensor in self.tensors.values():
            values[tensor.dtype] += tensor.elements
        self.types = [name for name, _ in values.most_common()]

    def facts(self, name: str, origin: str) -> TargetFacts:
        facts = read_target_config(self.config(), self.file, name, origin)
        url = str(self.metadata.get("general.base_model.0.repo_url"))
        base = url.partition("https://huggingface.co/")[2] or None
        facts = replace(facts, tokens=self._tokens(), is_gguf=True, base_model=base)
        return self.quantization.added_to(facts)

    def config(self) -> Config:
        embedding = self.tensors.get("token_embd.weight")
        rows = embedding.shape if embedding else ()
        hidden, heads = self.get("embedding_length"), self.get("attention.head_count")
        ends = [token for token in map(self._token, ("eos", "eot", "eom")) if token is not None]
        model_type, model_class = _NAMES.get(self.architecture, (None, None))
        config = {
            "model_type": model_type,
            "architectures": model_class and [model_class],
            # A quantized file does not say what it was made from.
            "dtype": FLOAT_DTYPES.get(self.types[0]) if self.types else None,
            "num_nextn_predict_layers": self.get("nextn_predict_layers"),
            "hidden_size": hidden,
            "num_hidden_layers": self.depth,
            "vocab_size": rows[0] if rows else self.get("vocab_size"),
            "num_attention_heads": heads,
            "num_key_value_heads": self.get("attention.head_count_kv"),
            "head_dim": self.get("attention.key_length") or (hidden and heads and hidden // heads),
            "intermediate_size": self.get("feed_forward_length"),
            "num_experts": self.get("expert_count"),
            "num_experts_per_tok": self.get("expert_used_count"),
            "moe_intermediate_size": self.get("expert_feed_forward_length"),
            "rms_norm_eps": self.get("attention.layer_norm_rms_epsilon", NUMBER),
            "max_position_embeddings": self.get("context_length"),
            "final_logit_softcapping": self.get("final_logit_softcapping", NUMBER),
            "rope_parameters": self._rope(),
            "tie_word_embeddings": "output.weight" not in self.tensors,
            "bos_token_id": self._token("bos"),
            "eos_token_id": ends or None,
            "pad_token_id": self._token("padding"),
        }
        config |= _RUNNABLE.get(self.architecture, _other)(self, config)
        return _without_none(config)

    @cached_property
    def quantization(self) -> Quantization:
        blocks = [name for name in self.types if name not in FLOAT_DTYPES]
        if not blocks:
            return UNQUANTIZED
        from gguf import LlamaFileType

        # A recipe such as Q4_K_M mixes types. Where the file names none, the commonest stands in.
        stated = self.metadata.get("general.file_type")
        recipes = (each.name.partition("_")[2] for each in LlamaFileType if each == stated)
        name = next((each for each in recipes if each and each not in FLOAT_DTYPES), blocks[0])
        rotated = any(key.startswith("prism.hadamard") for key in self.metadata)
        obstacle = "it rotates activations as it runs (prism.hadamard)" if rotated else None
        return Quantization("gguf", f"GGUF {name}", obstacle)

    @property
    def obstacle(self) -> str | None:
        """Why `config` is not enough to build the model, if it is not."""
        is_mixtral = self.architecture == "llama" and self.get("expert_count")
        small_gemma = ("embedding_length_per_layer_input", "attention.shared_kv_layers")
        if self.architecture not in _RUNNABLE or is_mixtral or any(map(self.get, small_gemma)):
            return f"no model is rebuilt from GGUF files of this kind of {self.architecture}"
        return None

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

    def layers_with(self, tensor: str) -> list[bool]:
        return [f"blk.{layer}.{tensor}" in self.tensors for layer in range(self.depth)]

    def _refuse_other_files(self) -> None:
        if self.architecture.startswith(("dflash", "eagle")):
            raise is_drafter(f"{self.file} is a drafter, not a target.")
        kind = self.metadata.get("general.type", "model")
        if kind != "model" or self.architecture == "clip":
            raise ForgeError(
                "target-config-invalid",
                f"{self.file} is no language model: its general.type is {kind}.",
                "The target is the file that llama.cpp gets as -m, or an adapter's PEFT folder.",
            )

    def _token(self, role: str) -> Any:
        return self.metadata.get(f"tokenizer.ggml.{role}_token_id")

    def _tokens(self) -> TokenFacts | None:
        """The converter pads the vocabulary to the embedding's rows with unused tokens."""
        names, kinds = self.metadata.get(_TOKENS), self.metadata.get(_TOKEN_TYPES)
        if not (isinstance(names, list) and isinstance(kinds, list) and len(names) == len(kinds)):
            return None
        length = next((i + 1 for i in reversed(range(len(kinds))) if kinds[i] != _UNUSED), 0)
        marked = (_CONTROL, _USER_DEFINED, _UNUSED)
        added = {token: str(names[token]) for token in range(length) if kinds[token] in marked}
        ids = {role: self._token(key) for role, key in _ROLES.items()}
        template = str(self.metadata.get("tokenizer.chat_template", ""))
        return TokenFacts(
            length=length,
            added=added,
            plain=frozenset(token for token in added if kinds[token] == _USER_DEFINED),
            roles={role: token for role, token in ids.items() if isinstance(token, int)},
            in_template=frozenset(token for token, name in added.items() if name in template),
        )

    def _rope(self) -> Config:
        rope = {"rope_type": "default", "rope_theta": self.get("rope.freq_base", NUMBER)}
        if self.get("rope.scaling.type", TEXT) not in (None, "none"):
            for name, (key, kind) in SCALING_KEYS.items():
                rope[name] = self.get(f"rope.scaling.{key}", _KINDS[kind])
        return _without_none(rope)


def _without_none(settings: Config) -> Config:
    return {key: value for key, value in settings.items() if value is not None}


def _partial_rope(header: GgufHeader, config: Config) -> Config:
    rotated, rope = header.get("rope.dimension_count"), dict(config["rope_parameters"])
    if rotated and config["head_dim"]:
        rope["partial_rotary_factor"] = rotated / config["head_dim"]
    if sections := header.get("rope.dimension_sections", IDS):
        rope |= {"mrope_section": list(sections[:3]), "mrope_interleaved": True}
    return rope


def _dense(header: GgufHeader, config: Config) -> Config:
    return {
        "attention_bias": any(header.layers_with("attn_output.bias")),
        "mlp_bias": any(header.layers_with("ffn_up.bias")),
    }


def _llama(header: GgufHeader, config: Config) -> Config:
    if config["num_experts"]:  # llama.cpp files it under this name too
        return {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"]}
    rope = config["rope_parameters"] | _llama3_scaling(header, config["rope_parameters"])
    return _dense(header, config) | {"rope_parameters": rope}


def _llama3_scaling(header: GgufHeader, rope: Config) -> Config:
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


def _qwen3_moe(header: GgufHeader, config: Config) -> Config:
    return {"norm_topk_prob": True}  # as llama.cpp runs it


def _hybrid(header: GgufHeader, config: Config) -> Config:
    value_heads, inner = header.get("ssm.time_step_rank"), header.get("ssm.inner_size")
    recurrent = header.layers_with("ssm_a")
    return {
        "layer_types": ["linear_attention" if each else FULL for each in recurrent],
        "linear_conv_kernel_dim": header.get("ssm.conv_kernel"),
        "linear_key_head_dim": header.get("ssm.state_size"),
        "linear_num_key_heads": header.get("ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": inner and value_heads and inner // value_heads,
        "shared_expert_intermediate_size": header.get("expert_shared_feed_forward_length"),
        "norm_topk_prob": True,
        "rope_parameters": _partial_rope(header, config),
    }


def _gpt_oss(header: GgufHeader, config: Config) -> Config:
    return {
        "num_local_experts": config["num_experts"],
        "sliding_window": header.get("attention.sliding_window"),
        "layer_types": [FULL if layer % 2 else SLIDING for layer in range(header.depth)],
        "rope_parameters": {"truncate": False, **config["rope_parameters"]},
    }


def _gemma4(header: GgufHeader, config: Config) -> Config:
    slides = header.by_layer("attention.sliding_window_pattern")
    kinds = [SLIDING if each else FULL for each in slides]
    kv_heads = dict(zip(kinds, header.by_layer("attention.head_count_kv"), strict=False))
    full = config["rope_parameters"] | {"rope_type": "proportional", "partial_rotary_factor": 0.25}
    sliding = {"rope_type": "default", "rope_theta": header.get("rope.freq_base_swa", NUMBER)}
    return {
        "layer_types": kinds,
        "sliding_window": header.get("attention.sliding_window"),
        "head_dim": header.get("attention.key_length_swa"),
        "global_head_dim": header.get("attention.key_length"),
        "num_key_value_heads": kv_heads.get(SLIDING),
        "num_global_key_value_heads": kv_heads.get(FULL),
        "attention_k_eq_v": not all(header.layers_with("attn_v.weight")),
        "hidden_size_per_layer_input": 0,
        "num_kv_shared_layers": header.get("attention.shared_kv_layers"),
        "enable_moe_block": bool(config["num_experts"]),
        "top_k_experts": config["num_experts_per_tok"],
        "rope_parameters": {FULL: full, SLIDING: sliding},
    }


def _other(header: GgufHeader, config: Config) -> Config:
    """What the checks need of a family that is not run here, by the keys that all share."""
    kinds = []
    by_layer = map(header.by_layer, ("attention.sliding_window_pattern", "attention.head_count_kv"))
    for layer, (slides, kv_heads) in enumerate(zip(*by_layer, strict=False)):
        if f"blk.{layer}.ssm_a" in header.tensors:
            kinds.append("linear_attention")
        elif f"blk.{layer}.shortconv.conv.weight" in header.tensors:
            kinds.append("conv")
        elif kv_heads == 0:
            kinds.append("mlp")
        else:
            kinds.append(SLIDING if slides is True else FULL)
    window, latent = header.get("attention.sliding_window"), header.get("attention.kv_lora_rank")
    # Many files give a window and not its layers, which llama.cpp knows by the family.
    is_known = set(kinds) != {FULL} and (not window or SLIDING in kinds)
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


# The families that can be run, and their settings beyond the common ones.
_RUNNABLE: dict[str, Callable[[GgufHeader, Config], Config]] = {
    "llama": _llama,
    "qwen2": _dense,
    "qwen3": _dense,
    "qwen3moe": _qwen3_moe,
    "qwen3next": _hybrid,
    "qwen35": _hybrid,
    "qwen35moe": _hybrid,
    "gpt-oss": _gpt_oss,
    "gemma4": _gemma4,
}
