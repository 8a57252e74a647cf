import json
import os
import subprocess
import sys
import threading

import pytest
from huggingface_hub import constants

from dflash_forge import ForgeError, infer_config
from dflash_forge.checkpoint.open import local_checkpoint, local_copy
from dflash_forge.core import hub as hub_module
from dflash_forge.targets import load
from dflash_forge.targets.load import load_target
from tests.support.checkpoints import drafter_shapes, write_shards, write_sparse, write_target
from tests.support.cli import forge, refusal, refused
from tests.support.hub_server import running_hub

BAD_TOKEN = "Invalid credentials in Authorization header"
DISABLED = "Access to this resource is disabled."


@pytest.fixture
def served(hub, qwen36_weights):
    hub.repos["org/drafter", "main"] = qwen36_weights.parent
    return hub


def taps(source):
    return forge("inspect", source, "--json").json["geometry"]["num_taps"]


def test_only_the_header_is_fetched(served):
    report = forge("inspect", "org/drafter", "--json").json
    assert (report["size_bytes"], report["tensor_count"]) == (3_460_432_504, 58)
    assert served.bytes_sent <= 2**16


def test_a_header_longer_than_the_first_request(hub, tmp_path):
    write_sparse(tmp_path / "r/model.safetensors", drafter_shapes(layers=100))
    hub.repos["org/deep", "main"] = tmp_path / "r"
    assert forge("inspect", "org/deep", "--json").json["geometry"]["num_hidden_layers"] == 100


def test_a_server_that_ignores_range_is_hung_up_on(served):
    served.honours_range = False
    assert taps("org/drafter") == 5
    assert served.bytes_sent < 100e6


@pytest.mark.parametrize(
    "source",
    [
        "https://huggingface.co/org/drafter",
        "huggingface.co/org/drafter/tree/main",
        "https://hf.co/org/drafter/blob/main/model.safetensors",
        "https://huggingface.co/org/drafter/resolve/main/model.safetensors?download=true",
        "https://huggingface.co/org/drafter/blob/main/config.json",
        "hf://org/drafter",
        " org/drafter/ ",
    ],
)
def test_pasted_urls_name_the_repo(served, source):
    assert taps(source) == 5


def test_revisions(served, tmp_path):
    old = write_sparse(tmp_path / "old/model.safetensors", drafter_shapes(taps=2))
    served.repos["org/drafter", "refs/pr/1"] = old.parent
    assert taps("org/drafter@refs/pr/1") == 2
    assert taps("https://huggingface.co/org/drafter/tree/refs%2Fpr%2F1") == 2
    assert refusal("inspect", "org/drafter@nope")["code"] == "hub-revision-not-found"


def test_shards_and_unusual_file_names(hub, tmp_path):
    hub.repos["org/sharded", "main"] = write_shards(tmp_path / "s", drafter_shapes(), 3).parent
    hub.repos["org/named", "main"] = tmp_path / "n"
    write_sparse(tmp_path / "n/my drafter.safetensors", drafter_shapes(taps=4))
    assert (taps("org/sharded"), taps("org/named")) == (3, 4)
    (tmp_path / "s/model-00002-of-00003.safetensors").unlink()
    assert refusal("inspect", "org/sharded")["code"] == "shard-missing"


def test_a_gated_repo_needs_the_token(served, monkeypatch):
    served.token = "hf_secret"
    finding = refusal("inspect", "org/drafter")
    assert finding["code"] == "hub-gated"
    assert "hf auth login" in finding["fix"]
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    assert taps("org/drafter") == 5


