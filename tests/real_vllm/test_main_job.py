"""From bare weights to a measured server, by the README's commands and those that are printed."""

import json
import re
import shutil
from pathlib import Path

import pytest

from tests.real_vllm.server import WITHOUT_VERSION, serving
from tests.support.cli import follower, forge
from tests.support.reciting import VARIANTS, save_reciting_target, trained_drafter
from tests.support.targets import save_drafter

pytestmark = pytest.mark.vllm

NEWEST, OLDEST = "0.36.0", "the oldest that export names"
EXAMPLE = Path(__file__).parents[2] / "examples" / "smollm2-135m"
STEPS, PARITY = "--per-request-spec-decode-metrics detailed", ("--parity", "--device", "cpu")


@pytest.fixture(autouse=True)
def bare(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bare").mkdir()


def report(*words):
    outcome = forge(*words, "--json")
    assert outcome.status == 0, outcome.stdout
    return outcome.json


def exported(target, release):
    """The printed launch line, and the release to start it on."""
    user = follower(TARGET=str(target), ENGINE="vllm")
    step = user.until_exported("dflash-forge inspect bare/model.safetensors")
    assert "infer-config" in [each.name for each in user.steps]
    needed = re.search(r"needs: +vllm (\S+) or later", step.stdout)[1]
    return step.launch_line, step.words[-1], needed if release == OLDEST else release


def served_example(flags="", *options):
    shutil.copy(EXAMPLE / "model.safetensors", "bare")
    line, folder, release = exported("HuggingFaceTB/SmolLM2-135M-Instruct", NEWEST)
    with serving(line + flags, release) as server:
        return folder, report("probe", server.url, "--config", folder, *options)


@pytest.mark.model
def test_the_example_is_served_within_two_percent_of_smoke():
    """In float32, where no near-tie makes the two write other text."""
    folder, probe = served_example(f" --dtype float32 {STEPS}", *PARITY, "--max-new-tokens", 48)
    assert (probe["parity"]["outcome"], probe["parity"]["agreement"]) == ("as-written", 1)
    smoke = report("smoke", folder, "--device", "cpu")
    assert (smoke["verdict"], probe["failed_prompts"]) == ("healthy", [])
    assert probe["acceptance_length"] == pytest.approx(smoke["acceptance_length"], rel=0.02)


@pytest.mark.model
@pytest.mark.slow
def test_in_bfloat16_smoke_agrees_on_the_servers_own_replies():
    folder, probe = served_example()
    replies = [
        {"messages": [*each["messages"], {"role": "assistant", "content": each["text"]}]}
        for each in probe["prompts"]
    ]
    Path("replies.json").write_text(json.dumps(replies))
    smoke = report("smoke", folder, "--device", "cpu", "--text", "replies.json")
    assert probe["acceptance_length"] == pytest.approx(smoke["acceptance_length"], rel=0.02)


@pytest.mark.model
@pytest.mark.slow
def test_a_nameless_servers_fault_is_found_from_its_steps_and_cured():
    user, asked = follower(), ("--config", EXAMPLE, *PARITY, "--json")
    line = user.type(f"dflash-forge export {EXAMPLE} --for vllm -o served").launch_line
    with serving(f"{line} {WITHOUT_VERSION}", "0.21.0") as server:
        found = forge("probe", server.url, *asked).json
    assert (found["versions"]["vllm"], found["verdict"]) == (None, "misconfigured")
    assert found["parity"]["reading"]["name"] == "vllm/taps-early"
    cure = user.type(re.search("`(.+)`", found["findings"][0]["fix"])[1])
    with serving(cure.launch_line, "0.21.0") as server:
        assert forge("probe", server.url, *asked).json["parity"]["outcome"] == "as-written"


@pytest.mark.parametrize("release", [NEWEST, OLDEST])
@pytest.mark.parametrize(
    "variant",
    ["dflash", *(pytest.param(name, marks=pytest.mark.slow) for name in ("dflash2", "dspark"))],
)
def test_every_command_agrees_with_the_server(variant, release):
    target = save_reciting_target(Path("target").absolute(), stops=True)
    trained = save_drafter(trained_drafter(**VARIANTS[variant]), Path("trained"))
    shutil.copy(trained / "model.safetensors", "bare")
    line, folder, release = exported(target, release)
    pair, text = (folder, "--target", target), ("--max-new-tokens", 110)
    smoke = report("smoke", *pair, *text, "--device", "cpu")
    length = pytest.approx(smoke["acceptance_length"], rel=0.02)
    assert smoke["acceptance_length"] > 2

    with serving(line, release) as server:
        probe = report("probe", server.url, *text)
        assert probe["acceptance_length"] == length
        for theirs, ours in zip(probe["prompts"], smoke["prompts"], strict=True):
            assert theirs["text"] in (ours["text"], ours["text"][:-1])  # it drops the stop token
        replayed = report("smoke", *pair, *text, "--server", server.url)
        assert (replayed["acceptance_length"], replayed["own_share"]) == (length, 1)
        steps = report("probe", server.url, "--config", *pair, *text, *PARITY)["parity"]
        assert steps["agreement"] > 0.98 and steps["outcome"] != "differs"
        tune = report("tune", *pair, *text, "--server", server.url)
        most = tune["counts"][-1]
        assert [timing["drafts"] for timing in tune["timings"]] == [most["drafts"]]
        assert most["acceptance_length"] == length

    user = follower()
    planned = user.type(
        f"dflash-forge trace --target {target} --states states -o t --max-new-tokens 110"
    )
    line, fetch = planned.stdout.strip().split("\n\n")[-2:]
    with serving(line, release) as server:
        fetched = user.type(fetch.replace("http://127.0.0.1:8000", server.url))
    assert fetched.status == 0, user.transcript
    traced = report("smoke", *pair, "--trace", "t", "--device", "cpu")
    assert (traced["acceptance_length"], traced["own_share"]) == (length, 1)
