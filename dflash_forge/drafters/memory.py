"""The memory that serving a drafter takes from its target."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from math import ceil, lcm
from typing import NamedTuple

from dflash_forge.config.model import SLIDING
from dflash_forge.drafters.reading import Reading
from dflash_forge.drafters.registry import dissect
from dflash_forge.targets.facts import CacheShape, TargetFacts

LAID_OUT_AS = "vLLM 0.36.0"
_VALUE_BYTES = 2  # every engine's default
_BLOCK_TOKENS = 64  # vLLM's, unless a recurrent state needs a larger page
_SPLIT_EVENLY = (".q_proj.", ".o_proj.", ".mlp.", "embed_tokens.", "lm_head.")
_SPLIT_BY_KV_HEAD = (".k_proj.", ".v_proj.")


@dataclass(frozen=True)
class Memory:
    """For one GPU and one request that is decoding. Activations and CUDA graphs come on top."""

    context: int
    tensor_parallel: int
    drafts: int
    weights_bytes: int
    cache_bytes: int
    state_bytes_per_draft: int | None  # a hybrid target's recurrent state; None if not known
    total_bytes: int
    target_tokens_lost: int | None  # the target's cache that this memory would have held
    padding_bytes: int | None = None  # of vLLM's pages and groups of layers; None if not counted
    laid_out_as: str | None = None  # the release whose rules gave that


class _Attention(NamedTuple):
    layers: int
    token_bytes: int  # in one layer
    window: int = 0  # 0 is the whole context
    is_drafters: bool = False


def drafter_memory(
    reading: Reading, target: TargetFacts, context: int, gpus: int, drafts: int, engine: str
) -> Memory:
    checkpoint, config, in_vllm = reading.checkpoint, reading.config, engine == "vllm"
    ignored = (*dissect(checkpoint).ignored, "t2d")

    def ways(name: str) -> int:
        if any(part in name for part in _SPLIT_BY_KV_HEAD):
            return min(gpus, config.num_key_value_heads)
        return gpus if any(part in name for part in _SPLIT_EVENLY) else 1

    weights = sum(
        t.nbytes // ways(name) for name, t in checkpoint.tensors.items() if name not in ignored
    )
    size = _token_bytes(config.num_key_value_heads, 2 * config.head_dim, gpus)
    windows = Counter(kind == SLIDING and config.sliding_window for kind in config.layer_types)
    own = [_Attention(count, size, window or 0, True) for window, count in windows.items()]
    cache = sum(each.layers * size * min(each.window or context, context) for each in own)
    state = padding = lost = None
    total = weights + cache
    if shape := target.cache:
        state = shape.recurrent_layers * _state_bytes(shape, gpus, drafts if in_vllm else 0)
        total += drafts * state
        # Kimi K3, with latent attention beside recurrent layers, has a layout of its own there.
        if in_vllm and shape.full_layers and not (shape.kv_heads == 1 and state):
            alone = _paged(shape, [], context, gpus, 0)
            padding = weights + _paged(shape, own, context, gpus, drafts) - alone - total
            total += padding
        token = shape.full_layers * _token_bytes(shape.kv_heads, shape.values_per_head, gpus)
        lost = total // token if token else None
    release = None if padding is None else LAID_OUT_AS
    return Memory(context, gpus, drafts, weights, cache, state, total, lost, padding, release)


def _token_bytes(heads: int, values: int, gpus: int) -> int:
    return max(heads // gpus, 1) * values * _VALUE_BYTES  # with more GPUs, heads are repeated


def _state_bytes(shape: CacheShape, gpus: int, drafts: int) -> int:
    """Of one recurrent layer. vLLM's convolution keeps a row for each draft, in every copy."""
    convolution = shape.convolution_channels * (shape.convolution_kernel - 1 + drafts)
    state = shape.recurrent_state_bytes // max(shape.recurrent_layers, 1)
    return (state + convolution * _VALUE_BYTES) // gpus


def _paged(shape: CacheShape, own: list[_Attention], context: int, gpus: int, drafts: int) -> int:
    """A request's blocks in vLLM, after v1/core/kv_cache_planning.py and platforms/interface.py.

    All layers get pages of one size, and are dealt into groups that take blocks from one pool.
    """
    full = _Attention(shape.full_layers, _token_bytes(shape.kv_heads, shape.values_per_head, gpus))
    kinds = [full, *own]
    if shape.sliding_layers:
        size = _token_bytes(shape.sliding_kv_heads, shape.sliding_values_per_head, gpus)
        kinds.append(_Attention(shape.sliding_layers, size, shape.sliding_window))
    block, widest = _BLOCK_TOKENS, max(each.token_bytes for each in kinds)
    if shape.recurrent_layers:
        widest = lcm(widest, full.token_bytes)
        block *= ceil(_state_bytes(shape, gpus, drafts) / (block * widest))
    elif not any(x.window for x in kinds) or (shape.kv_heads == 1 and widest % full.token_bytes):
        # One group. A latent page cannot be padded, so beside it sliding layers keep everything.
        return ceil(context / block) * block * sum(x.layers * x.token_bytes for x in kinds)
    # Layers by the blocks that each takes. Those of full attention with like blocks are one kind.
    layers: Counter[tuple[int, int, bool]] = Counter()
    for each in kinds:
        tokens = block * (1 if widest % each.token_bytes else widest // each.token_bytes)
        blocks = ceil(context / tokens)
        if each.window:  # and the step's own tokens, wherever in a block they begin
            blocks = ceil(min(each.window + drafts + 1, context) / tokens) + 1
        layers[blocks, each.window or -tokens, each.is_drafters and each.window > 0] += each.layers
    if shape.recurrent_layers:
        layers[2 + drafts, 0, False] = shape.recurrent_layers  # one is for the prefix cache
    sizes = [count for (*_, is_exempt), count in layers.items() if not is_exempt]
    size = max(sizes) if max(sizes) < 1.5 * min(sizes) else min(sizes)
    groups = {kind: ceil(count / size) for kind, count in layers.items()}
    pages = max(ceil(count / groups[kind]) for kind, count in layers.items())
    return pages * block * widest * sum(blocks * count for (blocks, *_), count in groups.items())
