"""DSpark and Domino checkpoints with random weights, under configs as SpecForge writes them."""

import json

from tests.support.checkpoints import drafter_shapes, head_shapes, write_random, write_sparse
from tests.support.export import drafter_config

_CONFIDENT = {"enable_confidence_head": True, "confidence_head_with_markov": True}
HEADS = {
    "vanilla": {"markov_rank": 8, "markov_head_type": "vanilla", **_CONFIDENT},
    "gated": {"markov_rank": 8, "markov_head_type": "gated"},
    "rnn": {"markov_rank": 8, "markov_head_type": "rnn", **_CONFIDENT},
    "narrow": {"markov_rank": 8, "markov_head_type": "vanilla", "enable_confidence_head": True},
    "none": {"markov_rank": 0},
    "confidence alone": {"markov_rank": 0, "enable_confidence_head": True},
    "domino": {"gru_hidden_dim": 10, "emb_dim": 8, "pure_draft_prefix_len": 1, "shift_label": True},
}


def write_with_head(folder, kind, *, zeros=False, shapes=None, nested=None, **changes):
    """A shape or a nested key that is given as None is left out."""
    tensors = drafter_shapes() | head_shapes(**HEADS[kind]) | (shapes or {})
    write = write_sparse if zeros else write_random
    write(folder / "model.safetensors", {k: v for k, v in tensors.items() if v})
    name = "Domino" if kind == "domino" else "DSpark"
    own = {"projector_type": name.lower(), **HEADS[kind], **(nested or {})}
    own = {key: value for key, value in own.items() if value is not None}
    config = drafter_config(**{"architectures": [f"{name}DraftModel"], **changes}, nested=own)
    (folder / "config.json").write_text(json.dumps(config))
    return folder
