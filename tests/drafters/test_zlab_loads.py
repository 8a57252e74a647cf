"""z-lab's own classes, as the judge of what infer-config writes."""

import pytest
from dflash.model import DFlash2DraftModel, DFlashDraftModel

from dflash_forge import infer_config, inspect
from tests.support.checkpoints import drafter_shapes, write_random, write_target

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}


@pytest.mark.parametrize(
    ("model_class", "options", "overrides"),
    [
        (DFlashDraftModel, {}, {}),
        (DFlashDraftModel, {"bias": True}, {"layer_types": ["s", "f"], "rope_scaling": YARN}),
        (DFlash2DraftModel, {"dflash2": True}, {}),
    ],
)
def test_z_lab_loads_it_whole(tmp_path, model_class, options, overrides):
    weights = write_random(tmp_path / "drafter/model.safetensors", drafter_shapes(**options))
    target = write_target(tmp_path / "target")
    fields = infer_config(weights, target, overrides=overrides, write=True).fields
    model, loading = model_class.from_pretrained(weights.parent, output_loading_info=True)
    assert not any(loading.values())
    assert model.target_layer_ids == [1, 5, 9]
    assert (model.mask_token_id, model.block_size) == (199, fields["block_size"].value)
    assert model.config.rope_parameters["rope_theta"] == 50000
    assert model.rotary_emb.rope_type == ("yarn" if overrides else "default")
    assert model.layers[0].self_attn.sliding_window == fields["sliding_window"].value

    model.save_pretrained(tmp_path / "saved")
    assert inspect(tmp_path / "saved").geometry == inspect(weights).geometry
