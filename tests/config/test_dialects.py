import json

import pytest

from dflash_forge import ForgeError
from dflash_forge.config.dialects import read_stated, recorded_target, write_speculators, write_zlab
from dflash_forge.config.model import FULL, SLIDING
from dflash_forge.drafters.reference import all_references, find_reference
from dflash_forge.drafters.registry import TABLE
from scripts.add_record import known_values
from tests.support.cli import refused

TRUE = find_reference("z-lab/Qwen3.6-27B-DFlash").stated
SUPPORTED = [r for r in all_references() if r.whole and r.variant in ("dflash", "dflash2")]


def read(config):
    return read_stated(json.loads(json.dumps(config)), "config.json", TABLE)


@pytest.mark.parametrize("reference", SUPPORTED, ids=lambda reference: reference.name)
def test_both_layouts_keep_the_meaning(reference):
    assert read(write_zlab(reference.stated)) == reference.stated
    through = read(write_speculators(reference.stated, "org/target"))
    assert read(write_zlab(through)) == reference.stated


def test_a_short_name_means_the_published_drafter():
    assert find_reference("qwen3.5-4b-dflash").name == "z-lab/Qwen3.5-4B-DFlash"


def test_speculators_numbers_taps_one_higher():
    config = write_speculators(TRUE, "org/target")
    assert config["aux_hidden_state_layer_ids"] == [2, 17, 32, 47, 62]
    assert config["speculators_config"]["proposal_methods"][0]["speculative_tokens"] == 15
    assert recorded_target(config, "config.json") == "org/target"


def test_unknown_keys_survive_a_round_trip():
    config = write_zlab(TRUE) | {"vendor": {"x": [1]}}
    config["dflash_config"]["num_anchors"] = 512
    config["rope_parameters"]["mrope_section"] = [11, 11, 10]
    assert write_zlab(read(config)) == config
    speculators = write_speculators(TRUE, "org/target") | {"max_anchors": 3}
    speculators["transformer_layer_config"]["mlp_bias"] = False
    assert write_speculators(read(speculators), "org/target") == speculators


def test_numbers_may_be_strings_or_floats():
    config = write_zlab(TRUE) | {"hidden_size": "5120", "head_dim": 128.0, "rms_norm_eps": "1e-6"}
    config["rope_parameters"]["rope_theta"] = "1e7"
    config["dflash_config"]["target_layer_ids"] = ["1", 16.0, 31, 46, 61]
    assert json.dumps(write_zlab(read(config))) == json.dumps(write_zlab(TRUE))


@pytest.mark.parametrize("value", [12.5, True, "many", [8], "nan"])
def test_a_value_of_the_wrong_kind_is_named(value):
    with pytest.raises(ForgeError, match="head_dim is"):
        read(write_zlab(TRUE) | {"head_dim": value})


def test_nothing_is_filled_in():
    spec = read({"dflash_config": {"block_size": 8}})
    assert (spec.variant, spec.values) == ("dflash", {"block_size": 8})


def test_use_swa_makes_every_layer_slide():
    nested = {"use_swa": True, "swa_window_size": 64}
    spec = read({"num_hidden_layers": 2, "layer_types": [FULL] * 2, "dflash_config": nested})
    assert (spec.layer_types, spec.sliding_window) == ((SLIDING, SLIDING), 64)
    assert spec.is_causal is False


def test_a_note_from_a_later_release_is_refused_by_name():
    note = {"version": 1, "target": "org/target", "assumed": ["block_size"]}
    assert recorded_target({"dflash_forge": note}, "config.json") == "org/target"
    with refused("format-too-new"):
        recorded_target({"dflash_forge": note | {"version": 2}}, "config.json")


def test_every_published_config_matches_its_record_and_round_trips(shared):
    folders = sorted((shared / "published/drafters").iterdir())
    assert len(folders) == len(all_references())
    for folder in folders:
        (path,) = [*folder.glob("config.json"), *folder.glob("partial.json")]
        config, reference = json.loads(path.read_text()), find_reference(folder.name)
        assert reference.values.items() <= known_values(config, "x", reference.whole).items()
        spec = read(config)
        if spec.variant and reference.layout == "z-lab":
            again = read(write_zlab(spec))
            assert again.replace(extras={}) == spec.replace(extras={})
            assert spec.extras.items() <= again.extras.items()
