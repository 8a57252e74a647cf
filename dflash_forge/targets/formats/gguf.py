"""A GGUF target's tensors under transformers' names, with what the converter did to them undone."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import Any

import gguf
import torch
from torch import Tensor
from transformers.integrations.gguf import dequant

from dflash_forge.checkpoint.table import Tensor as Stored
from dflash_forge.checkpoint.values import can_decode
from dflash_forge.targets.formats.weight import (
    GateAndUp,
    LayoutError,
    Plain,
    Rearranged,
    Scaled,
    Transposed,
    Weight,
    scalar,
    unpack,
)
from dflash_forge.targets.tensors import FLOATS, Reader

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

# The gguf package lacks these. A block is a float16 scale, then 16 bytes of codes of this width.
_LOW_BITS = {"Q1_0": 1, "Q2_0": 2}

Layer = dict[str, Weight]  # by the name that follows "blk.N."
Step = Callable[[Layer, Any], None]  # changes the layer, given the model's config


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
    steps = (_split_fused, *_STEPS.get(config.model_type, (_join_experts,)))
    if _shift_norms in steps:  # the final norm too
        _shift_norms(weights, config)
    for index, layer in enumerate(layers):
        try:
            for step in steps:
                step(layer, config)
        except (AttributeError, LookupError, RuntimeError, ValueError):
            raise LayoutError(f"the tensors of blk.{index} do not fit its metadata") from None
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


class _Blocks(Weight):
    """transformers decodes the common types on any device; the gguf package the rest, on a CPU."""

    def decode(self, reader: Reader, rows: Tensor) -> Tensor:
        stored = self.parts[0]
        octets = reader.rows(stored, rows)
        if bits := _LOW_BITS.get(stored.dtype):
            values = _low_bits(octets.view(-1, 18), bits)
        elif (kind := gguf.GGMLQuantizationType[stored.dtype]) in dequant.GGML_BLOCK:
            values = dequant.dequantize(octets.flatten(), int(kind))
        else:
            values = torch.from_numpy(gguf.dequantize(octets.cpu().numpy(), kind))
        return values.to(reader.device).view(len(rows), *self.shape[1:])


def _low_bits(blocks: Tensor, bits: int) -> Tensor:
    codes, scales = unpack(blocks[:, 2:], bits).float(), blocks[:, :2].view(torch.float16)
    return ((2 * codes if bits == 1 else codes) - 1) * scales


def gguf_numbers(stored: Stored) -> Weight:
    if stored.dtype in (*FLOATS, "F8_E4M3"):
        return Plain(stored)
    is_integer = stored.dtype in ("I8", "I16", "I32", "I64")
    if is_integer or not (stored.dtype in _LOW_BITS or can_decode(stored.dtype)):
        cause = f"the gguf package cannot decode {stored.stored_name}, of type {stored.dtype}"
        raise LayoutError(cause)
    return _Blocks(stored.shape, stored)


class _Joined(Weight):
    """The rows of one matrix, then those of another."""

    def __init__(self, first: Weight, second: Weight) -> None:
        self.first, self.second = first, second
        super().__init__((first.shape[0] + second.shape[0], *first.shape[1:]), first, second)

    def decode(self, reader: Reader, rows: Tensor) -> Tensor:
        count = self.first.shape[0]
        first = self.first.decode(reader, rows.clamp(max=count - 1))
        second = self.second.decode(reader, (rows - count).clamp(min=0))
        return torch.where(rows[:, None] < count, first, second)


def _split_fused(layer: Layer, config: Any) -> None:
    """The converter may join projections that share an input."""

    def split(fused: str, kind: str, **sizes: int) -> None:
        if (weight := layer.get(f"{fused}.{kind}")) and weight.shape[0] == sum(sizes.values()):
            del layer[f"{fused}.{kind}"]
            pieces = torch.arange(weight.shape[0]).split(list(sizes.values()))
            for name, rows in zip(sizes, pieces, strict=True):
                layer[f"{name}.{kind}"] = Rearranged(weight, rows)

    if "ssm_a" in layer:
        keys = config.linear_num_key_heads * config.linear_key_head_dim
        heads = config.linear_num_value_heads
        values = heads * config.linear_value_head_dim
        split("attn_qkv_gate", "weight", attn_qkv=2 * keys + values, attn_gate=values)
        split("ssm_beta_alpha", "weight", ssm_beta=heads, ssm_alpha=heads)
    elif fused := layer.get("attn_qkv.weight"):
        keys = config.num_key_value_heads * config.head_dim
        for kind in ("weight", "bias"):
            split("attn_qkv", kind, attn_q=fused.shape[0] - 2 * keys, attn_k=keys, attn_v=keys)


def _join_experts(layer: Layer, config: Any, *, interleaved: bool = False) -> None:
    for kind in ("weight", "bias"):
        if f"ffn_gate_exps.{kind}" in layer and f"ffn_up_exps.{kind}" in layer:
            gate, up = layer.pop(f"ffn_gate_exps.{kind}"), layer.pop(f"ffn_up_exps.{kind}")
            layer[f"ffn_gate_up_exps.{kind}"] = GateAndUp(gate, up, interleaved=interleaved)


def _gpt_oss_experts(layer: Layer, config: Any) -> None:
    _join_experts(layer, config, interleaved=True)
    for name in layer.keys() & {"ffn_gate_up_exps.weight", "ffn_down_exps.weight"}:
        layer[name] = Transposed(layer[name])


def _unpair_rotary_rows(layer: Layer, config: Any) -> None:
    """llama.cpp rotates neighbouring pairs of a Llama head; transformers its two halves."""
    for name in [name for name in layer if name.startswith(("attn_q.", "attn_k."))]:
        rows = torch.arange(layer[name].shape[0]).view(-1, config.head_dim // 2, 2)
        layer[name] = Rearranged(layer[name], rows.mT.flatten())


def _shift_norms(weights: dict[str, Weight], config: Any) -> None:
    """These models' norms multiply by one plus their weight, and the file holds that sum."""
    for name, weight in weights.items():
        if name.endswith("norm.weight") and name != "ssm_norm.weight":
            weights[name] = Rearranged(weight, change=lambda stored: stored - 1)


