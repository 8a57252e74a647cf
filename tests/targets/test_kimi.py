"""Kimi's repos: a tokenizer that is code, and a model_type that transformers lacks."""

import json
import shutil

import pytest
import torch
import transformers as hf

from dflash_forge import ForgeError
from dflash_forge.targets.load import load_target
from dflash_forge.targets.tokens import mask_objection
from tests.support.families import PUBLISHED
from tests.support.formats import FORMATS, TOKENS, logits_of, target_at
from tests.support.kimi import NAMED, RANKS, save_kimi_tokenizer
from tests.support.targets import SIZES

VOCABULARY = len(RANKS) + 256


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    sizes = SIZES | PUBLISHED["Kimi-K2.5"][1] | {"vocab_size": VOCABULARY}
    return hf.DeepseekV3ForCausalLM(hf.DeepseekV3Config(**sizes)).eval()


@pytest.fixture
def kimi(model, tmp_path):
    model.save_pretrained(folder := tmp_path / "kimi")
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "kimi_k2", "auto_map": {"AutoConfig": "configuration_deepseek.Config"}}
    (folder / "config.json").write_text(json.dumps(config))
    return save_kimi_tokenizer(folder)


def test_kimi_k2_runs_as_the_deepseek_that_it_is(kimi, model):
    torch.testing.assert_close(logits_of(kimi), model(TOKENS).logits, atol=1e-4, rtol=1e-4)


def test_a_chat_parts_han_from_latin_and_at_capitals(kimi):
    tokenizer = target_at(kimi).tokenizer
    tokens = tokenizer.apply_chat_template([{"role": "user", "content": "a中文aAb"}]).input_ids
    pieces = [RANKS[piece.encode()] for piece in ("a", "中文", "a", "Ab")]
    assert tokens == [*pieces, NAMED["<|im_end|>"], NAMED["<think>"]]
    assert tokenizer.decode(tokens, skip_special_tokens=True) == "a中文aAb<think>"
    assert tokenizer.eos_token_id == NAMED["[EOS]"]


def test_a_reserved_token_that_no_file_names_can_be_the_mask(kimi, hub):
    hub.repos["org/kimi", "main"] = kimi
    facts = load_target("org/kimi")
    assert facts.tokens.length == VOCABULARY
    assert mask_objection(facts, VOCABULARY - 16) is None
    assert "ordinary" in mask_objection(facts, len(RANKS) - 1)


def test_the_older_module_of_kimi_vl_and_moonlight_splits_alike(kimi):
    expected = target_at(kimi).tokenizer.encode("a中文aAb")
    save_kimi_tokenizer(kimi, "tokenization_moonshot")
    assert target_at(kimi).tokenizer.encode("a中文aAb") == expected


def test_the_pattern_of_another_class_is_not_guessed(tmp_path):
    save_kimi_tokenizer(shutil.copytree(FORMATS / "dense", tmp_path / "other"), "tokenization_x")
    with pytest.raises(ForgeError, match="never run"):
        _ = target_at(tmp_path / "other").tokenizer


@pytest.mark.parametrize(
    ("change", "code"),
    [
        (lambda data: data[: data.index(b" 700\n") + 5], "tokenizer-invalid"),
        (lambda data: data[:-3], "tokenizer-invalid"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "file-lfs-pointer"),
    ],
)
def test_damaged_ranks_are_refused(kimi, change, code):
    (kimi / "tiktoken.model").write_bytes(change((kimi / "tiktoken.model").read_bytes()))
    with pytest.raises(ForgeError) as caught:
        _ = target_at(kimi).tokenizer
    assert caught.value.finding.code == code
