"""DSpark and Domino from a folder, through the commands that run a model."""

import json

import pytest
import torch

from dflash_forge import compare, export, smoke
from tests.support.models import CHAINED, HIDDEN
from tests.support.targets import (
    fitted_drafter,
    plain_text,
    random_target,
    save_drafter,
    save_target,
)

PROMPTS, NEW = ["Reverse a string.", "The largest number"], 24
RUN = {"prompts": PROMPTS, "max_new_tokens": NEW, "device": "cpu"}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    from transformers import AutoTokenizer

    root, model = tmp_path_factory.mktemp("chained"), random_target()
    target = save_target(model, root / "target")
    encode = AutoTokenizer.from_pretrained(target).apply_chat_template
    chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    texts = [
        plain_text(model, encode(c, add_generation_prompt=True).input_ids, NEW + 6) for c in chats
    ]
    texts = [text[: min(map(len, texts))] for text in texts]
    confident = {"confidence_head.proj.weight": torch.ones(1, HIDDEN + 12)}
    drafters = {
        kind: save_drafter(
            fitted_drafter(model, texts, 25, **CHAINED[kind]),
            root / kind.replace(" ", "-"),
            **(confident if kind == "vanilla" else {}),
        )
        for kind in ("vanilla", "no head", "domino")
    }
    return target, drafters


def test_compare_ranks_them_by_what_smoke_measures(folders):
    target, drafters = folders
    ranking = compare(list(drafters.values()), target, **RUN).to_json()["ranking"]
    replayed = {entry["name"]: entry["acceptance_length"] for entry in ranking}
    for folder in drafters.values():
        live = smoke(folder, target, **RUN)
        assert live.lossless and live.acceptance_length > 1.5
        assert replayed[str(folder)] == pytest.approx(live.acceptance_length)


@pytest.mark.parametrize(
    ("kind", "engine"),
    [
        ("vanilla", "llama.cpp"),
        ("vanilla", "speculators"),
        ("no head", "vllm"),
        ("domino", "sglang"),
    ],
)
def test_an_export_drafts_as_its_source_does(kind, engine, folders, tmp_path):
    target, source = folders[0], folders[1][kind]
    export(source, tmp_path / "out", engine=engine, target=target)
    before, after = (smoke(folder, target, **RUN) for folder in (source, tmp_path / "out"))
    assert before.to_json()["per_position"] == after.to_json()["per_position"]


def test_a_config_without_the_heads_keys_runs_by_the_shapes(folders, tmp_path):
    target, source = folders[0], folders[1]["vanilla"]
    config = json.loads((source / "config.json").read_text())
    for section in (config, config["dflash_config"]):
        for key in [key for key in section if "markov" in key or "anchor" in key]:
            del section[key]
    (tmp_path / "config.json").write_text(json.dumps(config))
    report = smoke(source, target, config=tmp_path / "config.json", **RUN)
    assert report.acceptance_length == smoke(source, target, **RUN).acceptance_length
    (fallback,) = (found for found in report.findings if found.code == "config-fallback")
    assert "sample_from_anchor true" in fallback.message
