"""The reader against transformers' own understanding of every model that writes text."""

import json

import pytest

from dflash_forge.targets.config import read_target_config

transformers = pytest.importorskip("transformers")
from transformers.models.auto import modeling_auto  # noqa: E402

MODEL_TYPES = {
    *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}
# Their classes count halves of layers differently from their files. We take the file's count.
DEPTH_FACTORS = {"dory": 2, "longcat_flash": 0.5}


def default_configs():
    for model_type in sorted(MODEL_TYPES - {"blt"}):  # which is several models, of several widths
        try:
            yield model_type, transformers.AutoConfig.for_model(model_type)
        except Exception:  # a few have no defaults, or need another package
            continue


@pytest.mark.slow
def test_every_default_config_gives_the_sizes_that_transformers_reads():
    read, expected = {}, {}
    for name, config in default_configs():
        text = getattr(config, "vlm_config", config).get_text_config(decoder=True)
        depths = (getattr(text, key, None) for key in ("decoder_layers", "num_hidden_layers"))
        depth = next(filter(None, depths)) * DEPTH_FACTORS.get(name, 1)
        expected[name] = (text.hidden_size, depth, text.vocab_size)
        facts = read_target_config(json.loads(config.to_json_string()), name, name, "local")
        read[name] = (facts.hidden_size, facts.num_hidden_layers, facts.vocab_size)
    assert read == expected
    assert len(read) > 0.95 * len(MODEL_TYPES)
