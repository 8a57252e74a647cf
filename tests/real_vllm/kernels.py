"""Torch stand-ins for the compiled kernels that `vllm._custom_ops` wraps.

Each has the name and the arguments of the wrapper that it replaces. Arguments that only tune a
kernel are ignored; those that would change its result, and are not implemented, raise.
"""

import torch


def rms_norm(out, input, weight, epsilon):
    scaled = torch.nn.functional.rms_norm(input.float(), input.shape[-1:], eps=epsilon)
    while 1 < weight.dim() < input.dim():  # a row for each layer of a stack
        weight = weight.unsqueeze(1)
    out.copy_(scaled.to(input.dtype) * weight)


def rotary_embedding(positions, query, key, head_size, cos_sin_cache, is_neox):
    from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

    width = cos_sin_cache.shape[-1]
    rotated = RotaryEmbedding.forward_static(
        positions, query, key, head_size, width, cos_sin_cache, is_neox
    )
    for tensor, result in zip((query, key), rotated, strict=True):
        if tensor is not None:
            tensor.copy_(result)


def cpu_attn_get_scheduler_metadata(*_, **__):
    return torch.empty(0)


def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slot_mapping, *_, **__):
    """A cache is [block, head, offset, dimension]. A negative slot is padding."""
    if key_cache.element_size() == 1:
        raise NotImplementedError("a quantized KV cache")
    slots = slot_mapping[: len(key)]
    is_real = slots >= 0
    block, offset = slots[is_real] // key_cache.shape[2], slots[is_real] % key_cache.shape[2]
    key_cache[block, :, offset] = key[: len(slots)][is_real].to(key_cache.dtype)
    value_cache[block, :, offset] = value[: len(slots)][is_real].to(value_cache.dtype)


def cpu_attention_with_kv_cache(
    *,
    query,
    key_cache,
    value_cache,
    output,
    query_start_loc,
    seq_lens,
    scale,
    causal,
    alibi_slopes,
    sliding_window,
    block_table,
    softcap,
    s_aux,
    dynamic_causal=None,
    **_,
):
    if alibi_slopes is not None or softcap:
        raise NotImplementedError("ALiBi or soft-capping")
    # Up to 0.23 the window is a pair, whose first number is how far back a token sees.
    window = sliding_window[0] + 1 if isinstance(sliding_window, tuple) else sliding_window
    block_size, group = key_cache.shape[2], query.shape[1] // key_cache.shape[1]
    for request, length in enumerate(seq_lens.tolist()):
        start, end = query_start_loc[request : request + 2].tolist()
        if start == end or length == 0:
            continue
        first_query = length - (end - start)
        # The blocks behind a window have been freed.
        keys_at = torch.arange(max(0, first_query - window + 1) if window > 0 else 0, length)
        block, offset = block_table[request, keys_at // block_size], keys_at % block_size
        keys, values = (
            cache[block, :, offset].float().repeat_interleave(group, dim=1)
            for cache in (key_cache, value_cache)
        )
        scores = torch.einsum("qhd,khd->hqk", query[start:end].float(), keys) * scale
        distance = torch.arange(first_query, length)[:, None] - keys_at
        if causal if dynamic_causal is None else dynamic_causal[request]:
            scores.masked_fill_(distance < 0, -torch.inf)
        if window > 0:
            scores.masked_fill_(distance.abs() >= window, -torch.inf)
        if s_aux is not None:  # a sink takes attention, and has no value
            sinks = s_aux.float()[:, None, None].expand(-1, end - start, 1)
            scores = torch.cat([scores, sinks], dim=-1)
        weights = scores.softmax(-1)[..., : len(keys_at)]
        mixed = torch.einsum("hqk,khd->qhd", weights, values)
        output[start:end] = mixed.reshape(output[start:end].shape)


STAND_INS = (
    rms_norm,
    rotary_embedding,
    cpu_attn_get_scheduler_metadata,
    cpu_attn_reshape_and_cache,
    cpu_attention_with_kv_cache,
)


class PackedLinearKernel:
    """In place of Marlin and its kin, for 8-bit weights with one scale for each row."""

    def __init__(self, config, **_):
        if config.weight_type.size_bits != 8 or config.zero_points:
            raise NotImplementedError(config)

    def process_weights_after_loading(self, layer):
        pass

    def apply_weights(self, layer, x, bias=None):
        weight = (layer.weight_packed.view(torch.uint8).to(x.dtype) - 128) * layer.weight_scale
        return torch.nn.functional.linear(x, weight, bias)
