"""Files for the scan and export tests, written by their formats' own libraries."""

import json

import gguf
import numpy as np

from tests.support.checkpoints import drafter_shapes


def write_gguf(path, tensors, metadata=None, *, architecture="dflash"):
    """`tensors` maps GGUF names to arrays, or to (array, quantization type)."""
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in (metadata or {}).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, value in tensors.items():
        if isinstance(value, np.ndarray):
            writer.add_tensor(name, value)
        else:
            writer.add_tensor(name, gguf.quantize(*value), raw_dtype=value[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def drafter_config(**changes):
    """The config for `drafter_shapes()` and `write_target()`, in z-lab's older spelling."""
    nested = {"mask_token_id": 199, "target_layer_ids": [1, 5, 9], **changes.pop("nested", {})}
    config = {
        "architectures": ["DFlashDraftModel"], "model_type": "qwen3", "hidden_size": 32,
        "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16,
        "intermediate_size": 48, "hidden_act": "silu", "vocab_size": 200, "num_target_layers": 12,
        "block_size": 8, "rope_theta": 50000, "rms_norm_eps": 1e-5, "max_position_embeddings": 4096,
        "layer_types": ["full_attention"] * 2, "dflash_config": nested, **changes,
    }  # fmt: skip
    return {key: value for key, value in config.items() if value is not None}


SLIDING = {
    "layer_types": ["sliding_attention"] * 2,
    "sliding_window": 6,
    "use_sliding_window": True,
}
MIXED = {**SLIDING, "layer_types": ["sliding_attention", "full_attention"]}
YARN = {
    "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
}
DFLASH2 = {
    "architectures": ["DFlash2DraftModel"],
    "nested": {
        "conv_kernel_size": 2,
        "conv_group_size": 8,
        "selector_rank": 8,
        "selector_top_k": 4,
    },
}


def write_drafter(folder, *, prefix="", extra=None, dtype="bfloat16", bias=False, **changes):
    """Random weights, saved by the safetensors library, and their config."""
    import torch
    from safetensors.torch import save_file

    dflash2 = "DFlash2" in str(changes.get("architectures"))
    shapes = drafter_shapes(dflash2=dflash2, bias=bias, vocab=changes.get("vocab_size", 200))
    generator = torch.Generator().manual_seed(0)
    tensors = {
        name: (0.2 * torch.randn(shape, generator=generator) + ("norm" in name)).to(
            getattr(torch, dtype)
        )
        for name, shape in shapes.items()
    }
    folder.mkdir(parents=True)
    stored = {prefix + name: tensor for name, tensor in {**tensors, **(extra or {})}.items()}
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    config = drafter_config(attention_bias=bias, **changes)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def reduced_head():
    """A head for every third token of the first 150."""
    import torch

    ids = torch.arange(50) * 3
    head = torch.randn(50, 32, generator=torch.Generator().manual_seed(1)).bfloat16()
    kept = torch.zeros(200, dtype=torch.bool).index_fill(0, ids, True)
    return {"lm_head.weight": head, "d2t": ids - torch.arange(50), "t2d": kept}
