"""Tensor names in a llama.cpp drafter, and the z-lab names that they stand for."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

FORK_ARCHITECTURE = "dflash-draft"  # some forks put the target's family before it

_MODULES = {
    "fc": "fc",
    "hidden_norm": "enc.output_norm",
    "norm": "output_norm",
    "embed_tokens": "token_embd",
    "lm_head": "output",
    "candidate_selector.hidden_projection": "selector_hidden",
    "markov_head.markov_w1": "markov_w1",
    "markov_head.markov_w2": "markov_w2",
    "confidence_head.proj": "conf_proj",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "attention_conv.kernel_projection": "attn_conv_proj",
    "mlp_conv.kernel_projection": "ffn_conv_proj",
}
_TO_GGUF = {
    **{
        f"{ours}.{kind}": f"{theirs}.{kind}"
        for ours, theirs in _MODULES.items()
        for kind in ("weight", "bias")
    },
    "d2t": "d2t",
    "candidate_selector.predecessor_codebook": "selector_predecessor.weight",
    "candidate_selector.successor_codebook": "selector_successor.weight",
    "self_attn.attention_sink_bias": "attn_sinks.weight",
    "attention_conv.base_kernel": "attn_conv_base",
    "mlp_conv.base_kernel": "ffn_conv_base",
}
_ALIASES = {
    "encoder.fc.weight": "fc.weight",
    "encoder.output_norm_enc.weight": "hidden_norm.weight",
}
_FROM_GGUF = {theirs: ours for ours, theirs in _TO_GGUF.items()}
_FROM_GGUF["attn_norm_2.weight"] = "hidden_norm.weight"  # marks an EAGLE-3 layer
_FROM_GGUF |= {  # the forks' names
    "dflash_fc.weight": "fc.weight",
    "dflash.fc.weight": "fc.weight",
    "dflash_hidden_norm.weight": "hidden_norm.weight",
    "dflash.hidden_norm.weight": "hidden_norm.weight",
    "post_attention_norm.weight": "post_attention_layernorm.weight",
}


def is_fork_layout(metadata: Mapping[str, Any]) -> bool:
    return str(metadata.get("general.architecture")).endswith(FORK_ARCHITECTURE)


def gguf_name(name: str) -> str | None:
    """llama.cpp's name for a z-lab tensor; None if it has no place for it."""
    return _translate(_ALIASES.get(name, name), _TO_GGUF, "layers", "blk")


def zlab_name(name: str) -> str:
    """z-lab's name for a GGUF tensor; an unknown one keeps its own."""
    return _translate(name, _FROM_GGUF, "blk", "layers") or name


def _translate(name: str, table: dict[str, str], old_layers: str, new_layers: str) -> str | None:
    layer = re.fullmatch(rf"{old_layers}\.([0-9]+)\.(.+)", name)
    if layer is None:
        return table.get(name)
    return f"{new_layers}.{layer[1]}.{table[layer[2]]}" if layer[2] in table else None
