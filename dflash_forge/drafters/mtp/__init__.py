"""A target's own multi-token prediction head, with tensors and config taken from the target's."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from dflash_forge.checkpoint.table import Checkpoint, Tensor
from dflash_forge.config.kinds import COUNT
from dflash_forge.config.model import FULL, resolve
from dflash_forge.core.findings import ForgeError
from dflash_forge.drafters.drafter import ConfigFile
from dflash_forge.drafters.registry import TABLE
from dflash_forge.drafters.variant import USUAL_STEPS, Prepared
from dflash_forge.targets.facts import TargetFacts

_FAMILIES = ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_next")
_EXPERT_KEYS = ("num_experts", "num_experts_per_tok", "moe_intermediate_size")
_EXPERTS = "layers.0.mlp.experts"


def no_head(checkpoint: Checkpoint) -> ForgeError:
    return ForgeError(
        "tensor-missing",
        f"{checkpoint.source} has no tensors named mtp.*, so it has no MTP head that can run.",
        "Use a safetensors copy of the target that keeps its head; quantizers often drop it.",
    )


def prepare(checkpoint: Checkpoint, file: ConfigFile, target: TargetFacts) -> Prepared:
    """`checkpoint` holds tensors named `mtp.*`, and `file` is the target's config."""
    own = {n.removeprefix("mtp."): t for n, t in checkpoint.tensors.items() if n.startswith("mtp.")}
    text, origin = file.raw.get("text_config") or file.raw, file.origin
    if not own:
        raise no_head(checkpoint)
    if target.model_type not in _FAMILIES or any(name.startswith("layers.1.") for name in own):
        raise ForgeError(
            "variant-unsupported",
            f"The MTP head of {target.name} is not the one-layer head of Qwen3.5 or 3.6.",
            "Serve with it, and measure the server with `dflash-forge probe`.",
        )
    head = replace(checkpoint, tensors=dict(_single_experts(own)))
    has_experts = "layers.0.mlp.gate.weight" in own
    sizes = {key: COUNT.read(text.get(key), key, origin) for key in _EXPERT_KEYS if has_experts}
    inner = "shared_expert_intermediate_size" if has_experts else "intermediate_size"
    copied = ("hidden_size", "vocab_size", "num_attention_heads", "num_key_value_heads", "head_dim")
    rope = ("rope_theta", "rope_scaling", "partial_rotary_factor", "max_position_embeddings")
    stated = TABLE.stated(
        "mtp",
        **{name: getattr(target, name) for name in (*copied, *rope, "rms_norm_eps")},
        intermediate_size=COUNT.read(text.get(inner), inner, origin),
        attention_bias="layers.0.self_attn.q_proj.bias" in own,
        num_hidden_layers=1,
        layer_types=(FULL,),
        target_layer_ids=(target.num_hidden_layers - 1,),  # after the final norm
        block_size=USUAL_STEPS + 1,
        extras=sizes,
    )
    return head, resolve(stated, target=target), ()


def _single_experts(tensors: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Some checkpoints stack the experts, with gate and up in one matrix."""
    parts = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
    for name, tensor in tensors.items():
        names = parts.get(name.removeprefix(f"{_EXPERTS}."), ())
        if not names or len(tensor.shape) != 3 or not tensor.elements:
            yield name, tensor
            continue
        count, size = tensor.shape[0] * len(names), tensor.nbytes // tensor.shape[0] // len(names)
        shape = (tensor.shape[1] // len(names), tensor.shape[2])
        for index in range(count):
            expert, part = divmod(index, len(names))
            piece = replace(tensor, shape=shape, offset=tensor.offset + index * size, nbytes=size)
            yield f"{_EXPERTS}.{expert}.{names[part]}.weight", piece
