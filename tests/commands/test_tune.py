import json
import shlex
from xml.etree import ElementTree

import pytest

from dflash_forge.search.draft_count import StepCosts
from dflash_forge.search.timings import Timing
from tests.support.cli import assert_fits_schema, forge, refusal
from tests.support.engine_servers import Vllm
from tests.support.listing import listing
from tests.support.models import CHAINED
from tests.support.targets import fitted_drafter, save_config, save_drafter
from tests.support.validate import TARGET, write_drafter


def probed(folder, seconds):
    """A probe report for each draft count, whose steps take these many seconds."""
    flags = []
    for drafts, step in seconds.items():
        length = 2.0 if drafts else None
        report = {"format": "dflash-forge-probe", "version": 1, "drafts_per_step": drafts or None}
        report |= {"acceptance_length": length, "tokens_per_second": (length or 1) / step}
        (folder / f"{drafts}.json").write_text(json.dumps(report))
        flags += ["--timings", folder / f"{drafts}.json"]
    return flags


def tuned(run, *flags):
    outcome = forge("tune", run.late, *run.traced, *flags, "--json")
    assert_fits_schema(outcome.json, "tune")
    return outcome


def test_each_count_is_what_a_live_run_with_that_block_gives(run, tmp_path):
    counts = tuned(run).json["counts"]
    assert [count["drafts"] for count in counts] == [1, 2, 3, 4, 5]
    assert counts[4]["acceptance_length"] == run.smoke["acceptance_length"]
    short = save_config(run.spec, tmp_path / "short.json", block_size=3)
    live = forge("smoke", run.late, "--config", short, *run.live, "--json").json
    assert counts[1]["per_position"] == live["per_position"]


@pytest.mark.parametrize(
    ("kind", "most"), [("gated", 6), ("rnn after the anchor", 5), ("domino", 5)]
)
def test_a_chained_drafter_is_tuned_and_ranked_as_smoke_runs_it(run, tmp_path, kind, most):
    drafter = save_drafter(fitted_drafter(run.model, run.texts, 20, **CHAINED[kind]), tmp_path)
    counts = forge("tune", drafter, *run.traced, "--json").json["counts"]
    assert [len(count["per_position"]) for count in counts] == list(range(1, most + 1))
    (ranked,) = forge("compare", drafter, *run.traced, "--json").json["ranking"]
    live = forge("smoke", drafter, *run.live, "--json").json["acceptance_length"]
    assert 1 < live == counts[-1]["acceptance_length"] == ranked["acceptance_length"]


def test_without_timings_there_is_no_speed_and_no_recommendation(run):
    outcome = tuned(run)
    assert {(count["speedup"], count["tokens_per_second"]) for count in outcome.json["counts"]} == {
        (None, None)
    }
    assert outcome.json["recommended_drafts"] is None
    assert "steps-not-timed" in outcome.codes
    assert "plain steps" in forge("tune", run.late, *run.traced).text


@pytest.mark.parametrize(
    ("seconds", "best"),
    [
        ({0: 1.0, 1: 1.1, 5: 1.1}, 5),
        ({0: 1.0, 1: 1.1, 2: 1.1, 3: 9.0, 5: 9.5}, 2),
        ({0: 1.0, 1: 7.0, 5: 8.0}, 0),
        ({1: 1.1, 5: 1.1}, 5),
        ({0: 1.0, 3: 1.1}, None),
    ],
)
def test_the_fastest_count_is_recommended(run, tmp_path, seconds, best):
    report = tuned(run, *probed(tmp_path, seconds)).json
    assert report["recommended_drafts"] == best
    assert (report["command"] is None) == (best == 0)
    for count in report["counts"]:
        if count["drafts"] in seconds:
            expected = count["acceptance_length"] / seconds[count["drafts"]]
            assert count["speedup"] == (pytest.approx(expected) if 0 in seconds else None)


def test_costs_lie_on_lines_through_the_timed_counts():
    costs = StepCosts([Timing(drafts, step, 1, "") for drafts, step in ((2, 10), (4, 14), (6, 13))])
    assert [costs.seconds(drafts) for drafts in range(1, 8)] == [8, 10, 12, 14, 13.5, 13, 13]


@pytest.mark.parametrize("engine", ["vllm", "sglang", "llama.cpp"])
def test_the_printed_export_gives_the_printed_launch_line(run, tmp_path, monkeypatch, engine):
    monkeypatch.chdir(tmp_path)
    report = tuned(
        run, *probed(tmp_path, {1: 1.0, 2: 1.0, 3: 9.0, 5: 9.0}), "--engine", engine
    ).json
    exported = forge(*shlex.split(report["export_command"])[1:], "--json").json
    assert exported["command"] == report["command"]
    assert exported["draft_tokens"] == (3 if engine == "sglang" else 2)


