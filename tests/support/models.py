"""Small random drafters and targets, and z-lab's drafter with the same weights."""

from dataclasses import replace

import torch
from transformers import Qwen3Config

from dflash_forge.config.model import DrafterSpec
from dflash_forge.variants.dflash.model import Drafter

HIDDEN, VOCABULARY, DEPTH = 32, 96, 4
SPEC = DrafterSpec(
    variant="dflash",
    hidden_size=HIDDEN,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=16,
    intermediate_size=48,
    vocab_size=VOCABULARY,
    num_target_layers=DEPTH,
    target_layer_ids=(0, 2),
    mask_token_id=5,
    block_size=6,
    rope_theta=500.0,
    rms_norm_eps=1e-5,
    max_position_embeddings=256,
    layer_types=("full_attention",) * 2,
)
DFLASH2 = {
    "variant": "dflash2",
    "conv_kernel_size": 3,
    "conv_group_size": 8,
    "selector_rank": 12,
    "selector_top_k": 4,
}


def random_drafter(seed=0, **changes):
    torch.manual_seed(seed)
    drafter = Drafter(replace(SPEC, **changes)).requires_grad_(False)
    for parameter in drafter.parameters():
        parameter.add_(torch.randn_like(parameter) * 0.2)
    return drafter


def zlab_twin(drafter):
    from dflash.model import DFlash2DraftModel, DFlashDraftModel

    values = drafter.spec.stated()
    values["rope_parameters"] = {
        "rope_type": "default",
        "rope_theta": values.pop("rope_theta"),
        **values.pop("rope_scaling", {}),
    }
    values["layer_types"] = list(values["layer_types"])
    config = Qwen3Config(**values, use_sliding_window=drafter.spec.slides)
    twin = (DFlash2DraftModel if drafter.candidate_selector else DFlashDraftModel)(config)
    weights = drafter.state_dict().items()
    twin.load_state_dict({k.replace("codebook", "codebook.weight"): v for k, v in weights})
    return twin.eval()
