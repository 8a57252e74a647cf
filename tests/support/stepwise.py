"""Tiny MTP heads and EAGLE-3 drafters, saved as their trainers save them, and partly trained."""

import json

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional as F

from dflash_forge.drafters.drafter import open_drafters
from dflash_forge.drafters.loader import load_draft_model
from dflash_forge.drafters.reading import reading_as_given
from dflash_forge.targets.load import load_target
from tests.support.models import HIDDEN, VOCABULARY
from tests.support.targets import plain_text

PROMPTS = [[7, 30, 2, 55, 81, 9], [3, 3, 70, 12, 41, 8], [90, 1, 17, 5, 64, 22]]
NEW = 26


def _random(shapes):
    generator = torch.Generator().manual_seed(3)
    return {name: 0.2 * torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def add_mtp_head(model, folder, *, stacked=True):
    """A copy of the target's last layer, which is a full-attention one, under `mtp.`."""
    layer = {
        f"mtp.layers.0.{n}": t.clone()
        for n, t in model.get_decoder().layers[-1].state_dict().items()
    }
    experts = "mtp.layers.0.mlp.experts"
    if not stacked and f"{experts}.down_proj" in layer:
        for index, (both, down) in enumerate(
            zip(
                layer.pop(f"{experts}.gate_up_proj"), layer.pop(f"{experts}.down_proj"), strict=True
            )
        ):
            for name, weight in zip(("gate", "up", "down"), (*both.chunk(2), down), strict=True):
                layer[f"{experts}.{index}.{name}_proj.weight"] = weight.clone()
    norms = dict.fromkeys(("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"), (HIDDEN,))
    own = _random({f"mtp.{n}.weight": s for n, s in {**norms, "fc": (HIDDEN, 2 * HIDDEN)}.items()})
    path = folder / "model.safetensors"
    save_file(load_file(path) | layer | own, path, {"format": "pt"})
    return folder


def write_eagle3(folder, rows=VOCABULARY, **changes):
    """In SpecForge's layout."""
    shapes = {
        "fc": (HIDDEN, 3 * HIDDEN), "lm_head": (rows, HIDDEN), "norm": (HIDDEN,),
        "midlayer.hidden_norm": (HIDDEN,), "midlayer.input_layernorm": (HIDDEN,),
        "midlayer.post_attention_layernorm": (HIDDEN,), "midlayer.self_attn.o_proj": (HIDDEN, 64),
        "midlayer.self_attn.q_proj": (64, 2 * HIDDEN),
        "midlayer.self_attn.k_proj": (32, 2 * HIDDEN),
        "midlayer.self_attn.v_proj": (32, 2 * HIDDEN), "midlayer.mlp.gate_proj": (48, HIDDEN),
        "midlayer.mlp.up_proj": (48, HIDDEN), "midlayer.mlp.down_proj": (HIDDEN, 48),
    }  # fmt: skip
    tensors = {
        f"{name}.weight": value + ("norm" in name) for name, value in _random(shapes).items()
    }
    tensors["d2t"] = torch.full((rows,), VOCABULARY - rows)
    config = {
        "architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama", "hidden_size": HIDDEN,
        "num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16,
        "intermediate_size": 48, "vocab_size": VOCABULARY, "draft_vocab_size": rows,
        "rope_theta": 500, "rms_norm_eps": 1e-5, "max_position_embeddings": 256,
        "eagle_aux_hidden_state_layer_ids": [1, 2, 3], **changes,
    }  # fmt: skip
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(
        json.dumps({k: v for k, v in config.items() if v is not None})
    )
    return folder


def load_entry(name, target_folder, model):
    reading, _ = reading_as_given(*open_drafters([name]), load_target(target_folder))
    tables = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    return load_draft_model(reading, lambda: tables)


def texts_and_features(model, drafter):
    texts = torch.tensor([plain_text(model, prompt, NEW) for prompt in PROMPTS])
    states = model(texts[:, :-1], output_hidden_states=True).hidden_states
    return texts, torch.cat([states[tap + 1] for tap in drafter.config.target_layer_ids], dim=-1)


def fit(drafter, texts, features, steps=25):
    """Enough that some drafts are accepted and others are not."""
    optimizer = torch.optim.Adam(drafter.requires_grad_().parameters(), 2e-2)
    rows, anchors = torch.cartesian_prod(torch.arange(len(texts)), torch.arange(6, NEW)).T
    ids = drafter.target_ids(torch.arange(len(drafter.vocabulary.head)))
    labels = (
        texts[rows[:, None], anchors[:, None] + 1 + torch.arange(drafter.drafts_per_step)] - ids[0]
    )
    for _ in range(steps):
        logits = drafter.logits(drafter.replaying(features, texts).states(rows, anchors, anchors))
        optimizer.zero_grad()
        F.cross_entropy(logits.flatten(0, 1), labels.flatten().clamp(min=0)).backward()
        optimizer.step()
    return drafter.requires_grad_(False)