def test_timing_here_covers_every_count_and_can_be_read_back(run, tmp_path):
    first = tuned(run, "--time-here")
    assert all(count["timed"] and count["speedup"] > 0 for count in first.json["counts"])
    (tmp_path / "tune.json").write_text(first.stdout)
    assert tuned(run, "--timings", tmp_path / "tune.json").json["counts"] == first.json["counts"]


def test_the_chart_lies_beside_the_page(run, tmp_path):
    page = tmp_path / "my page.md"
    forge(
        "tune", run.late, *run.traced, *probed(tmp_path, {0: 1, 1: 1.1, 5: 1.2}), "--report", page
    )
    assert "(my%20page.svg)" in page.read_text()
    bars = ElementTree.parse(page.with_suffix(".svg")).findall(".//{*}g/{*}rect")
    assert len(bars) == 10
    page.with_suffix(".svg").write_text("<svg>mine</svg>")
    assert (
        refusal("tune", run.late, *run.traced, "--report", page, "--force")["code"]
        == "output-is-input"
    )


@pytest.mark.parametrize("flags", [(), ("--memory-only",)])
def test_memory_needs_headers_only(tmp_path, flags):
    drafter = write_drafter(tmp_path)
    outcome = forge("tune", drafter, "-t", TARGET, "--context", 10_000, "--tp", 2, *flags, "--json")
    memory, size = outcome.json["memory"], (drafter / "model.safetensors").stat().st_size
    fc = 5 * 5120 * 5120 * 2  # every GPU holds the whole of it
    assert memory["weights_bytes"] == pytest.approx(fc + (size - fc) / 2, rel=1e-3)
    assert memory["cache_bytes"] == (4 * 2048 + 10_000) * 2 * 4 * 128 * 2
    convolution = (48 + 2 * 16) * 128 * (3 + 15) * 2
    assert memory["state_bytes_per_draft"] == 48 * (48 * 128 * 128 * 4 + convolution) // 2
    assert memory["target_tokens_lost"] == memory["total_bytes"] // (16 * 2 * 2 * 256 * 2)
    assert outcome.json["counts"] == []
    assert ("acceptance-not-measured" in outcome.codes) == (not flags)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_only_vllm_is_given_its_padding(on_paper, engine):
    memory = forge(*on_paper, "--engine", engine, "--json").json["memory"]
    parts = memory["cache_bytes"] + 15 * memory["state_bytes_per_draft"]
    cache = memory["total_bytes"] - memory["weights_bytes"]
    # What vLLM's planner gives for this pair: 92 blocks of 17 pages, less 46 of 16 smaller ones.
    assert cache == (92 * 62_390_272 - 46 * 54_525_952 if engine == "vllm" else parts)
    assert memory["padding_bytes"] == (cache - parts or None)


def test_a_report_without_a_speed_is_refused(run, tmp_path):
    (tmp_path / "smoke.json").write_text(json.dumps(run.smoke))
    assert (
        refusal("tune", run.late, *run.traced, "--timings", tmp_path / "smoke.json")["code"]
        == "timings-invalid"
    )


@pytest.mark.parametrize("concurrency", [1, 3])
def test_a_server_is_timed_at_its_own_count(run, concurrency):
    with Vllm() as server:
        report = tuned(run, "--server", server.url, "--concurrency", concurrency).json
        drafts = forge("probe", server.url, "--json").json["drafts_per_step"]
    (timing,) = report["timings"]
    assert (timing["drafts"], timing["concurrency"]) == (drafts, concurrency)
    assert (timing["source"], report["recommended_drafts"]) == (server.url, None)


@pytest.mark.parametrize(
    ("named", "meant"),
    [("", "vllm@0.28.0"), ("vllm", "vllm@0.28.0"), ("vllm@0.30.0",) * 2, ("sglang",) * 2],
)
def test_the_commands_are_for_the_release_that_the_server_runs(run, named, meant):
    engine = ("--engine", named) if named else ()
    with Vllm(pages={"/version": {"version": "0.28.0"}}) as server:
        words = shlex.split(tuned(run, "--server", server.url, *engine).json["export_command"])
    assert words[words.index("--for") + 1] == meant


def probe_into(path, server, *flags):
    path.write_text(forge("probe", server.url, *flags, "--json").stdout)
    return "--timings", path


def serving(model, **card):
    return Vllm(override=listing({"id": model, "owned_by": "vllm", **card}))


@pytest.fixture(scope="module")
def on_paper(tmp_path_factory):
    """tune for a drafter of which only the header is there."""
    drafter = write_drafter(tmp_path_factory.mktemp("paper"))
    return "tune", drafter, "-t", TARGET, "--memory-only"


