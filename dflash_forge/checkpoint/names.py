"""Tensor names: z-lab's are the usual ones, and wrappers, trainers and llama.cpp have others."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from dflash_forge.checkpoint.table import MODELOPT_MODULE, Tensor
from dflash_forge.core.findings import ForgeError

FORK_ARCHITECTURE = "dflash-draft"  # some forks put the target's family before it

_WRAPPERS = re.compile(r"(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_PREFIXES = re.compile(r"^(?:(?:module|model|draft_model|drafter|draft)\.)+")
_HELD_DRAFTER = re.compile(r"(?<![^.])(?:dflash_module|draft_model)\.")
_LAYER = re.compile(r"(?<![^.])(?:layers|blocks|blk|h|experts)\.[0-9]{1,9}\.")
_HEADS_WRAPPER = "logit_head."  # in early DSpark and Domino checkpoints of SpecForge
# TorchSpec's names, which its own exporter changes in the same way.
_TRAINER_NAMES = {"context_proj": "fc", "context_norm": "hidden_norm", "final_norm": "norm"}
# ModelOpt keeps the parts of DSpark's heads at the top.
_FLAT_HEAD_NAMES = {
    **{n: f"markov_head.{n}" for n in ("markov_w1", "markov_w2", "gate_proj", "joint_proj")},
    "confidence_proj": "confidence_head.proj",
}
_GGUF_MODULES = {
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
        for ours, theirs in _GGUF_MODULES.items()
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


def by_normal_name(tensors: Sequence[Tensor], origin: str) -> dict[str, Tensor]:
    names = _with_target_marked([_WRAPPERS.sub("", tensor.stored_name) for tensor in tensors])
    names = [_PREFIXES.sub("", name) for name in names]
    prefix = _drafter_prefix(names)
    names = [name.removeprefix(prefix).removeprefix(_HEADS_WRAPPER) for name in names]
    names = _without_trainer_names(names)
    table: dict[str, Tensor] = {}
    for name, tensor in zip(names, tensors, strict=True):
        # z-lab's class holds the codebooks as embeddings, so saving it adds `.weight`.
        name = name.replace("_codebook.weight", "_codebook")
        if name in table:
            raise ForgeError(
                "tensor-contradiction",
                f"{origin} holds {name} twice, "
                f"as {table[name].stored_name} and {tensor.stored_name}.",
                "Save the drafter's own weights alone, once.",
            )
        table[name] = tensor
    return table


def trainer_names(tensors: dict[str, Tensor]) -> dict[str, str]:
    """The modules that are stored under a trainer's name, with the name that engines expect."""
    changed = {n: t.stored_name for n, t in tensors.items() if f".{n}" not in f".{t.stored_name}"}
    return {
        theirs: ours
        for theirs, ours in (_TRAINER_NAMES | _FLAT_HEAD_NAMES).items()
        if any(n.startswith(f"{ours}.") and f"{theirs}." in old for n, old in changed.items())
    }


def _with_target_marked(names: list[str]) -> list[str]:
    """ModelOpt, among others, saves the drafter as one module beside the whole target."""
    outside = {name for name in names if not _HELD_DRAFTER.search(name)}
    # Trained offline, ModelOpt's target has lost its layers.
    is_target = any(map(_LAYER.search, outside)) or any(MODELOPT_MODULE in n for n in names)
    if len(outside) in (0, len(names)) or not is_target:
        return names
    return [f"target.{n}" if n in outside else _HELD_DRAFTER.split(n)[-1] for n in names]


def _without_trainer_names(names: list[str]) -> list[str]:
    parts = [name.partition(".") for name in names]
    modules = {module for module, _, _ in parts}
    usual: dict[str, str] = {}
    if "context_proj" in modules and not modules & set(_TRAINER_NAMES.values()):
        usual |= _TRAINER_NAMES
    if "markov_w1" in modules:
        usual |= _FLAT_HEAD_NAMES
    return [usual.get(module, module) + dot + rest for module, dot, rest in parts]


def _drafter_prefix(names: list[str]) -> str:
    """Any other prefix, found by what stands before the drafter's `fc` and `hidden_norm`."""
    norms = {
        n.removesuffix("hidden_norm.weight") for n in names if n.endswith("hidden_norm.weight")
    }
    prefixes = {name.rpartition("fc.")[0] for name in names if "fc." in name} & norms
    return prefixes.pop() if len(prefixes) == 1 else ""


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
