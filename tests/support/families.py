"""A tiny config for each family of targets that a drafter was published for."""

import torch
import transformers as hf

from tests.support.targets import HYBRID, SIZES, SLIDING

_PICKED = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_QWEN_MOE = {**_PICKED, "num_experts": 4, "shared_expert_intermediate_size": 16}
_ROUTED = {**_PICKED, "n_routed_experts": 4, "n_group": 1, "topk_group": 1}
_LATENT = {
    "num_key_value_heads": 4, "q_lora_rank": 16, "kv_lora_rank": 16, "head_dim": 8,
    "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16,
}  # fmt: skip
_INDEXER = {"index_topk": 8, "index_head_dim": 16, "index_n_heads": 32}  # few would tie
_QWEN_INDEXER = {
    "indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 8,
    "indexer_compress_ratio": 2, "hc_lowrank": 8,
}  # fmt: skip
_DELTA = {"layer_types": HYBRID["layer_types"], "linear_head_dim": 8, "linear_num_heads": 2}
_UNROTATED = {"qk_rope_head_dim": 0, "head_dim": 0, "linear_head_dim": 8, "index_kpool": 2}
_GEMMA4 = {
    **SLIDING,
    "global_head_dim": 32,
    "pad_token_id": 0,
    "vocab_size_per_layer_input": SIZES["vocab_size"],
    "hidden_size_per_layer_input": 0,
}
_GEMMA4_31B = {**_GEMMA4, "attention_k_eq_v": True, "num_global_key_value_heads": 1}

# A name, transformers' model_type, and what that needs beyond the usual sizes.
PUBLISHED = {
    "Qwen2.5": ("qwen2", {}),
    "Qwen3": ("qwen3", {}),
    "Qwen3-Coder": ("qwen3_moe", _QWEN_MOE),
    "Qwen3-Coder-Next": ("qwen3_next", {**HYBRID, **_QWEN_MOE, "rope_parameters": None}),
    "Qwen3.5": ("qwen3_5_text", HYBRID),
    "Qwen3.5-A3B": ("qwen3_5_moe_text", {**HYBRID, **_QWEN_MOE}),
    "Llama-3.1": ("llama", {}),
    "gpt-oss": ("gpt_oss", {**SLIDING, "num_local_experts": 4, "num_experts_per_tok": 2}),
    "gemma-4-31B": ("gemma4_text", _GEMMA4_31B),
    "gemma-4-26B-A4B": (
        "gemma4_text",
        {**_GEMMA4_31B, **_QWEN_MOE, "enable_moe_block": True, "top_k_experts": 2},
    ),
    "gemma-4-E2B": (
        "gemma4_text",
        {**_GEMMA4, "hidden_size_per_layer_input": 8, "num_kv_shared_layers": 2},
    ),
    "Kimi-K2.5": ("deepseek_v3", {**_LATENT, **_ROUTED, "first_k_dense_replace": 1}),
    "Kimi-K3": ("kimi_linear", {**_LATENT, **_QWEN_MOE, **_DELTA, "num_experts_per_token": 2}),
    "GLM-5": ("glm_moe_dsa", {**_LATENT, **_ROUTED, **_INDEXER, "first_k_dense_replace": 1}),
    "GLM-5.3-Flash": ("glm5_next_text", {**_LATENT, **_ROUTED, **_INDEXER, **_UNROTATED}),
    "Qwen3.8-Flash-Next": ("qwen4_exp_text", {**HYBRID, **_QWEN_MOE, **_QWEN_INDEXER}),
    "MiniMax-M2": ("minimax_m2", {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "MiMo-V2": ("mimo_v2_flash", {**SLIDING, **_ROUTED, "v_head_dim": 16, "head_dim": 24}),
    "LongCat-Flash": (
        "longcat_flash",
        {**_LATENT, "num_layers": 4, "num_hidden_layers": 8, "n_routed_experts": 4,
         "zero_expert_num": 2, "moe_topk": 2, "expert_ffn_hidden_size": 16, "ffn_hidden_size": 48},
    ),
    "Laguna": ("laguna", {**SLIDING, **_QWEN_MOE}),
    "LFM2.5": ("lfm2", {"layer_types": ["conv", "full_attention"] * 2}),
    "Muse-Glimmer": ("muse_glimmer_text", SLIDING),
    "Muse-Spark": (
        "muse_spark_text", {**SLIDING, **_PICKED, "num_local_experts": 4, "moe_hidden_size": 16}
    ),
}  # fmt: skip
# As they are published: inside a multimodal model, here with a tiny vision tower or none.
_TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
_QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
_MUSE = {"vision_config": _TOWER, "out_hidden_size": 64, "projector_hidden_size": 16}
_WRAPPERS = {
    "qwen3_5_text": ("qwen3_5", {"vision_config": _QWEN_TOWER}),
    "qwen3_5_moe_text": ("qwen3_5_moe", {"vision_config": _QWEN_TOWER}),
    "gemma4_text": ("gemma4", {}),
    "deepseek_v3": ("kimi_k25", {"vision_config": _TOWER, "projection_hidden_size": 16}),
    "glm5_next_text": (
        "glm5_next",
        {
            "vision_config": _QWEN_TOWER
            | {"out_hidden_size": 32, "projection_intermediate_size": 16}
        },
    ),
    "muse_glimmer_text": ("muse_glimmer", _MUSE),
    "muse_spark_text": (
        "muse_spark",
        _MUSE | {"audio_config": {"hidden_sizes": [8] * 4, "out_hidden_size": 32}},
    ),
}


def random_model(name):
    model_type, settings = PUBLISHED[name]
    torch.manual_seed(0)
    text = hf.AutoConfig.for_model(model_type, **SIZES | settings)
    if model_type not in _WRAPPERS:
        return hf.AutoModelForCausalLM.from_config(text).eval()
    wrapper, more = _WRAPPERS[model_type]
    config = hf.AutoConfig.for_model(wrapper, text_config=text, tie_word_embeddings=False, **more)
    return hf.AutoModelForImageTextToText.from_config(config).eval()
