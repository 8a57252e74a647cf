"""Drafters in their publishers' layouts, through llama.cpp's converter."""

import pytest

from dflash_forge import validate
from dflash_forge.targets.load import load_target
from tests.oracles.engines import llama_cpp
from tests.support.checkpoints import write_target
from tests.support.vendors import VENDORS

pytestmark = pytest.mark.oracle

COMPARED = (
    *("target_layer_ids", "mask_token_id", "block_size", "rope_theta", "head_dim"),
    *("layer_types", "sliding_window", "is_causal"),
)


@pytest.mark.parametrize("name", VENDORS)
def test_it_writes_what_validate_says(tmp_path, name):
    folder = VENDORS[name](tmp_path)
    own = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "num_attention_heads": 1}
    target = write_target(folder / "target", **own)
    (view,) = validate(folder, target=target, engine="llama.cpp").engines
    written = llama_cpp(folder, load_target(target))
    assert not view.stops
    assert {key: view.effective[key].value for key in COMPARED} == {k: written[k] for k in COMPARED}
