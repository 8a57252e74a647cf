import json
from dataclasses import replace

import pytest

from dflash_forge import ForgeError
from dflash_forge.drafters.inference import conventional_mask
from dflash_forge.targets.facts import bundled_target
from dflash_forge.targets.load import load_target
from dflash_forge.targets.tokens import mask_objection
from tests.support.checkpoints import write_target

YARN = {"rope_type": "yarn", "factor": 4}


@pytest.mark.parametrize(
    ("rope", "theta", "scaling"),
    [
        ({"rope_theta": 1e6, "rope_scaling": None}, 1e6, None),
        ({"rope_theta": 1e6, "rope_scaling": {"type": "yarn", "factor": 4}}, 1e6, YARN),
        ({"rope_theta": None, "rope_parameters": YARN | {"rope_theta": 2e6}}, 2e6, YARN),
        ({"rope_scaling": {"type": "mrope", "mrope_section": [1, 2]}}, 50000, None),
        (
            {
                "rope_parameters": {
                    "sliding_attention": {"rope_theta": 1e4},
                    "full_attention": {"rope_theta": 3e6},
                }
            },
            3e6,
            None,
        ),
    ],
)
def test_rope_spellings_also_inside_a_wrapper(tmp_path, rope, theta, scaling):
    path = write_target(tmp_path, **rope) / "config.json"
    flat = load_target(path)
    path.write_text(json.dumps({"hidden_size": 7, "text_config": json.loads(path.read_text())}))
    assert load_target(path) == flat
    assert (flat.hidden_size, flat.rope_theta, flat.rope_scaling) == (32, theta, scaling)


def test_every_published_target_is_bundled_with_its_own_facts(shared):
    for config in sorted(shared.glob("published/targets/*/config.json")):
        name = config.parent.name.replace("--", "/")
        local = replace(load_target(config), name=name, origin="bundled", findings=())
        # That a tokenizer is the repo's own code shows only in a file that is not at hand.
        assert local == replace(bundled_target(name).facts, remote_tokenizer=False)
        if (tokens := config.with_name("tokens.json")).exists():
            published = json.loads(tokens.read_text())
            assert local.tokens.length == published["tokenizer_length"]
            assert local.tokens.added == {int(k): v for k, v in published["added_tokens"].items()}


def test_bundled_facts_say_that_they_are_bundled():
    target = load_target("qwen/qwen3.6-27b")
    assert (target.name, target.origin) == ("Qwen/Qwen3.6-27B", "bundled")
    assert "HF_HUB_OFFLINE" in target.findings[0].message


@pytest.mark.parametrize(
    ("extra", "words"),
    [({"vocab_size": None}, "vocab_size"), ({"dflash_config": {}}, "drafter's config")],
)
def test_configs_that_are_not_a_targets(tmp_path, extra, words):
    with pytest.raises(ForgeError, match=words):
        load_target(write_target(tmp_path, **extra))


def with_tokenizer(folder, vocab, ordinary, added, **settings):
    """`added` maps id to text; a text in capitals is not flagged as special."""
    write_target(folder, vocab=vocab, eos_token_id=None)
    tokenizer = {
        "added_tokens": [
            {"id": i, "content": t, "special": not t.isupper()} for i, t in added.items()
        ],
        "model": {"vocab": {f"word{i}": i for i in ordinary}},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return load_target(folder)


@pytest.mark.parametrize(
    ("vocab", "ordinary", "added", "settings", "mask"),
    [
        (20, range(10), {10: "<a>"}, {}, 11),
        (20, range(10), {10: "<a>"}, {"added_tokens_decoder": {"12": {"content": "<b>"}}}, 13),
        (20, range(1, 10), {0: "<mask>"}, {}, 0),
        (13, range(10), {10: "<a>", 11: "<|reserved_0|>", 12: "<b>"}, {}, 11),
        (13, range(10), {10: "<|reserved_0|>", 11: "<|reserved_1|>", 12: "<b>"},
         {"pad_token": "<|reserved_0|>"}, 11),
        (13, range(3, 13), {0: "<a>", 1: "<b>", 2: "<c>"}, {"chat_template": "<c>{{x}}"}, 1),
        (13, range(10), {10: "<a>", 11: "CODE", 12: "<b>"}, {"eos_token": {"content": "<b>"}}, 10),
        (12, range(10), {10: "<u>", 11: "</s>"}, {"unk_token": "<u>"}, 10),
        (11, range(10), {10: "<e>"}, {"eos_token": "<e>", "unk_token": "<e>"}, None),
    ],
)  # fmt: skip
def test_the_mask_is_never_a_token_in_use(tmp_path, vocab, ordinary, added, settings, mask):
    choice = conventional_mask(with_tokenizer(tmp_path, vocab, ordinary, added, **settings), ())
    assert (choice and choice.value) == mask


def test_generation_config_adds_stop_tokens(tmp_path):
    (write_target(tmp_path) / "generation_config.json").write_text('{"eos_token_id": [198, 199]}')
    assert conventional_mask(load_target(tmp_path), ()).value == 197


def test_a_damaged_tokenizer_is_reported_and_left_out(tmp_path):
    (write_target(tmp_path) / "tokenizer.json").write_text("version https://git-lfs.github.com/")
    target = load_target(tmp_path)
    assert target.tokens is None
    assert "Git LFS" in target.findings[0].message


@pytest.mark.parametrize(
    ("token", "words"),
    [(248320, "outside"), (248044, "eos"), (1000, "ordinary"), (248046, "<|im_end|>")],
)
def test_objections_to_a_mask(token, words):
    target = load_target("Qwen/Qwen3.6-27B")
    assert words in mask_objection(target, token)
    assert mask_objection(target, 248070) is None


@pytest.mark.model
def test_tokenizer_facts_agree_with_transformers():
    from transformers import AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer, target = AutoTokenizer.from_pretrained(name), load_target(name)
    assert target.tokens.length == len(tokenizer)
    assert target.tokens.roles["pad"] == tokenizer.pad_token_id
    assert tokenizer.added_tokens_decoder[conventional_mask(target, ()).value].special


def test_a_tokenizer_saved_by_the_tokenizers_library(tmp_path):
    from tokenizers import Tokenizer, models

    tokenizer = Tokenizer(models.BPE({"a": 0, "b": 1, "ab": 2}, [("a", "b")]))
    tokenizer.add_special_tokens(["<x>"])
    tokenizer.save(str(write_target(tmp_path) / "tokenizer.json"))
    tokens = load_target(tmp_path).tokens
    assert (tokens.length, tokens.added) == (4, {3: "<x>"})


@pytest.mark.parametrize(
    ("vocabulary", "pad", "length", "pad_id"),
    [
        ({"a": 0, "b": 1, "ab": 2, "<x>": 3, "c": 4}, "<x>", 5, 3),
        ({"a": 0, "b": 1, "ab": 2, "<x>": 3, "c": 4}, "b", 5, 1),
        ({"a": 0, "c": 9, "b": 1, "ab": 2, "<x>": 3}, "<x>", 10, 3),
    ],
)
def test_skipping_the_vocabulary_changes_no_fact(tmp_path, vocabulary, pad, length, pad_id):
    added = [{"id": 3, "content": "<x>", "special": True}]
    saved = {"added_tokens": added, "model": {"vocab": vocabulary, "merges": [["a", "b"]]}}
    (write_target(tmp_path) / "tokenizer.json").write_text(json.dumps(saved, indent=2))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"pad_token": pad}))
    tokens = load_target(tmp_path).tokens
    assert (tokens.length, tokens.roles["pad"]) == (length, pad_id)
