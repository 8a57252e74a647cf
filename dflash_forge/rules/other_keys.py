"""The keys of a config that are not in the table of fields: harmless, acted on, or unknown."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from dflash_forge.config.bounds import ROPE_PARAMETERS
from dflash_forge.config.field import NESTED
from dflash_forge.config.model import StatedConfig
from dflash_forge.config.provenance import NOTE_KEY
from dflash_forge.config.speculators import LAYERS

# fmt: off
# They say how the drafter was trained or saved, or repeat a field or a tensor.
_HARMLESS = {
    NOTE_KEY, "architectures", "model_type", "auto_map", "transformers_version",
    "speculators_config", "speculators_version", "quantization", "name_or_path",
    "attention_dropout", "initializer_range", "max_window_layers", "tie_word_embeddings",
    "use_cache", "pretraining_tp", "return_dict", "output_attentions", "output_hidden_states",
    "chunk_size_feed_forward", "is_encoder_decoder", "id2label", "label2id", "problem_type",
    "loss_decay_gamma", "num_anchors", "max_anchors", "target_num_hidden_layers",
    "backbone_rotary_base", "initial_context_length", "has_embed_tokens", "has_lm_head",
    "mask_token", "mrope_section", "mrope_interleaved",
}
_HARMLESS_VALUES = {"mlp_bias": False, "num_experts": 0, "attention_mode": "gqa", "logit_scale": 1,
                    "use_aux_hidden_state": True, "use_gemma_norm": False, "use_hc": False}
# fmt: on


@dataclass(frozen=True)
class KeyUse:
    engine: str
    does: str  # continues a sentence that starts with the engine's name
    reshapes: bool = False  # the tensors are not those of DFlash


def _each(engine: str, does: str, *paths: str, reshapes: bool = False) -> dict[str, KeyUse]:
    return dict.fromkeys(paths, KeyUse(engine, does, reshapes))


def _nested(*keys: str) -> tuple[str, ...]:
    return tuple(f"{NESTED}.{key}" for key in keys)


# From qwen3_dflash.py, eagle3_utils.py and spec_decode/utils.py in vLLM 0.35.0, and from
# models/dflash.py and dflash_utils.py in SGLang 1.0.1.
# fmt: off
KEY_USES = {
    **_each("vllm", "multiplies the draft logits by it", "logit_scale"),
    **_each("vllm", "leaves out fc and the taps if it is false",
            "use_aux_hidden_state", *_nested("use_aux_hidden_state")),
    **_each("vllm", "takes it for more keys of dflash_config", "eagle_config"),
    **_each("vllm", "takes it for the taps plus one, if no other key names them",
            *_nested("layer_ids")),
    **_each("vllm", "prefers it to a target_layer_ids at the top level", "dspark_target_layer_ids"),
    **_each("vllm", "takes it for the mask, if no other key names one",
            "dspark_noise_token_id", "pard_token", "ptd_token_id"),
    **_each("vllm", "leaves RoPE out of some layers of a DFlash 2 drafter by it", "no_rope_layers"),
    **_each("sglang", "adds one to the weight of every norm", "use_gemma_norm"),
    **_each("sglang", "shapes the swigluoai activation with it", "swiglu_alpha", "swiglu_limit"),
    **_each("sglang", "builds latent attention (MLA) from it",
            *_nested("attention_mode", "attention_modes"), "q_lora_rank", "kv_lora_rank",
            "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim", "rope_interleave", reshapes=True),
    **_each("sglang", "builds layers with hyper-connections from it",
            *_nested("use_hc", "hc_count", "hc_lowrank", "hc_per_branch_norm", "use_final_hc_mixer",
                     "use_attn_output_gate", "zero_centered_gamma", "clip_attn_output",
                     "clip_mlp_output"), reshapes=True),
    **_each("sglang", "adds a residual from an MTP head to DFlash 2",
            *_nested("mtp_t1_residual", "mtp_t1_residual_type", "mtp_t1_residual_rank",
                     "mtp_t1_residual_eps", "mtp_t1_residual_norm_zero_centered_gamma")),
}
# fmt: on


def meaningful_keys(spec: StatedConfig) -> dict[str, Any]:
    """By dotted path, the keys that no field explains and that are not known to be harmless."""
    extras = dict(spec.extras)
    for section, prefix in (
        *((LAYERS, ""), (NESTED, f"{NESTED}.")),
        *(("rope_parameters", "rope_parameters."), ("gguf", "")),
    ):
        if isinstance(extras.get(section), dict):
            extras |= {prefix + key: value for key, value in extras.pop(section).items()}
    scaling = spec.rope_scaling or {}
    extras |= {f"rope_scaling.{key}": scaling[key] for key in scaling if key not in ROPE_PARAMETERS}
    neutral = _HARMLESS_VALUES | {
        "v_head_dim": spec.head_dim,
        "projector_type": spec.variant_keys.projector_type,
    }
    return {
        path: value
        for path, value in extras.items()
        if (key := path.rpartition(".")[2]) not in _HARMLESS
        and not key.startswith("_")
        and value not in (None, neutral.get(key))
    }
