"""From a symptom to a healthy, exported drafter, by the printed commands alone."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

from tests.journeys.world import DecodingVllm
from tests.support.cli import follower, forge
from tests.support.reciting import TAPS, save_reciting_target, trained_drafter
from tests.support.targets import save_drafter
from tests.support.validate import TRUE, changed

NEWEST = "0.35.0"

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    target = save_reciting_target(folder / "target")
    return target, save_drafter(trained_drafter(), folder / "drafter")


@pytest.fixture
def drafter(pair, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(pair[1], tmp_path / "my drafter")


@pytest.fixture
def user(pair, drafter):
    return follower(DRAFTER=str(drafter), TARGET=str(pair[0]), ENGINE="vllm")


def own_line(pair, drafter):
    settings = {"method": "dflash", "model": str(drafter), "num_speculative_tokens": 7}
    return shlex.join(["vllm", "serve", str(pair[0]), "--speculative-config", json.dumps(settings)])


def assert_cured(user, exported, version=NEWEST):
    with DecodingVllm(exported.launch_line, version) as server:
        report = forge("probe", server.url, "--json").json
    assert report["verdict"] == "healthy", user.transcript
    assert all(step.status != 2 for step in user.steps), user.transcript
    folder = json.loads(shlex.split(exported.launch_line)[-1])["model"]
    config = json.loads(Path(folder, "config.json").read_text())
    assert config["dflash_config"]["target_layer_ids"] == list(TAPS)


def follow_from_a_slow_server(user, line, version):
    with DecodingVllm(line, version) as server:
        exported = user.until_exported(f"dflash-forge probe {server.url}")
    assert user.steps[0].status == 1, user.transcript
    return exported


def test_wrong_taps(user, pair, drafter):
    config = json.loads((drafter / "config.json").read_text())
    config["dflash_config"]["target_layer_ids"] = [2, 3]
    (drafter / "config.json").write_text(json.dumps(config))
    assert_cured(user, follow_from_a_slow_server(user, own_line(pair, drafter), NEWEST))
    assert "recover" in [step.name for step in user.steps]


def test_a_misconfigured_drafter_is_mended_without_a_search(user, drafter):
    config = json.loads((drafter / "config.json").read_text())
    config["dflash_config"]["target_layer_ids"] = [2, 3]
    (drafter / "config.json").write_text(json.dumps(config))
    exported = user.until_exported("dflash-forge smoke DRAFTER --target TARGET")
    assert "infer-config" in [step.name for step in user.steps], user.transcript
    assert_cured(user, exported)


def test_one_wrong_size(user, drafter):
    config = json.loads((drafter / "config.json").read_text())
    (drafter / "config.json").write_text(json.dumps(config | {"intermediate_size": 7}))
    user.until_exported("dflash-forge smoke DRAFTER --target TARGET")
    assert [step.name for step in user.steps[:2]] == ["smoke", "validate"]
    assert json.loads((drafter / "config.json").read_text()) == config


def test_a_config_copied_from_another_size(user, drafter):
    (drafter / "config.json").write_text(json.dumps(changed({}, TRUE)))
    exported = user.until_exported("dflash-forge validate DRAFTER --target TARGET")
    assert user.steps[0].status == 1
    assert_cured(user, exported)


def test_a_bare_file(user, drafter):
    (drafter / "config.json").unlink()
    weights = (drafter / "model.safetensors").rename(drafter / "epoch 3.safetensors")
    assert_cured(user, user.until_exported(f"dflash-forge inspect {shlex.quote(str(weights))}"))


def test_a_sound_config_on_a_faulty_release(user, pair, drafter):
    before = (drafter / "config.json").read_bytes()
    exported = follow_from_a_slow_server(user, own_line(pair, drafter), "0.20.1")
    assert_cured(user, exported, "0.20.1")
    assert "recover" not in [step.name for step in user.steps]
    assert (drafter / "config.json").read_bytes() == before
