import pytest

from dflash_forge.config.gguf import read_gguf_config, write_gguf_config
from dflash_forge.config.model import FULL, SLIDING
from dflash_forge.core.findings import ForgeError
from dflash_forge.drafters.registry import TABLE
from tests.support.cli import refused


def read(**keys):
    metadata = {f"dflash.{key.replace('__', '.')}": value for key, value in keys.items()}
    return read_gguf_config({"general.architecture": "dflash", **metadata}, "draft.gguf", TABLE)


def test_stored_layer_numbers_are_one_above_the_taps():
    assert read(target_layers=[2, 17]).target_layer_ids == (1, 16)


def test_nothing_is_filled_in():
    assert (read().variant, read().values) == ("dflash", {})


def test_without_a_causal_key_sliding_layers_are_not_causal():
    spec = read(attention__sliding_window=8, attention__sliding_window_pattern=[True, False])
    assert (spec.layer_types, spec.is_causal) == ((SLIDING, FULL), False)


def test_a_pattern_without_a_window_slides_nothing():
    assert read(block_count=1, attention__sliding_window_pattern=[True]).layer_types == (FULL,)


def test_unknown_keys_are_kept():
    assert read(novel=3).extras == {"gguf": {"dflash.novel": 3}}


@pytest.mark.parametrize("keys", [{"block_size": "16"}, {"target_layers": [1.5]}])
def test_a_wrong_type_names_its_key(keys):
    with pytest.raises(ForgeError, match=f"dflash.{next(iter(keys))} in draft.gguf"):
        read(**keys)


def test_a_target_model_is_refused():
    with refused("gguf-not-dflash"):
        read_gguf_config({"general.architecture": "llama"}, "target.gguf", TABLE)


def test_what_is_written_reads_back():
    spec = TABLE.stated(
        variant="dflash2",
        head_dim=64,
        selector_rank=8,
        target_layer_ids=(0, 5),
        mask_token_id=0,
        rope_theta=1e7,
        rope_scaling={"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64},
        partial_rotary_factor=0.5,
        layer_types=(SLIDING, FULL),
        sliding_window=32,
        is_causal=True,
    )
    assert (
        read_gguf_config({"general.architecture": "dflash", **write_gguf_config(spec)}, "", TABLE)
        == spec
    )
