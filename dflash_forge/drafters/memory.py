"""What serving a drafter takes on each GPU, from headers alone."""

from __future__ import annotations

from dataclasses import dataclass

from dflash_forge.config.model import SLIDING
from dflash_forge.drafters.reading import Reading
from dflash_forge.drafters.registry import dissect
from dflash_forge.targets.facts import TargetFacts

CACHE_VALUE_BYTES = 2  # every engine's default
_SPLIT_EVENLY = (".q_proj.", ".o_proj.", ".mlp.", "embed_tokens.", "lm_head.")
_SPLIT_BY_KV_HEAD = (".k_proj.", ".v_proj.")


@dataclass(frozen=True)
class Memory:
    """For one GPU and one request. Activations and CUDA graphs come on top."""

    context: int
    tensor_parallel: int
    drafts: int
    weights_bytes: int
    cache_bytes: int
    state_bytes_per_draft: int | None  # a hybrid target's recurrent state; None if not known
    total_bytes: int
    target_tokens_lost: int | None  # the target's cache that this memory would have held


def drafter_memory(
    reading: Reading, target: TargetFacts, context: int, tensor_parallel: int, drafts: int
) -> Memory:
    checkpoint, spec = reading.checkpoint, reading.config
    ignored = (*dissect(checkpoint).ignored, "t2d")
    kv_ways = min(tensor_parallel, spec.num_key_value_heads)  # past that, KV heads are repeated

    def ways(name: str) -> int:
        if any(part in name for part in _SPLIT_BY_KV_HEAD):
            return kv_ways
        return tensor_parallel if any(part in name for part in _SPLIT_EVENLY) else 1

    weights = sum(
        t.nbytes // ways(name) for name, t in checkpoint.tensors.items() if name not in ignored
    )
    window = min(spec.sliding_window or context, context)
    tokens = sum(window if kind == SLIDING else context for kind in spec.layer_types)
    cache = tokens * 2 * (spec.num_key_value_heads // kv_ways) * spec.head_dim * CACHE_VALUE_BYTES
    state = token_bytes = None
    if shape := target.cache:
        state = shape.recurrent_state_bytes // tensor_parallel
        heads = max(shape.kv_heads // tensor_parallel, 1)
        token_bytes = shape.full_layers * heads * shape.values_per_head * CACHE_VALUE_BYTES
    total = weights + cache + drafts * (state or 0)
    lost = total // token_bytes if token_bytes else None
    return Memory(context, tensor_parallel, drafts, weights, cache, state, total, lost)
