"""probe with no smoke report: verdict, suspects, sampling, --watch, --against, and failures."""

import json
import random
import shlex
import threading
from functools import partial

import pytest

import dflash_forge
from dflash_forge.commands.probe.against import compare
from dflash_forge.commands.probe.stored import StoredPrompt, StoredRun
from dflash_forge.engines.client.measure import Sample
from dflash_forge.measure.prompts import BUILT_IN_PROMPTS
from tests.probe.test_probe import CHAT, ENGINES, LENGTH, run
from tests.support.cli import forge
from tests.support.engine_servers import LlamaCpp, Sglang, Vllm
from tests.support.validate import write_drafter

OLD = {"/version": {"version": "0.20.1+cu128"}}
SYMPTOM = (1, 0, 0, 0, 0, 0) * 4  # with 15 drafts a step, 1.1% of them


def finding(outcome, code):
    return next(each for each in outcome.json["findings"] if each["code"] == code)


@pytest.fixture
def drafter(qwen36_weights):
    dflash_forge.infer_config(qwen36_weights, "Qwen/Qwen3.6-27B", write=True)
    return qwen36_weights.parent


@pytest.mark.parametrize(
    ("server", "logged"),
    [
        (Vllm(SYMPTOM, 15), "Avg Draft acceptance rate: 1.1%"),
        (Sglang(SYMPTOM, 15), "accept rate: 0.01"),
        (LlamaCpp(SYMPTOM, 15, metrics=False), "draft acceptance = 0.01111"),
    ],
)
def test_one_percent_of_fifteen_drafts_is_broken(server, logged):
    outcome = run(server)
    assert (outcome.status, outcome.json["verdict"]) == (1, "broken")
    assert outcome.json["acceptance_rate"] == pytest.approx(1 / 90)
    assert outcome.json["logged_as"] == logged


def test_a_weak_drafter_is_not_called_broken():
    assert run(Vllm((0, 0, 1) * 4, 15)).json["verdict"] == "weak"


def test_a_faulty_release_is_the_first_suspect(drafter):
    with Vllm(SYMPTOM, 15, pages=OLD) as server:
        first = forge("probe", server.url, "--json")
        fix = finding(first, "verdict-broken")["fix"]
        assert fix.startswith("Suspect the engine first: vLLM 0.20.1")
        assert "0.22.0" in finding(first, "engine-taps-early")["fix"]
        advised = fix.partition("dflash-forge ")[2].replace("DRAFTER", str(drafter))
        second = forge(*shlex.split(advised), "--json")
    assert second.json["checked_config"] == str(drafter)
    assert {"engine-taps-early", "engine-sliding-ignored"} <= set(second.codes)
    assert "engine-known-fault" not in second.codes


def test_a_faulty_release_that_does_well_draws_no_warning():
    findings = run(Vllm(pages=OLD)).json["findings"]
    assert {each["severity"] for each in findings} == {"info"}


def test_the_release_can_be_named_where_the_server_hides_it():
    assert "engine-taps-early" not in run(Vllm(SYMPTOM, pages={})).codes
    assert "engine-taps-early" in run(Vllm(SYMPTOM, pages={}), "--engine", "vllm@0.21").codes


def describing(engine, drafter, method="dflash"):
    if engine is Sglang:
        info = {"speculative_algorithm": method.upper(), "speculative_draft_model_path": drafter}
        return Sglang(SYMPTOM, pages={"/server_info": {"version": "1.0.1", **info}})
    spec = f"SpeculativeConfig(method={method!r}, model={drafter!r}, num_spec_tokens=7)"
    config = f"model='Qwen/Qwen3.6-27B', speculative_config={spec}, tokenizer='x'"
    return Vllm(SYMPTOM, pages={**Vllm.pages, "/server_info": {"vllm_config": config}})


@pytest.mark.parametrize("engine", [Vllm, Sglang])
def test_the_config_that_the_server_names_is_checked(drafter, engine):
    config = json.loads((drafter / "config.json").read_text())
    config["dflash_config"]["mask_token_id"] = 10**6
    (drafter / "config.json").write_text(json.dumps(config))
    outcome = run(describing(engine, str(drafter)))
    assert outcome.json["checked_config"] == str(drafter)
    assert any("mask" in code for code in outcome.codes)
    assert "served-config-not-checked" in run(describing(engine, str(drafter / "gone"))).codes
    assert run(describing(engine, str(drafter), "mtp")).codes == ["verdict-broken"]


def test_a_config_that_cannot_be_read_is_refused_before_any_prompt(tmp_path):
    outcome = run(server := Vllm(), "--config", tmp_path / "gone")
    assert (outcome.codes, server.bodies) == (["file-not-found"], [])