def test_a_server_is_asked_as_the_stored_timings_were(run, tmp_path):
    (tmp_path / "prompts.txt").write_text("one\ntwo\n")
    asked = ("--prompts", tmp_path / "prompts.txt", "--max-new-tokens", 48)
    with Vllm(accepted=(0, 1, 2), width=2) as first, Vllm(accepted=(0, 4), width=5) as second:
        stored = probe_into(tmp_path / "two.json", first, *asked)
        report = tuned(run, "--server", second.url, *stored).json
    sent = [[(x["messages"], x["max_tokens"]) for x in each.bodies] for each in (first, second)]
    assert sent[1] == [each for each in sent[0] if each[1] == 48] and len(sent[1]) == 2
    assert [each["drafts"] for each in report["timings"]] == [2, 5]


@pytest.mark.parametrize(
    ("flags", "options", "named"),
    [
        (("--max-new-tokens", 128), {}, "max_new_tokens"),
        (("--temperature", 1), {}, "temperature"),
        (("--thinking",), {}, "thinking"),
        (("--prompts", "prompts.txt"), {}, "prompts"),
        ((), {"pages": {"/version": {"version": "0.28.0"}}}, "release"),
    ],
)
def test_unlike_timings_are_not_mixed(on_paper, tmp_path, monkeypatch, flags, options, named):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "prompts.txt").write_text("one\ntwo\n")
    with Vllm() as first, Vllm(width=9, **options) as second:
        both = *probe_into(tmp_path / "a", first), *probe_into(tmp_path / "b", second, *flags)
    found = refusal(*on_paper, *both)
    assert (found["code"], named in found["message"]) == ("timings-invalid", True)


def test_timings_from_here_are_not_mixed_with_a_servers_by_way_of_a_file(run, tmp_path):
    (tmp_path / "here.json").write_text(tuned(run, "--time-here").stdout)
    with Vllm() as server:
        flags = ("--server", server.url, "--timings", tmp_path / "here.json")
        assert refusal("tune", run.late, *run.traced, *flags)["code"] == "timings-invalid"


def test_watched_traffic_is_no_timing(on_paper, tmp_path):
    with Vllm() as server:
        server.override = lambda handler: server.count([3, 7])
        stored = probe_into(tmp_path / "watch.json", server, "--watch", 0.05)
    assert json.loads(stored[1].read_text())["acceptance_length"] == 6
    assert refusal(*on_paper, *stored)["code"] == "timings-invalid"


@pytest.mark.parametrize(
    ("model", "card", "outcome"),
    [
        ("m", {}, "taken"),
        ("/models/Llama-3.3-70B-Q4_K_M.gguf", {}, "taken"),
        (f"{TARGET}-FP8", {}, "taken"),
        ("Qwen/Qwen3-8B", {"root": TARGET}, "taken"),
        ("acme/production", {}, "doubted"),
        ("meta-llama/Llama-3.3-70B-Instruct", {}, "refused"),
        ("m", {"root": "moonshotai/Kimi-K3"}, "refused"),
    ],
)
def test_a_models_name_counts_for_what_it_proves(on_paper, tmp_path, model, card, outcome):
    with serving(model, **card) as server:
        result = forge(*on_paper, *probe_into(tmp_path / "probe.json", server), "--json")
    about = [x for x in result.json["findings"] if "was measured on" in x["message"]]
    severities = {"taken": [], "doubted": ["warning"], "refused": ["error"]}
    assert [each["severity"] for each in about] == severities[outcome]
    assert len(result.json.get("timings", ())) == (outcome != "refused")


def test_a_server_of_another_model_is_not_timed(tmp_path):
    drafter = write_drafter(tmp_path)
    with serving("meta-llama/Llama-3.3-70B-Instruct") as server:
        found = refusal("tune", drafter, "-t", TARGET, "--server", server.url)
    assert (found["code"], server.bodies) == ("timings-invalid", [])


@pytest.mark.parametrize(
    ("per_request", "concurrency", "first_busy"), [(False, 1, 0), (True, 1, 0), (False, 3, 8)]
)
def test_a_busy_server_gives_no_timing(run, per_request, concurrency, first_busy):
    with Vllm(others=lambda number: number > first_busy, per_request=per_request) as server:
        outcome = tuned(run, "--server", server.url, "--concurrency", concurrency)
    assert (outcome.json["timings"], "other-traffic" in outcome.codes) == ([], True)
    assert outcome.json["counts"]


def test_the_report_of_a_busy_server_gives_no_timing(on_paper, tmp_path):
    with Vllm(others=lambda _: True) as server:
        outcome = forge(*on_paper, *probe_into(tmp_path / "probe.json", server), "--json")
    assert (outcome.json["timings"], "other-traffic" in outcome.codes) == ([], True)


def test_the_timings_of_another_checkpoint_are_refused(run, tmp_path):
    with Vllm() as server:
        (tmp_path / "tune.json").write_text(tuned(run, "--server", server.url).stdout)
    flags = ("--config", run.late / "config.json", "--timings", tmp_path / "tune.json")
    assert refusal("tune", run.early, *run.traced, *flags)["code"] == "timings-invalid"
