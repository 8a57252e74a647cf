"""What llama.cpp's converter does to the tensors of one layer, undone."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dflash_forge.targets.formats.rearranged import GateAndUp, Joined, Rearranged, Transposed
from dflash_forge.targets.formats.weight import Weight

Layer = dict[str, Weight]  # by the name that follows "blk.N."
Step = Callable[[Layer, Any], None]  # changes the layer, given the model's config


def steps_for(model_type: str) -> tuple[Step, ...]:
    return (_split_fused, *_STEPS.get(model_type, (_join_experts,)))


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


def shift_norms(weights: dict[str, Weight], config: Any) -> None:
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
        joined = Joined(layer.pop("attn_qkv.weight"), layer.pop("attn_gate.weight"))
        pieces = torch.arange(2 * keys + 2 * values).split([keys, keys, values, values])
        rows = torch.cat([piece.view(heads, -1) for piece in pieces], dim=1).flatten()
        layer["ssm_in.weight"] = Rearranged(joined, rows)


_HYBRID = (_join_experts, shift_norms, _log_of_decay)
_STEPS: dict[str, tuple[Step, ...]] = {
    "llama": (_unpair_rotary_rows,),
    "gpt_oss": (_gpt_oss_experts,),
    "qwen3_next": (*_HYBRID, _interleave_by_key_head),
    "qwen3_5_text": (*_HYBRID, _group_value_heads),
    "qwen3_5_moe_text": (*_HYBRID, _group_value_heads),
}
