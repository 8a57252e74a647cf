"""From bare weights to a measured server, by the README's commands and those that are printed."""

import re
import shutil
from pathlib import Path

import pytest

from tests.real_vllm.server import serving
from tests.support.cli import follower, forge
from tests.support.models import CHAINED, DFLASH2
from tests.support.reciting import save_reciting_target, trained_drafter
from tests.support.targets import save_drafter

pytestmark = pytest.mark.vllm

NEWEST, OLDEST = "0.36.0", "the oldest that export names"
EXAMPLE = Path(__file__).parents[2] / "examples" / "smollm2-135m"
VARIANTS = {
    "dflash": {},
    "dflash2": DFLASH2
    | {"layer_types": ("sliding_attention",), "sliding_window": 2048, "is_causal": False},
    "dspark": CHAINED["vanilla"] | {"block_size": 7},
}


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
    needed = re.search(r"needs +vllm (\S+) or later", step.stdout)[1]
    return step.launch_line, step.words[-1], needed if release == OLDEST else release


@pytest.mark.model
@pytest.mark.parametrize("release", [NEWEST, pytest.param(OLDEST, marks=pytest.mark.slow)])
def test_the_example_is_served_within_two_percent_of_smoke(release):
    shutil.copy(EXAMPLE / "model.safetensors", "bare")
    line, folder, release = exported("HuggingFaceTB/SmolLM2-135M-Instruct", release)
    # In bfloat16, as vLLM runs this target: float32 breaks ties otherwise, and writes other text.
    smoke = report("smoke", folder, "--device", "cpu", "--dtype", "bfloat16")
    with serving(line, release) as server:
        probe = report("probe", server.url)
    print(
        "FIGURE",
        release,
        smoke["acceptance_length"],
        probe["acceptance_length"],
        smoke["steps"],
        probe["steps"],
        [a["text"] == b["text"] for a, b in zip(smoke["prompts"], probe["prompts"], strict=True)],
    )
    assert probe["verdict"] == "healthy"
    assert probe["acceptance_length"] == pytest.approx(smoke["acceptance_length"], rel=0.02)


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
        print("FIGURE", release, smoke["acceptance_length"], probe["acceptance_length"])
        assert probe["acceptance_length"] == length
        assert [p["text"] for p in probe["prompts"]] == [p["text"] for p in smoke["prompts"]]
        replayed = report("smoke", *pair, *text, "--server", server.url)
        assert (replayed["acceptance_length"], replayed["own_share"]) == (length, 1)
        tune = report("tune", *pair, *text, "--server", server.url)
        assert [timing["drafts"] for timing in tune["timings"]] == [7]
        assert tune["counts"][6]["acceptance_length"] == length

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
