"""Drafters as they are published: as GGUF, as a pickle, or in their target's dflash/ folder."""

import json
import os
import re
import shlex
import shutil
import zipfile
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file

from dflash_forge import export, smoke
from tests.support.checkpoints import write_target
from tests.support.cli import forge, refusal
from tests.support.models import random_drafter
from tests.support.targets import random_target, save_drafter, save_target
from tests.support.validate import FAULTS, write_as_gguf, write_drafter

URL = "https://huggingface.co/org/"
RUN = {"prompts": ["abc def", "a question"], "max_new_tokens": 6, "device": "cpu"}


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """One tiny drafter in each form, by the name of its repo."""
    root = tmp_path_factory.mktemp("published")
    target = save_target(random_target(), root / "target")
    plain = save_drafter(random_drafter(), root / "plain")
    shutil.copytree(plain, shutil.copytree(target, root / "both") / "dflash")
    weights = load_file(plain / "model.safetensors")
    for name in ("bin", "old", "zipped", "shards", "steps"):
        (root / name).mkdir()
        shutil.copy(plain / "config.json", root / name)
    for name in ("bin/pytorch_model.bin", "steps/step 1.pt", "steps/step2.pt"):
        torch.save(weights, root / name)
    torch.save(weights, root / "old/drafter.pt", _use_new_zipfile_serialization=False)
    with (
        zipfile.ZipFile(root / "bin/pytorch_model.bin") as stored,
        zipfile.ZipFile(root / "zipped/drafter.pt", "w", zipfile.ZIP_DEFLATED) as packed,
    ):
        for name in stored.namelist():
            packed.writestr(name, stored.read(name))
    shards = {n: f"pytorch_model-0000{1 + i % 2}-of-00002.bin" for i, n in enumerate(weights)}
    for shard in set(shards.values()):
        torch.save({n: weights[n] for n in weights if shards[n] == shard}, root / "shards" / shard)
    (root / "shards/pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shards}))
    export(plain, root / "gguf", target=target, engine="llama.cpp")
    for kind in ("F16", "BF16"):
        (root / "quants").mkdir(exist_ok=True)
        shutil.copy(next((root / "gguf").glob("*.gguf")), root / f"quants/drafter-{kind}.gguf")
    return root


@pytest.fixture
def repos(hub, published, tmp_path, monkeypatch):
    hub.repos = {(f"org/{each.name}", "main"): each for each in published.iterdir()}
    monkeypatch.chdir(tmp_path)
    (tmp_path / "target").symlink_to(published / "target")
    return hub


def downloaded():
    return {path.name for path in Path(constants.HF_HUB_CACHE).glob("*/snapshots/*/**/*.*")}


def ran(*words):
    outcome = forge(*words, "--json")
    assert outcome.status == 0, outcome.text
    return outcome.json


FORMS = [
    *("org/gguf", "org/quants:f16", "org/quants/drafter-BF16.gguf"),
    *("org/bin", "org/shards", "org/steps/step2.pt", "org/both/dflash"),
]


@pytest.mark.parametrize(
    "name",
    [*FORMS, "hf.co/org/quants:BF16", f"{URL}both/tree/main/dflash", "hf://org/both/dflash/@main"],
)
def test_header_commands_take_each_form_and_download_nothing(repos, published, name):
    assert ran("inspect", name)["geometry"] == ran("inspect", published / "plain")["geometry"]
    assert ran("infer-config", name, "-t", "target")["variant"] == "dflash"
    assert ran("diff", name, name)["differences"] == []
    assert forge("doctor", name, "target", "--json").json["things"][0]["kind"] == "drafter"
    checked = ran("validate", name, "-t", "target")
    printed = shlex.split(checked["next_command"])[2:]
    assert ran("validate", *printed)["config"] == checked["config"]
    assert not downloaded()


@pytest.mark.slow
@pytest.mark.parametrize("name", [*FORMS, "org/old", "org/zipped"])
def test_each_form_runs_as_the_plain_one_and_then_offline(repos, published, monkeypatch, name):
    def weights_run(drafter):
        return smoke(drafter, "target", **RUN).subject.weights

    assert weights_run(name) == (expected := weights_run(published / "plain"))
    assert len({n.partition("-0")[0] for n in downloaded() if not n.endswith(".json")}) == 1
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "drafter-not-live" in forge("validate", name, "-t", "target", "--json").codes
    assert weights_run(name) == expected


@pytest.mark.parametrize("name", ["org/bin", "org/shards", "org/both"])
def test_an_export_holds_the_published_values(repos, published, name):
    ran("export", name, "-t", "target", "--for", "sglang", "-o", "out")
    ours, theirs = (load_file(x / "model.safetensors") for x in (Path("out"), published / "plain"))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("name", ["org/quants", "org/quants:Q4_K_M", "org/steps", "steps"])
def test_several_candidates_are_listed_so_that_each_can_be_pasted(repos, published, name):
    Path("steps").symlink_to(published / "steps")
    finding = refusal("infer-config", name, "-t", "target")
    choices = shlex.split(finding["fix"].partition(": ")[2].replace(", ", " "))
    assert (finding["code"], len(choices)) == ("checkpoint-ambiguous", 2)
    assert [ran("inspect", each)["checkpoint"] for each in choices] == choices


def test_a_large_file_is_read_only_at_its_start(hub, tmp_path):
    hub.repos["org/large", "main"] = tmp_path
    write_as_gguf(tmp_path / "d.gguf")
    weights = {"fc.weight": torch.zeros(2**24, dtype=torch.uint8)}
    torch.save(weights, tmp_path / "d.pt")
    assert ran("inspect", "org/large/d.gguf")["size_bytes"] > 3e9
    assert ran("inspect", "org/large/d.pt")["size_bytes"] == (tmp_path / "d.pt").stat().st_size
    assert hub.bytes_sent <= 2**24 + 2**22


def test_a_pickle_on_the_hub_runs_no_code(hub, tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    hub.repos["org/code", "main"] = tmp_path
    torch.save({"fc.weight": torch.zeros(1), "call": Call()}, tmp_path / "d.pt")
    assert refusal("inspect", "org/code")["code"] == "checkpoint-pickle"
    assert not (tmp_path / "ran").exists()


def test_the_drafter_among_a_targets_gguf_files_is_chosen(repos, published, tmp_path):
    (folder := tmp_path / "mixed").mkdir()
    (folder / "Model-F16.gguf").touch()
    shutil.copy(published / "quants/drafter-F16.gguf", folder / "dflash-Model-F16.gguf")
    repos.repos["org/mixed", "main"] = folder
    line = "llama-server -m m.gguf -hfd org/mixed:F16 --spec-type draft-dflash"
    for given in (["org/mixed"], ["org/mixed:F16"], ["--command", line]):
        report = forge("validate", *given, "-t", "target", "--json").json
        assert report["weights"] == f"{URL}mixed/blob/main/dflash-Model-F16.gguf"


@pytest.mark.parametrize("name", ["org/both", "org/both/dflash", "both", "both/dflash"])
def test_a_drafter_in_its_targets_folder_knows_its_target(repos, published, name):
    Path("both").symlink_to(published / "both")
    report = ran("validate", name)
    assert report["target"].endswith("both") and report["config"].endswith("dflash/config.json")
    assert ran("infer-config", name, "-o", "inferred.json")["target"] == report["target"]
    assert refusal("infer-config", "org/bin")["code"] == "target-not-given"


def test_inspecting_a_target_leads_to_the_drafter_that_it_keeps(repos):
    assert ran(*shlex.split(ran("inspect", "org/both")["next_command"])[1:])["variant"] == "dflash"
    assert ran("inspect", "org/target")["next_command"] is None


def test_offline_a_quantization_that_is_not_cached_is_not_said_to_be_absent(repos, monkeypatch):
    ran("export", "org/quants:F16", "-t", "target", "--for", "vllm", "-o", "out")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert refusal("inspect", "org/quants:BF16")["code"] == "hub-offline"


def test_a_drafter_is_not_taken_for_the_target_of_its_dflash_folder(published, tmp_path):
    outer = shutil.copytree(published / "plain", tmp_path / "outer")
    shutil.copytree(published / "plain", outer / "dflash")
    assert ran("validate", outer)["config"] == str(outer / "config.json")
    assert ran("validate", outer / "dflash")["target"] is None


@pytest.mark.parametrize("name", ["org/both", "org/both/dflash"])
def test_an_engine_does_not_look_into_a_repos_dflash_folder(repos, name):
    speculation = json.dumps({"method": "dflash", "model": name, "num_speculative_tokens": 3})
    line = shlex.join(["vllm", "serve", "org/both", "--speculative-config", speculation])
    assert forge("validate", "--command", line).status


@pytest.mark.parametrize("name", ["runs/a/checkpoint-5", "target/a/model.safetensors"])
def test_a_mistyped_path_is_not_sent_to_the_hub(repos, name):
    assert refusal("validate", name)["code"] == "file-not-found"
    assert not repos.requests


def test_a_copy_to_mend_leaves_the_target_on_the_hub(hub, tmp_path):
    folder = hub.repos["org/both", "main"] = write_target(tmp_path / "both", 5120, 64, 248320)
    write_drafter(folder / "dflash", FAULTS["head_dim 160"].config)
    cure = "\n".join(forge("doctor", "org/both/dflash", "--json").json["cure"])
    assert re.search(r"^hf download org/both --include 'dflash/\*' --local-dir", cure, re.M)
