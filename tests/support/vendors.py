"""Small drafters for `write_target()`, with configs in the layouts that their publishers use."""

from dflash_forge.config.dialects import read_stated, write_speculators
from dflash_forge.drafters.registry import TABLE
from tests.support.checkpoints import drafter_shapes, head_shapes, write_sparse
from tests.support.export import SLIDING, drafter_config
from tests.support.heads import HEADS
from tests.support.validate import GONE, changed, write_config

_HEAD = HEADS["vanilla"]
_FLAT = {"dflash_config": GONE, "mask_token_id": 199, "target_layer_ids": [1, 5, 9]}
_DSPARK = drafter_config(architectures=["Qwen3DSparkModel"], dtype="bfloat16", **_HEAD)
_DSPARK_SHAPES = drafter_shapes() | head_shapes(**_HEAD)
_LFM2 = {
    "architectures": ["Lfm2DSparkDraftModel"], "rope_is_neox_style": False,
    "num_target_layers": GONE, "dflash_config.num_target_layers": 12,
    "confidence_head_with_markov": GONE,
}  # fmt: skip
_MUSE = _FLAT | SLIDING | {
    "architectures": ["MuseGlimmerAssistantModel"], "model_type": "muse_glimmer_assistant",
    "use_sliding_window": GONE, "target_layer_ids": [1, 9], "rope_theta": GONE,
    "rope_parameters": {"rope_type": "default", "rope_theta": 50000.0}, "dtype": "bfloat16",
}  # fmt: skip
_MUSE_NAMES = {
    "fc.weight": "encoder.fc.weight",
    "hidden_norm.weight": "encoder.output_norm_enc.weight",
}
_MUSE_SHAPES = {_MUSE_NAMES.get(name, name): x for name, x in drafter_shapes(taps=2).items()}


def _writer(config, shapes):
    def write(folder, changes=None):
        write_sparse(folder / "model.safetensors", shapes)
        return write_config(folder / "config.json", changed(changes or {}, config)).parent

    return write


VENDORS = {
    "flat": _writer(changed(_FLAT, _DSPARK), _DSPARK_SHAPES),
    "lfm2": _writer(changed(_LFM2, _DSPARK), _DSPARK_SHAPES),
    "speculators": _writer(
        write_speculators(read_stated(_DSPARK | {"sample_from_anchor": True}, "", TABLE), "a/b"),
        _DSPARK_SHAPES,
    ),
    "muse": _writer(changed(_MUSE, drafter_config()), _MUSE_SHAPES),
}