def test_a_redirect_keeps_the_range_and_drops_the_token(served, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    with running_hub() as storage:
        storage.repos, served.redirect_to = served.repos, storage.url
        assert taps("org/drafter") == 5
    ((_, headers),) = storage.requests
    assert "range" in map(str.lower, headers)
    assert "hf_secret" not in str(headers)


@pytest.mark.parametrize(
    ("reply", "code", "advice"),
    [
        ((401, {"X-Error-Code": "RepoNotFound"}), "hub-not-found", "spelling"),
        ((401, {}), "hub-not-found", "spelling"),
        ((401, {"X-Error-Message": BAD_TOKEN}), "hub-forbidden", "token"),
        ((403, {}), "hub-forbidden", "token"),
        ((429, {"Retry-After": "42"}), "hub-rate-limited", "42 seconds"),
        ((429, {"RateLimit": '"resolvers";r=0;t=55'}), "hub-rate-limited", "55 seconds"),
        ((402, {"X-Error-Code": "EgressLimitReached"}), "hub-egress-limit", "allowance"),
        ((403, {"X-Error-Message": DISABLED}), "hub-disabled", "another repo"),
        ((503, {}), "hub-unreachable", "network"),
        ((200, {}, b"<!DOCTYPE html><title>Log in</title>"), "file-html", "hf download"),
    ],
)
def test_each_refusal_has_its_own_advice(hub, reply, code, advice):
    hub.reply = reply
    finding = refusal("inspect", "org/drafter")
    assert finding["code"] == code
    assert advice in finding["fix"]


@pytest.mark.parametrize(
    "reply", [(408, {}), (429, {}), (500, {}), (503, {}), (206, {"Content-Length": 99}, b"cut off")]
)
def test_a_passing_failure_is_tried_again(served, reply):
    served.first_replies = [reply] * 3
    assert taps("org/drafter") == 5


@pytest.mark.parametrize("reply", [(403, {}), (402, {}), (429, {"Retry-After": "300"})])
def test_what_a_retry_cannot_cure_is_asked_once(served, reply):
    served.reply = reply
    refusal("inspect", "org/drafter")
    assert len(served.requests) == 1


def test_a_listing_that_fails_is_not_taken_for_an_empty_repo(hub):
    hub.first_replies, hub.reply = [(404, {"X-Error-Code": "EntryNotFound"})] * 2, (503, {})
    assert refusal("inspect", "org/drafter")["code"] == "hub-unreachable"


def test_offline_mode_sends_nothing(served, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert refusal("inspect", "org/drafter")["code"] == "hub-offline"
    assert served.requests == []


def test_a_silent_server_is_given_up_on(served, monkeypatch):
    served.stall = threading.Event()
    monkeypatch.setattr(hub_module, "TIMEOUT_SECONDS", 0.2)
    monkeypatch.setattr(load, "PATIENCE_SECONDS", 0.05)
    assert load_target("Qwen/Qwen3.6-27B").origin == "bundled"
    assert refusal("inspect", "org/drafter")["code"] == "hub-unreachable"
    served.stall.set()


def test_the_live_config_wins_over_bundled_facts(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(load, "PATIENCE_SECONDS", 30)
    hub.repos["Qwen/Qwen3.6-27B", "main"] = write_target(tmp_path / "t", 5120, 65, 248320)
    target = load_target("Qwen/Qwen3.6-27B")
    assert (target.origin, target.num_hidden_layers) == ("hub", 65)
    with refused("hub-revision-not-found"):
        load_target("Qwen/Qwen3.6-27B@typo")


@pytest.fixture
def cached(hub, tmp_path):
    repo = tmp_path / "hub-cache/models--org--both"
    snapshot = write_target(repo / "snapshots" / ("a" * 40))
    (snapshot / "model.safetensors").symlink_to(write_sparse(repo / "blobs/1f", drafter_shapes()))
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text("a" * 40)
    hub.reply = (503, {})
    return snapshot


def test_the_cache_serves_when_the_hub_does_not(cached):
    assert taps("org/both") == 3
    target = load_target("org/both")
    assert (target.origin, target.name, target.hub_id) == ("hub cache", "org/both", "org/both")


@pytest.mark.parametrize(
    "line",
    [
        "inspect org/both",
        "infer-config org/both -t target -o new.json",
        "validate org/both",
        "diff org/both org/both",
        "export org/both -t target --for vllm -o out",
    ],
)
def test_a_cached_drafter_is_never_used_in_silence(cached, tmp_path, monkeypatch, line):
    monkeypatch.chdir(tmp_path)
    config = infer_config(cached, write_target(tmp_path / "target")).config
    (cached / "config.json").write_text(json.dumps(config))
    found = forge(*line.split(), "--json").json["findings"]
    (notice,) = [each for each in found if each["code"] == "drafter-not-live"]
    assert "HTTP 503" in notice["message"] and str(cached) in notice["message"]


@pytest.mark.parametrize("path", ["tree/main/v1.5", "blob/main/v1.5/model.safetensors"])
def test_a_folder_with_a_dot_is_not_taken_for_a_file(cached, path):
    write_sparse(cached / "v1.5" / "model.safetensors", drafter_shapes(taps=2))
    (cached / "model.safetensors").unlink()
    url = f"https://huggingface.co/org/both/{path}"
    assert local_checkpoint(url).folder == cached / "v1.5"
    assert taps(url) == 2


def test_a_failed_download_says_that_it_fell_back(cached):
    checkpoint = local_checkpoint("org/both")
    assert (checkpoint.folder, checkpoint.findings[0].code) == (cached, "drafter-not-live")
    assert local_copy("org/both", only=["config.json"]) == cached
    with pytest.raises(ForgeError, match="HTTP 503"):
        local_copy("org/both", only=["config.json", "other.gguf"])


def test_a_cached_pickle_keeps_its_own_findings(cached):
    import torch

    weights = {name: torch.zeros(shape) for name, shape in drafter_shapes().items()}
    torch.save({"ema": weights, "model": weights}, cached / "step.pt")
    report = forge("inspect", "https://hf.co/org/both/blob/main/step.pt", "--json").json
    assert {"drafter-not-live", "drafter-chosen"} <= {each["code"] for each in report["findings"]}


def test_a_download_cut_off_names_the_cause_or_uses_the_cache(served, cached, monkeypatch):
    def full_disk(*_, **__):
        raise OSError(28, "No space left on device")

    served.reply, served.repos["org/both", "main"] = None, cached
    monkeypatch.setattr("huggingface_hub.snapshot_download", full_disk)
    assert "No space left" in local_checkpoint("org/both").findings[0].message
    with pytest.raises(ForgeError, match="No space left") as caught:
        local_copy("org/drafter")
    assert caught.value.finding.code == "download-failed"


def test_an_empty_file_on_the_hub_is_named(served, qwen36_weights):
    os.truncate(qwen36_weights, 0)
    assert refusal("inspect", "org/drafter")["code"] == "file-empty"


def test_a_malformed_token_is_not_shown(served, monkeypatch):
    monkeypatch.setattr("huggingface_hub.utils.build_hf_headers", lambda **_: {"A": "hunter2\0\n"})
    assert "hunter2" not in str(refusal("inspect", "org/drafter"))


def test_hf_endpoint_is_obeyed(served, tmp_path):
    environment = {**os.environ, "HF_ENDPOINT": served.url, "HF_HOME": str(tmp_path / "home")}
    command = [sys.executable, "-m", "dflash_forge", "inspect", "org/drafter", "--json"]
    assert json.loads(subprocess.check_output(command, env=environment))["variant"] == "dflash"
