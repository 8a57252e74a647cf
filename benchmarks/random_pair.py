"""A target shaped like Qwen3.6-27B and a drafter for it, with random weights, as files."""

from __future__ import annotations

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Lock
from typing import Any

import torch
import transformers as hf
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.support.checkpoints import QWEN36_27B, drafter_shapes

QWEN36_27B_TEXT = {
    "vocab_size": 248_320,
    "hidden_size": 5120,
    "intermediate_size": 17_408,
    "num_hidden_layers": 64,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "max_position_embeddings": 262_144,
}
SMALL_TEXT = {
    **QWEN36_27B_TEXT,
    "vocab_size": 2000,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 8,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}
SMALL_DRAFTER = {**QWEN36_27B, "hidden": 64, "layers": 2, "heads": 2, "kv_heads": 1, "mlp": 96}
WRITERS = 8


def empty_target(text: dict[str, Any]) -> Any:
    with torch.device("meta"):
        config = hf.Qwen3_5TextConfig(**text)
        return hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def write_target(folder: Path, model: Any, device: str) -> None:
    """A shard for each layer, initialized on `device` as transformers would."""
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    paths = ["model.embed_tokens", "model.norm", "lm_head"]
    paths += [f"model.layers.{index}" for index in range(model.config.num_hidden_layers)]

    def write(path: str) -> dict[str, str]:
        with initializing:
            module = model.get_submodule(path).to_empty(device=device)
            torch.manual_seed(paths.index(path))
            module.apply(model._init_weights)
        tensors = {name: x.cpu() for name, x in module.state_dict(prefix=f"{path}.").items()}
        for name, tensor in tensors.items():
            if name.endswith("A_log"):  # a state that forgets at once would hide a wrong rollback
                tensor.fill_(-4.0)
        module.to("meta")
        save_file(tensors, folder / f"{path}.safetensors", {"format": "pt"})
        return dict.fromkeys(tensors, f"{path}.safetensors")

    initializing = Lock()  # there is one random generator
    with ThreadPoolExecutor(WRITERS) as pool:
        shards = {name: file for each in pool.map(write, paths) for name, file in each.items()}
    index = {"metadata": {}, "weight_map": shards}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    write_tokenizer(folder, model.config.vocab_size)


def write_tokenizer(folder: Path, size: int) -> None:
    """Token n is the word "wn"."""
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(size)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template)
    tokenizer.save_pretrained(folder)


def write_drafter(folder: Path, text: dict[str, Any], sizes: dict[str, int], device: str) -> None:
    torch.manual_seed(0)
    tensors = {
        name: torch.randn(shape, device=device) * 0.02 if shape[1:] else torch.ones(shape)
        for name, shape in drafter_shapes(**sizes).items()
    }
    folder.mkdir()
    save_file({k: v.bfloat16().cpu() for k, v in tensors.items()}, folder / "model.safetensors")
    depth = text["num_hidden_layers"]
    config = {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "hidden_size": sizes["hidden"],
        "num_hidden_layers": sizes["layers"],
        "num_attention_heads": sizes["heads"],
        "num_key_value_heads": sizes["kv_heads"],
        "head_dim": sizes["head_dim"],
        "intermediate_size": sizes["mlp"],
        "vocab_size": text["vocab_size"],
        "num_target_layers": depth,
        "block_size": 16,
        "rope_theta": 1e7,
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": text["max_position_embeddings"],
        "layer_types": ["sliding_attention"] * (sizes["layers"] - 1) + ["full_attention"],
        "sliding_window": 2048,
        "use_sliding_window": True,
        "dflash_config": {
            "target_layer_ids": [1 + slot * (depth - 4) // 4 for slot in range(5)],
            "mask_token_id": text["vocab_size"] - 250,
        },
    }
    (folder / "config.json").write_text(json.dumps(config))