def test_sampling_flags_reach_the_server():
    flags = "--thinking --temperature 0.7 --top-p 0.8 --top-k 20 --min-p 0.05 --seed 3"
    run(server := Vllm(), *flags.split())
    sent = [server.bodies[0][key] for key in ("temperature", "top_p", "top_k", "min_p", "seed")]
    assert sent == [0.7, 0.8, 20, 0.05, 3]
    assert server.bodies[0]["chat_template_kwargs"] == {"enable_thinking": True}


@pytest.mark.parametrize(
    "flags", ["--temperature nan", "--top-p 0", "--watch -1", "--watch 1 --no-thinking"]
)
def test_bad_options_are_refused_before_any_request(flags):
    outcome = run(server := Vllm(), *flags.split())
    assert (outcome.codes, server.requests) == (["option-invalid"], [])


def with_traffic(server, change=None):
    """Other clients' requests end between the two reads of the counters."""

    def meanwhile(handler):
        if handler.path == "/metrics" and server.requests.count("/metrics") == 2:
            for _ in range(8):
                change() if change else server.count(server.accepted)

    server.count([1] * 50)
    server.override = meanwhile
    return server


@pytest.mark.parametrize("name", ENGINES)
def test_watching_counts_the_traffic_and_sends_nothing(name):
    report = run(server := with_traffic(ENGINES[name]()), "--watch", 0.01).json
    assert (report["acceptance_length"], report["steps"], server.bodies) == (LENGTH, 64, [])
    assert (report["verdict"], report["acceptance_rate"]) == ("healthy", 18 / 56)


def test_a_running_server_is_not_told_that_it_fails_to_start(tmp_path):
    write_drafter(tmp_path / "drafter")
    options = (tmp_path / "drafter", "--engine", "vllm@0.20.1")
    assert "engine-token-budget" in forge("validate", *options, "--json").codes
    codes = run(Vllm(accepted=(0,) * 20), "--config", *options).codes
    assert "engine-taps-early" in codes
    assert "engine-token-budget" not in codes
    assert "engine-not-verified" not in run(LlamaCpp(), "--config", options[0]).codes


def test_watching_says_why_there_is_no_figure():
    restarting = Vllm()
    with_traffic(restarting, restarting.totals.clear)
    servers = (Vllm(), restarting, LlamaCpp(metrics=False))
    codes = [run(server, "--watch", 0.01).codes for server in servers]
    assert codes == [["no-traffic"], ["counters-reset"], ["no-counters"]]


@pytest.fixture
def earlier(tmp_path):
    def save(server, *arguments):
        (tmp_path / "earlier.json").write_text(run(server, *arguments).stdout)
        return "--against", tmp_path / "earlier.json"

    return save


def test_an_earlier_run_is_replayed_and_compared(earlier, tmp_path):
    (tmp_path / "p.txt").write_text("one\ntwo\nthree")
    against = earlier(Sglang((1,) * 8), "--prompts", tmp_path / "p.txt", "--temperature", 0.5)
    other = run(server := Vllm(), *against).json["against"]
    assert [(body["messages"][0]["content"], body["temperature"]) for body in server.bodies] == [
        (text, 0.5) for text in ("one", "two", "three")
    ]
    assert (other["difference"], other["outcome"], other["paired_prompts"]) == (1.25, "better", 3)
    assert run(Sglang((1,) * 8), *against).json["against"]["outcome"] == "cannot tell apart"
    assert "settings-differ" in run(Vllm(), *against, "--temperature", 0).codes


def test_watched_runs_compare_in_acceptance_alone(earlier):
    against = earlier(with_traffic(Vllm((0, 1) * 4)), "--watch", 0.01)
    outcome = run(with_traffic(Vllm()), "--watch", 0.01, *against)
    other = outcome.json["against"]
    assert (other["outcome"], other["speed_ratio"]) == ("better", None)
    assert outcome.codes == ["runs-not-paired"]


def test_a_server_without_speculation_is_a_baseline_for_speed(earlier):
    other = run(Vllm(), *earlier(Vllm(speculating=False))).json["against"]
    assert other["difference"] is None
    assert other["speed_interval"][0] < other["speed_ratio"] < other["speed_interval"][1]


