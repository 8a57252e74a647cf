import json

import jsonschema
import pytest

from dflash_forge.config.dialects import SCHEMA_NAME, schema_problem, write_zlab
from dflash_forge.core.files import data_folder
from dflash_forge.drafters.reference import all_references, find_reference
from scripts.build_schema import build_schema

SCHEMA = json.loads((data_folder("schemas") / SCHEMA_NAME).read_text())
WHOLE = [r for r in all_references() if r.whole and r.layout == "z-lab" and r.variant != "eagle3"]


def test_the_schema_is_current():
    assert build_schema(all_references()) == SCHEMA, "run python -m scripts.build_schema"


@pytest.mark.parametrize("path", sorted(data_folder("schemas").iterdir()), ids=lambda p: p.name)
def test_every_schema_is_well_formed(path):
    schema = json.loads(path.read_text())
    jsonschema.validators.validator_for(schema).check_schema(schema)


def test_every_whole_record_passes():
    assert {r.name: schema_problem(write_zlab(r.stated)) for r in WHOLE} == {
        r.name: None for r in WHOLE
    }


def test_every_whole_published_config_passes(shared):
    for reference in WHOLE:
        folder = shared / "published/drafters" / reference.name.replace("/", "--")
        (path,) = [*folder.glob("config.json"), *folder.glob("partial.json")]
        jsonschema.validate(json.loads(path.read_text()), SCHEMA)
        assert schema_problem(json.loads(path.read_text())) is None


@pytest.mark.parametrize(
    ("top", "nested", "named"),
    [
        ({"head_dim": None}, {}, "head_dim"),
        ({"hidden_size": "5120"}, {}, "hidden_size"),
        ({"num_hidden_layers": 0}, {}, "num_hidden_layers"),
        ({"architectures": ["Qwen3ForCausalLM"]}, {}, "architectures"),
        ({"architectures": ["LlamaForCausalLMEagle3"]}, {}, "architectures"),
        ({"architectures": ["DFlash2DraftModel"]}, {}, "conv_kernel_size"),
        ({"layer_types": ["linear_attention"] * 5}, {}, "layer_types"),
        ({"sliding_window": None}, {}, "sliding_window"),
        ({"rope_theta": None, "rope_parameters": None}, {}, "rope_theta"),
        ({"block_size": None}, {"block_size": None}, "block_size"),
        ({}, {"block_size": 1}, "block_size"),
        ({}, {"mask_token_id": None}, "mask_token_id"),
        ({}, {"mask_token_id": -1}, "mask_token_id"),
        ({}, {"target_layer_ids": []}, "target_layer_ids"),
        ({}, {"target_layer_ids": [1, 1, 31, 46, 61]}, "target_layer_ids"),
    ],
)
def test_broken_configs_fail(top, nested, named):
    config = write_zlab(find_reference("z-lab/Qwen3.6-27B-DFlash").stated) | top
    config["dflash_config"] |= nested
    assert named in schema_problem(config)
    assert not jsonschema.Draft7Validator(SCHEMA).is_valid(config)