def _log_of_decay(layer: Layer, config: Any) -> None:
    if "ssm_a" in layer:
        layer["ssm_a"] = Rearranged(layer["ssm_a"], change=lambda stored: (-stored).log())


def _group_value_heads(layer: Layer, config: Any) -> None:
    """The file deals the value heads out to the key heads in turn; transformers groups them."""
    keys, heads = config.linear_num_key_heads, config.linear_num_value_heads

    def order(width: int, after: int = 0) -> Tensor:
        dealt = torch.arange(heads * width).view(-1, keys, width)
        return torch.cat([torch.arange(after), after + dealt.transpose(0, 1).flatten()])

    values = order(config.linear_value_head_dim)
    mixed = order(config.linear_value_head_dim, after=2 * keys * config.linear_key_head_dim)
    orders = {
        **dict.fromkeys(("ssm_a", "ssm_dt.bias", "ssm_alpha.weight", "ssm_beta.weight"), order(1)),
        **dict.fromkeys(("attn_qkv.weight", "ssm_conv1d.weight"), mixed),
        "attn_gate.weight": values,
    }
    if "ssm_a" in layer:
        for name in layer.keys() & orders.keys():
            layer[name] = Rearranged(layer[name], orders[name])
        layer["ssm_out.weight"] = Rearranged(layer["ssm_out.weight"], columns=values)


def _interleave_by_key_head(layer: Layer, config: Any) -> None:
    """Qwen3-Next holds each key head's query, key, values and gates together."""
    if "attn_gate.weight" in layer:
        heads = config.linear_num_key_heads
        keys = heads * config.linear_key_head_dim
        values = config.linear_num_value_heads * config.linear_value_head_dim
        joined = _Joined(layer.pop("attn_qkv.weight"), layer.pop("attn_gate.weight"))
        pieces = torch.arange(2 * keys + 2 * values).split([keys, keys, values, values])
        rows = torch.cat([piece.view(heads, -1) for piece in pieces], dim=1).flatten()
        layer["ssm_in.weight"] = Rearranged(joined, rows)


_HYBRID = (_join_experts, _shift_norms, _log_of_decay)
_STEPS: dict[str, tuple[Step, ...]] = {
    "llama": (_unpair_rotary_rows,),
    "gpt_oss": (_gpt_oss_experts,),
    "qwen3_next": (*_HYBRID, _interleave_by_key_head),
    "qwen3_5_text": (*_HYBRID, _group_value_heads),
    "qwen3_5_moe_text": (*_HYBRID, _group_value_heads),
}
