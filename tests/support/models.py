"""Small random drafters and targets, and z-lab's drafter with the same weights."""

import torch
from transformers import Qwen3Config

from dflash_forge.config.model import resolve
from dflash_forge.drafters.loader import build_draft_model
from dflash_forge.drafters.model import Vocabulary
from dflash_forge.drafters.registry import TABLE

HIDDEN, VOCABULARY, DEPTH = 32, 96, 4
STATED = TABLE.stated(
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
SPEC = resolve(STATED)
DFLASH2 = {
    "variant": "dflash2",
    "conv_kernel_size": 3,
    "conv_group_size": 8,
    "selector_rank": 12,
    "selector_top_k": 4,
}
_DSPARK = {"variant": "dspark", "markov_rank": 12, "sample_from_anchor": True}
_DOMINO = {"variant": "domino", "gru_hidden_dim": 10, "emb_dim": 12, "pure_draft_prefix_len": 1}
CHAINED = {
    **{kind: _DSPARK | {"markov_head_type": kind} for kind in ("vanilla", "gated", "rnn")},
    "rnn after the anchor": _DSPARK | {"markov_head_type": "rnn", "sample_from_anchor": False},
    "no head": _DSPARK | {"markov_rank": 0},
    "domino": _DOMINO | {"sample_from_anchor": True},
    "domino unshifted": _DOMINO | {"sample_from_anchor": False, "pure_draft_prefix_len": 2},
}


def random_drafter(seed=0, vocabulary=None, **changes):
    torch.manual_seed(1)
    vocabulary = vocabulary or Vocabulary(*torch.randn(2, VOCABULARY, HIDDEN))
    torch.manual_seed(seed)
    drafter = build_draft_model(SPEC.replace(**changes), vocabulary).requires_grad_(False)
    for parameter in drafter.parameters():
        parameter.add_(torch.randn_like(parameter) * 0.2)
    return drafter


def zlab_twin(drafter):
    from dflash.model import DFlash2DraftModel, DFlashDraftModel

    values = dict(drafter.config.as_stated().values)
    values["rope_parameters"] = {
        "rope_type": "default",
        "rope_theta": values.pop("rope_theta"),
        **values.pop("rope_scaling", {}),
    }
    values["layer_types"] = list(values["layer_types"])
    config = Qwen3Config(**values, use_sliding_window=drafter.config.slides)
    twin = (DFlash2DraftModel if hasattr(drafter, "candidate_selector") else DFlashDraftModel)(
        config
    )
    weights = drafter.state_dict().items()
    twin.load_state_dict({k.replace("codebook", "codebook.weight"): v for k, v in weights})
    return twin.eval()
