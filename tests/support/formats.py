"""Small targets wide enough to quantize, and comparisons of what is decoded with what was saved."""

from pathlib import Path

import torch
import transformers as hf

from dflash_forge.targets.load import load_target
from dflash_forge.targets.target import Target

# Made from `dense` and `hybrid` there by each format's own library; its README says how.
FORMATS = Path(__file__).parents[1] / "fixtures" / "formats"
TOKENS = torch.arange(3, 23)[None]

_SIZES = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_SHARED = {**_EXPERTS, "shared_expert_intermediate_size": 64}
_LINEAR = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 8,
}
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
_HYBRID = {**_SIZES, **_LINEAR, "rope_parameters": {**_ROPE, "mrope_section": [2, 1, 1]}}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 4, 4]}
_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "patch_size": 2}
_WINDOW = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
_GEMMA4 = {
    **_SIZES,
    **_WINDOW,
    "global_head_dim": 64,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 30.0,
    "tie_word_embeddings": True,
}
_ONE_TIED_LAYER = {"num_hidden_layers": 1, "tie_word_embeddings": True, "head_dim": 32}

CONFIGS = {
    "dense": lambda: hf.LlamaConfig(**_SIZES | _ONE_TIED_LAYER, rope_parameters=_LLAMA3),
    "hybrid": lambda: hf.Qwen3_5MoeConfig(
        text_config={**_HYBRID, **_SHARED},
        vision_config={**_VISION, "out_hidden_size": 64, "num_position_embeddings": 4},
        tie_word_embeddings=False,
    ),
    "qwen2": lambda: hf.Qwen2Config(**_SIZES | {"head_dim": 16}),
    "qwen3": lambda: hf.Qwen3Config(**_SIZES, rope_parameters={**_YARN, "rope_theta": 1e4}),
    "qwen3-moe": lambda: hf.Qwen3MoeConfig(**_SIZES, **_EXPERTS, norm_topk_prob=True),
    "qwen3-next": lambda: hf.Qwen3NextConfig(**_SIZES, **_LINEAR, **_SHARED, rope_parameters=_ROPE),
    "qwen3.5": lambda: hf.Qwen3_5TextConfig(**_HYBRID),
    "gpt-oss": lambda: hf.GptOssConfig(
        **_SIZES, **_WINDOW, num_local_experts=3, num_experts_per_tok=2
    ),
    "gemma4": lambda: hf.Gemma4TextConfig(**_GEMMA4),
    "gemma4-moe": lambda: hf.Gemma4TextConfig(
        **_GEMMA4, enable_moe_block=True, num_experts=3, top_k_experts=2, moe_intermediate_size=64
    ),
}
_SMALLEST = {**_SIZES, **_ONE_TIED_LAYER, "intermediate_size": 64, "head_dim": 16}
_SMALLEST |= {"layer_types": ["full_attention"], "num_experts_per_tok": 2}
_WITHOUT_GGUF = {
    "small-gemma4-moe": lambda: hf.Gemma4TextConfig(
        **_GEMMA4 | _SMALLEST | _EXPERTS | {"global_head_dim": 16},
        enable_moe_block=True,
        top_k_experts=2,
    ),
    "small-gpt-oss": lambda: hf.GptOssConfig(**_SMALLEST, num_local_experts=3),
    "qwen3-vl-moe": lambda: hf.Qwen3VLMoeConfig(
        text_config={**_SIZES, **_EXPERTS, "num_hidden_layers": 1, "rope_parameters": _MROPE},
        vision_config={**_VISION, "out_hidden_size": 64, "num_position_embeddings": 4},
        tie_word_embeddings=False,
    ),
}


def wide_target(family):
    """Every weight is random, norms and biases too, so that any mix-up shows."""
    torch.manual_seed(0)
    config = (CONFIGS | _WITHOUT_GGUF)[family]()
    is_wrapper = hasattr(config, "vision_config")
    auto = hf.AutoModelForImageTextToText if is_wrapper else hf.AutoModelForCausalLM
    model = auto.from_config(config).eval().requires_grad_(False)
    for weight in model.parameters():
        weight.add_(torch.randn_like(weight) * 0.1)
    return model


def target_at(source):
    return Target(load_target(source))


def logits_of(source, tokens=TOKENS, *, lazy=False):
    weights = target_at(source).weights
    model = weights.empty_model(torch.float32)
    with weights.loaded(model, model, "cpu", lazy=lazy):
        return model(tokens).logits


def worst_error(source, reference):
    """The largest relative error of any weight."""
    ours, theirs = target_at(source).weights, target_at(reference).weights
    pairs = ((ours.read(n, torch.float32), theirs.read(n, torch.float32)) for n in theirs.for_text)
    return max(float((decoded - true).norm() / true.norm()) for decoded, true in pairs)
