"""A GGUF target's tensors under transformers' names, with what the converter did to them undone."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

import torch

from dflash_forge.checkpoint.table import Tensor as Stored
from dflash_forge.targets.formats.gguf_blocks import gguf_numbers
from dflash_forge.targets.formats.gguf_layers import Layer, shift_norms, steps_for
from dflash_forge.targets.formats.numbers import scalar
from dflash_forge.targets.formats.rearranged import Rearranged
from dflash_forge.targets.formats.scaled import Scaled
from dflash_forge.targets.formats.weight import Weight

_MODEL = {
    "token_embd.weight": "model.embed_tokens.weight",
    "output_norm.weight": "model.norm.weight",
    "output.weight": "lm_head.weight",
}
# By a tensor's whole name, or else by its name without ".weight" or ".bias".
_LAYER = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")},
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ffn_gate_up_exps.weight": "mlp.experts.gate_up_proj",
    "ffn_down_exps.weight": "mlp.experts.down_proj",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_in": "linear_attn.in_proj_qkvz",
    "ssm_ba": "linear_attn.in_proj_ba",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}
_OWN_NAMES = {
    "gpt_oss": {
        "attn_sinks.weight": "self_attn.sinks",
        "ffn_gate_inp": "mlp.router",
        "ffn_gate_up_exps.bias": "mlp.experts.gate_up_proj_bias",
        "ffn_down_exps.bias": "mlp.experts.down_proj_bias",
    },
    "gemma4_text": {
        "ffn_norm": "pre_feedforward_layernorm",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        **{f"post_ffw_norm{n}": f"post_feedforward_layernorm{n}" for n in ("", "_1", "_2")},
        "layer_output_scale.weight": "layer_scalar",
        "ffn_gate_inp": "router.proj",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
        "ffn_gate_up_exps.weight": "experts.gate_up_proj",
        "ffn_down_exps.weight": "experts.down_proj",
    },
}
_BLOCK = re.compile(r"blk\.([0-9]+)\.(.+)")


def gguf_weights(tensors: Iterable[Stored], config: Any) -> dict[str, Weight]:
    """Blocks past the model's depth, which hold a multi-token prediction head, are left out."""
    names = _LAYER | _OWN_NAMES.get(config.model_type, {})
    stored = {tensor.stored_name: tensor for tensor in tensors}
    layers: list[Layer] = [{} for _ in range(config.num_hidden_layers)]
    weights: dict[str, Weight] = {}
    for name, weight in _with_scales(stored, names).items():
        if not (block := _BLOCK.fullmatch(name)):
            weights[_MODEL.get(name, name)] = weight
        elif int(block[1]) < len(layers):
            layers[int(block[1])][block[2]] = weight
    steps = steps_for(config.model_type)
    if shift_norms in steps:  # the final norm too
        shift_norms(weights, config)
    for index, layer in enumerate(layers):
        for step in steps:
            step(layer, config)
        for name, weight in layer.items():
            module, _, kind = name.rpartition(".")
            own = names.get(name) or f"{names.get(module, module)}.{kind}"
            weights[f"model.layers.{index}.{own}"] = weight
    _scale_rope(weights, config)
    return weights


def _with_scales(stored: dict[str, Stored], names: dict[str, str]) -> dict[str, Weight]:
    """FP8 and NVFP4 tensors come with one more scale, for the tensor or for each expert."""
    weights = {name: gguf_numbers(tensor) for name, tensor in stored.items()}
    for name, tensor in stored.items():
        scaled = name.removesuffix(".scale") + ".weight"
        is_own_tensor = _BLOCK.sub(r"\2", name) in names
        if name.endswith(".scale") and scaled in weights and not is_own_tensor:
            values = weights[scaled]
            weights[scaled] = Scaled(values, scalar(tensor, len(values.shape)))
            del weights[name]
    return weights


def _scale_rope(weights: dict[str, Weight], config: Any) -> None:
    """Llama 3's RoPE scaling is stored as a divisor for each frequency, and in no key."""
    divisors = weights.pop("rope_freqs.weight", None)
    if divisors and "rope_theta" in config.rope_parameters:  # Gemma 4's is in its rope_type
        steps = torch.arange(0, config.head_dim, 2) / config.head_dim
        plain = config.rope_parameters["rope_theta"] ** -steps
        frequencies = Rearranged(divisors, change=lambda stored: plain.to(stored.device) / stored)
        weights["model.rotary_emb.inv_freq"] = frequencies
