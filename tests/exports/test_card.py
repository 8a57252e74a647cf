import json
import re
import shlex

import pytest
from huggingface_hub import ModelCard

from dflash_forge import export, infer_config, smoke
from tests.support.cli import forge, refusal
from tests.support.models import random_drafter
from tests.support.targets import random_target, save_drafter, save_target

COUNT = {"acceptance_length": 9.5, "timed": False, "speedup": None}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """The target lies where the hub's cache would keep org/tiny."""
    folder = tmp_path_factory.mktemp("private")
    target = save_target(random_target(), folder / "models--org--tiny" / "snapshots" / "0")
    return save_drafter(random_drafter(), folder / "drafter"), target


@pytest.fixture(scope="module")
def measured(pair):
    report = smoke(*pair, prompts=["a secret prompt", "another"], max_new_tokens=8).to_json()
    path = pair[0].parent / "smoke.json"
    path.write_text(json.dumps(report))
    return path, report


def card_of(pair, out, *options, engine="vllm"):
    result = forge("export", pair[0], "--target", pair[1], "--for", engine, "-o", out, *options)
    assert result.status == 0, result
    return ModelCard.load(out / "README.md")


@pytest.mark.parametrize("engine", ["vllm", "speculators", "llama.cpp"])
def test_the_card_has_front_matter_and_figures_and_nothing_local(pair, measured, tmp_path, engine):
    card = card_of(pair, tmp_path / "out", "--figures", measured[0], engine=engine)
    assert card.data.base_model == "org/tiny"
    assert {"speculative-decoding", "dflash", engine} <= set(card.data.tags)
    assert f"| Acceptance length | {measured[1]['acceptance_length']:.2f} |" in card.text
    assert "could not be confirmed" not in card.text
    assert not re.search(f"private|secret|{re.escape(str(tmp_path.parent))}", card.content)


def test_each_engine_has_the_line_and_release_of_its_own_export(pair, tmp_path, monkeypatch):
    card = card_of(pair, tmp_path / "out", "--card")
    for engine in ("vllm", "sglang"):
        own = export(pair[0], tmp_path / engine, engine=engine, target=pair[1])
        line = own.command.replace(own.output, "./").replace(str(pair[1]), "org/tiny")
        assert f" {own.minimum_version.version} or later.\n\n```sh\n{line}\n```" in card.text
    monkeypatch.chdir(tmp_path / "out")
    conversions = re.findall(r"^dflash-forge (export .*)", card.text, re.MULTILINE)
    assert any("--for llama.cpp" in each for each in conversions)
    for each in conversions:
        words = [pair[1] if word == "org/tiny" else word for word in shlex.split(each)]
        assert forge(*words).status == 0


@pytest.mark.slow
def test_the_card_shows_what_tune_measured(pair, tmp_path):
    options = ["--target", pair[1], "--max-new-tokens", 8, "--time-here", "--json"]
    (tmp_path / "prompts.txt").write_text("one prompt\nanother\n")
    tuned = forge("tune", pair[0], "--prompts", tmp_path / "prompts.txt", *options)
    (tmp_path / "tune.json").write_text(tuned.stdout)
    card = card_of(pair, tmp_path / "out", "--figures", tmp_path / "tune.json")
    assert tuned.json["counts"]
    for count in tuned.json["counts"]:
        assert f" | {count['acceptance_length']:.2f} | {count['speedup']:.2f}x |" in card.text


def test_an_engine_with_a_known_fault_gets_a_caution(qwen36_weights, tmp_path):
    options = {"engine": "vllm", "target": "Qwen/Qwen3.6-27B", "card": True}
    export(qwen36_weights, tmp_path / "out", **options)
    text = (tmp_path / "out" / "README.md").read_text()
    assert "--engine z-lab` warns of" in text  # its loop cannot rewind a recurrent target
    assert "--engine vllm` warns of" not in text
    assert "matched by shape alone" in text


def test_a_target_without_a_hub_id_is_not_named(pair, tmp_path):
    target = save_target(random_target(), tmp_path / "my-secret-tune")
    report = export(pair[0], tmp_path / "out", engine="vllm", target=target, card=True)
    assert "card-target-unnamed" in [found.code for found in report.findings]
    assert "secret" not in (tmp_path / "out" / "README.md").read_text()


def test_assumed_values_are_called_so(pair, tmp_path):
    config = tmp_path / "config.json"
    infer_config(*pair, overrides={"mask_token_id": 5}, output=config)
    card = card_of(pair, tmp_path / "out", "--card", "--config", config)
    assert re.search("assumed, not measured: .*`target_layer_ids`", card.text)


@pytest.mark.parametrize(
    "change",
    [
        {"target": "org/other"},
        {"format": "dflash-forge-probe"},
        {"config": {"dflash_config": {"target_layer_ids": [77]}}},
        {"verdict": "misconfigured"},
        {"block_size": 16},
        {"format": "dflash-forge-tune", "counts": [{"drafts": 15, **COUNT}]},
    ],
)
def test_figures_of_something_else_are_refused(pair, measured, tmp_path, change):
    (report := tmp_path / "report.json").write_text(json.dumps(measured[1] | change))
    options = ["--for", "vllm", "-o", tmp_path / "out", "--figures", report]
    assert refusal("export", pair[0], "--target", pair[1], *options)["code"] == (
        "card-figures-unusable"
    )
    assert not (tmp_path / "out").exists()


def test_figures_of_another_checkpoint_are_refused(pair, measured, tmp_path):
    other = save_drafter(random_drafter(seed=1), tmp_path / "other")
    options = ["--for", "vllm", "-o", tmp_path / "out", "--figures", measured[0]]
    assert refusal("export", other, "--target", pair[1], *options)["code"] == (
        "card-figures-unusable"
    )


def test_the_card_says_that_older_figures_are_unchecked(pair, measured, tmp_path):
    (path := tmp_path / "old.json").write_text(json.dumps(measured[1] | {"subject": None}))
    report = export(pair[0], tmp_path / "out", engine="vllm", target=pair[1], figures=path)
    assert ("report-unchecked", "warning") in [(x.code, x.severity) for x in report.findings]
    assert "could not be confirmed" in (tmp_path / "out" / "README.md").read_text()


def test_force_replaces_only_a_card_that_export_wrote(pair, tmp_path):
    out = tmp_path / "out"
    card_of(pair, out, "--card")
    card_of(pair, out, "--card", "--force")
    (out / "README.md").write_text("My own words.")
    refusal("export", pair[0], "--target", pair[1], "--for", "vllm", "-o", out, "--card", "--force")
    assert card_of(pair, out, "--force").text.strip() == "My own words."