def test_the_speed_interval_covers_the_true_ratio():
    draw, covered = random.Random(0), 0
    for _ in range(400):
        costs = [(each, draw.uniform(1, 3)) for each in BUILT_IN_PROMPTS]
        samples = [Sample(p, "", 48, cost * draw.gauss(1, 0.1), None) for p, cost in costs]
        stored = tuple(
            StoredPrompt(label=p.label, new_tokens=48, seconds=2 * cost * draw.gauss(1, 0.1))
            for p, cost in costs
        )
        low, high = compare(
            "", StoredRun("weak", None, prompts=stored), samples, None
        ).speed_interval
        covered += low < 2 < high
    assert 0.91 < covered / 400 < 0.99


def test_a_failed_prompt_is_named_and_the_others_are_kept():
    server = Vllm()
    server.override = lambda h: (
        h.path == CHAT and server.requests.count(CHAT) == 2 and h.send(400, {"error": "too long"})
    )
    outcome = run(server)
    assert (outcome.status, outcome.json["steps"], outcome.codes) == (0, 56, ["prompt-failed"])
    message = finding(outcome, "prompt-failed")["message"]
    assert message.startswith("Prompt 2 failed") and "too long" in message


def test_a_server_that_dies_leaves_what_was_measured():
    server = Vllm()
    server.override = lambda handler: len(server.bodies) >= 3 and handler.path == CHAT
    outcome = run(server)
    assert [each["number"] for each in outcome.json["failed_prompts"]] == [4, 5]
    assert outcome.json["steps"] == 24
    assert "last 3 prompt(s) were not sent" in outcome.stdout


def test_no_cut_of_the_metrics_page_gives_a_wrong_figure(monkeypatch):
    monkeypatch.setattr("dflash_forge.engines.client.measure.SETTLE_SECONDS", 0)
    server = Vllm(width=2, accepted=(2, 2, 1, 2))
    outcomes = set()

    def cut_page(lines, characters, handler):
        page = "".join(f"{line}\n" for line in list(server.metric_lines())[:lines])
        return handler.path == "/metrics" and handler.send(200, page[: len(page) - characters])

    with server:
        for cut in [(n, 0) for n in range(1, 38)] + [(6, 3), (12, 3), (99, 3)]:
            server.override = partial(cut_page, *cut)
            try:
                report = dflash_forge.probe(server.url, prompts=["a"])
                outcomes.add((report.acceptance_length, report.drafts_per_step))
            except dflash_forge.ForgeError as failure:
                outcomes.add(failure.finding.code)
    assert outcomes == {(2.75, 2), "server-reply-incomplete"}


TOKENS_ALONE = "vllm:generation_tokens_total 9.0\n"


@pytest.mark.parametrize("options", [(), ("--watch", 0.01)])
def test_a_page_without_a_length_cannot_show_that_nothing_speculates(options):
    def hang_up(handler):
        page = f"HTTP/1.0 200 OK\r\n\r\n{TOKENS_ALONE}".encode()
        return handler.path == "/metrics" and handler.wfile.write(page)

    assert run(Vllm(override=hang_up), *options).codes == ["server-reply-incomplete"]


@pytest.mark.parametrize("cut_reads", [{1}, {2, 3}, {3, 4, 5}, {4, 5, 6}])
def test_counters_that_are_missing_for_a_while_are_not_taken_for_absent(cut_reads):
    server = Vllm()
    server.override = lambda h: (
        h.path == "/metrics"
        and server.requests.count("/metrics") in cut_reads
        and h.send(200, TOKENS_ALONE)
    )
    outcome = run(server)
    assert (outcome.status, outcome.json["acceptance_length"]) == (0, 3.25)
    assert outcome.json["steps"] + 8 * len(outcome.json["failed_prompts"]) == 64


def test_a_whole_page_without_the_engines_statistics_is_no_cut():
    page = "# TYPE http_requests_total counter\nhttp_requests_total 1.0\n"
    server = Vllm(override=lambda h: h.path == "/metrics" and h.send(200, page))
    assert "--disable-log-stats" in finding(run(server), "no-speculation")["fix"]


def test_a_metrics_page_that_breaks_off_once_is_read_again():
    server = Vllm()
    server.override = lambda h: (
        h.path == "/metrics"
        and server.requests.count("/metrics") == 3
        and h.send(200, "vllm:spec", **{"Content-Length": 999})
    )
    outcome = run(server)
    assert (outcome.json["steps"], outcome.codes) == (64, [])


def test_headers_that_never_end_time_out():
    done = threading.Event()

    def drip(handler):
        handler.wfile.write(b"HTTP/1.0 200 OK\r\nX: ")
        while not done.wait(0.05):
            handler.wfile.write(b"x")

    outcome = run(Vllm(override=drip), "--timeout", "0.2")
    done.set()
    assert outcome.codes == ["server-timeout"]
