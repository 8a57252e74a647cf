"""Files that an earlier release wrote still open, and mean what they meant."""

import re
from pathlib import Path

import pytest

import dflash_forge as api
from tests.release import surface
from tests.support.cli import forge
from tests.support.engine_servers import Vllm

pytestmark = pytest.mark.usefixtures("files")


@pytest.fixture
def readings(release):
    return surface.load(release / "readings.json")


@pytest.mark.parametrize("stored", ["inferred/config.json -w drafter", "gguf/drafter.gguf"])
def test_it_validates_against_the_target_that_its_note_names(stored):
    outcome = surface.run(f"validate {stored} --json")
    assert (outcome.status, outcome.json["target"]) == (0, surface.TARGET), outcome.stdout


def test_the_config_means_what_it_did():
    config = surface.load("inferred/config.json")
    taps = config["dflash_config"]["target_layer_ids"]
    overrides = {key: config[key] for key in ("block_size", "rope_theta")}
    overrides |= {
        "target_layer_ids": taps,
        "mask_token_id": config["dflash_config"]["mask_token_id"],
    }
    api.infer_config(
        "drafter/model.safetensors",
        target="target",
        overrides=overrides,
        write=True,
        output="new.json",
    )
    assert forge("diff", "inferred/config.json", "new.json").status == 0
    assert forge("diff", "inferred/config.json", "drafter/config.json").status == 1


def test_the_gguf_holds_the_drafter_that_was_exported():
    stored = api.inspect("gguf/drafter.gguf", scan=True)
    assert stored.ok and stored.geometry == api.inspect("drafter").geometry
    same = forge("diff", "gguf/drafter.gguf", "drafter", "--values")
    assert same.status == 0, same.text
    assert forge("diff", "gguf/drafter.gguf", "other", "--values").status == 1


@pytest.fixture
def every_reply_counts(monkeypatch):
    """One stored reply is a loop, which the releases did not yet leave out of their figures."""
    monkeypatch.setattr("dflash_forge.measure.score.has_degenerate_reply", lambda _: False)


def test_the_trace_replays_to_the_same_figures(readings, every_reply_counts):
    pytest.importorskip("torch")
    report = surface.run(f"{surface.COMMANDS['smoke']} --json").json
    for now, then in ((report, readings["replay"]), (report["against"], readings["against"])):
        assert surface.figures(now) == {key: pytest.approx(value) for key, value in then.items()}


def test_probe_reads_the_smoke_report():
    smoke = surface.load("smoke.json")
    with Vllm() as server:
        report = forge("probe", server.url, "--smoke", "smoke.json", "--json").json
    replayed = server.bodies[:-2]  # the others ask whether it thinks by default
    assert [body["messages"] for body in replayed] == [p["messages"] for p in smoke["prompts"]]
    assert report["smoke"]["acceptance_length"] == smoke["acceptance_length"]
    assert report["settings"]["max_new_tokens"] == smoke["max_new_tokens"]
    assert report["diagnosis"] == surface.load("probe.json")["diagnosis"]


@pytest.mark.parametrize("command", ["smoke", "recover", "probe"])
def test_a_report_renders_with_its_figures(command, readings):
    report = surface.load(f"{command}.json")
    page = api.markdown_report(command, report)
    assert f"{report['acceptance_length']:.2f}" in page
    numbers = re.compile(r"\d+(?:\.\d+)?")
    assert not set(numbers.findall(" ".join(readings["pages"][command]))) - set(
        numbers.findall(page)
    )


def stored(name):
    if not Path(name).exists():
        pytest.skip(f"this release wrote no {name}")
    return surface.load(name)


def test_the_manifest_and_vllms_files_give_the_trace(readings, every_reply_counts):
    stored("states/manifest.json")
    assert surface.run("trace -t target --states states -o new.trace").status == 0
    report = surface.run("smoke drafter -t target --trace new.trace --device cpu --json").json
    assert surface.figures(report) == {k: pytest.approx(v) for k, v in readings["replay"].items()}


def test_the_compare_report_renders_with_its_ranking():
    report = stored("compare.json")
    page = api.markdown_report("compare", report)
    assert [f"{each['acceptance_length']:.2f}" in page for each in report["ranking"]] == [True] * 2


def test_the_smoke_report_gives_figures_for_its_own_config_alone():
    line = f"export drafter -t {surface.TARGET} --for vllm --figures smoke.json --json"
    own = surface.run(f"{line} -o own")
    assert own.status == 0
    assert ("report-unchecked" in own.codes) == ("subject" not in surface.load("smoke.json"))
    other = surface.run(f"{line} -o another --config inferred/config.json")
    assert other.codes == ["card-figures-unusable"]


def test_the_tune_report_gives_its_timings_and_its_figures():
    report = stored("tune.json")
    again = surface.run("tune drafter -t target --trace smoke.trace --timings tune.json --json")
    speeds = [[each["step_seconds"] for each in r["timings"]] for r in (again.json, report)]
    assert speeds[0] == speeds[1] != []
    assert ("report-unchecked" in again.codes) == ("subject" not in report)
    api.export("drafter", "out", engine="vllm", target=surface.TARGET, figures=["tune.json"])
    for page in (api.markdown_report("tune", report), Path("out/README.md").read_text()):
        assert f"{report['counts'][-1]['acceptance_length']:.2f}" in page
