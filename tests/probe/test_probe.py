import json
import socket
import threading

import pytest

from dflash_forge.commands.smoke import report as smoke_report
from dflash_forge.engines.client import client, measure
from dflash_forge.measure.prompts import BUILT_IN_PROMPTS
from dflash_forge.measure.statistics import Acceptance
from tests.support.cli import assert_fits_schema, forge, refusal
from tests.support.engine_servers import LlamaCpp, Sglang, Vllm

ENGINES = {"vllm": Vllm, "sglang": Sglang, "llama.cpp": LlamaCpp}
CHAT = "/v1/chat/completions"
# The stand-ins' eight steps accept 18 drafts, and so many steps reach each position.
LENGTH = 1 + 18 / 8
PER_POSITION = [5 / 8, 4 / 8, 3 / 8, 2 / 8, 2 / 8, 1 / 8, 1 / 8]
KEY = 'sk-"very/secret'


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.delenv("DFLASH_FORGE_API_KEY", raising=False)


def run(server, *arguments):
    with server:
        outcome = forge("probe", server.url, *arguments, "--json")
    assert_fits_schema(outcome.json, "probe" if outcome.status < 2 else "failure")
    return outcome


@pytest.mark.parametrize("per_request", [False, True])
def test_drafts_accepted_past_the_end_of_a_reply_do_not_count(per_request):
    class CutShort(Vllm):
        """Its last step accepts 7 drafts, where the reply has room for 3 tokens."""

        tokens = 1 + 2 + 1 + 3

        def count(self, accepted):
            super().count(accepted)
            self.totals["tokens"] -= 5

    report = run(CutShort(accepted=(1, 0, 7), per_request=per_request)).json
    assert report["acceptance_length"] == (2 + 1 + 3) / 3
    assert report["per_position"] == pytest.approx([2 / 3, 1 / 3, 0, 0, 0, 0, 0])
    assert report["acceptance_rate"] == 8 / 21  # as the server's own log has it


@pytest.mark.parametrize("name", ENGINES)
def test_every_engine_gives_the_same_figures_for_the_same_steps(name):
    server = ENGINES[name]()
    server.count([1] * 50)  # earlier requests
    outcome = run(server)
    report = outcome.json
    assert (outcome.status, outcome.codes, report["engine"]) == (0, [], name)
    assert (report["acceptance_length"], report["per_position"]) == (LENGTH, PER_POSITION)
    assert (report["steps"], report["drafts_per_step"], report["verdict"]) == (64, 7, "healthy")
    assert report["versions"][name] in str(server.pages)
    assert "server secret" not in outcome.stdout
    assert [body["messages"] for body in server.bodies] == [
        list(prompt.messages) for prompt in BUILT_IN_PROMPTS
    ]
    assert {(body["model"], body["temperature"]) for body in server.bodies} == {("org/target", 0)}


@pytest.mark.parametrize("name", ENGINES)
def test_a_server_without_speculation_fails(name):
    outcome = run(ENGINES[name](speculating=False))
    assert (outcome.status, outcome.codes) == (1, ["no-speculation"])
    assert outcome.json["acceptance_length"] is None


@pytest.mark.parametrize("name", ENGINES)
def test_a_dead_drafter_fails(name):
    outcome = run(ENGINES[name](accepted=(0,) * 20))
    assert (outcome.status, outcome.json["verdict"]) == (1, "broken")
    assert (outcome.json["acceptance_length"], outcome.json["drafts_per_step"]) == (1.0, 7)


def test_llama_cpp_without_metrics_is_read_from_its_replies():
    outcome = run(LlamaCpp(metrics=False))
    assert (outcome.json["acceptance_length"], outcome.json["per_position"]) == (LENGTH, [])
    assert outcome.codes == ["steps-estimated"]


def test_llama_cpp_counters_past_six_digits_are_not_trusted():
    server = LlamaCpp()
    server.totals.update(tokens=87_654_321, steps=12_345_678, accepted=23_456_789)
    assert run(server).json["acceptance_length"] == LENGTH


def test_an_old_sglang_is_read_from_its_native_endpoint():
    outcome = run(Sglang(old=True))
    assert (outcome.json["per_position"], outcome.codes) == (PER_POSITION, ["no-chat-template"])


def test_counters_that_lag_behind_the_reply_are_waited_for():
    class Lagging(Vllm):
        shown = ()

        def metric_lines(self):
            earlier, self.shown = self.shown, list(super().metric_lines())
            return earlier or self.shown

    outcome = run(Lagging())
    assert (outcome.json["steps"], outcome.codes) == (64, [])


@pytest.mark.parametrize(
    ("server", "codes", "steps"),
    [
        (Vllm(others=lambda number: number == 2), [], 64),
        (Vllm(others=lambda number: number in (2, 3, 4)), ["other-traffic"], 56),
        (Vllm(others=lambda number: True, per_request=True), [], 64),
        (Sglang(others=lambda number: True), [], 64),
        (LlamaCpp(others=lambda number: True), ["other-traffic"], 64),
    ],
)
def test_other_traffic_stays_out_of_the_figures(server, codes, steps):
    outcome = run(server)
    assert (outcome.json["acceptance_length"], outcome.json["steps"]) == (LENGTH, steps)
    assert outcome.codes == codes


def test_a_vllm_that_is_never_idle_gets_no_verdict():
    outcome = run(Vllm(others=lambda number: True))
    assert (outcome.json["verdict"], outcome.codes) == ("inconclusive", ["other-traffic"])


def test_a_restart_is_not_taken_for_a_measurement(monkeypatch):
    monkeypatch.setattr(measure, "SETTLE_SECONDS", 0)
    server = Vllm()
    server.others = lambda number: number == 3 and server.totals.clear()
    assert run(server).json["acceptance_length"] == LENGTH


def test_the_engine_is_found_from_its_metrics_or_named():
    def no_list(handler):
        return handler.path == "/v1/models" and handler.send(404, "")

    assert run(Vllm(override=no_list)).json["engine"] == "vllm"
    assert run(LlamaCpp(override=no_list, metrics=False)).codes == ["server-not-understood"]
    assert run(LlamaCpp(override=no_list, metrics=False), "--engine", "llama.cpp").status == 0


@pytest.mark.parametrize("spelling", ["{}/", "{}/v1", "{}/v1/chat/completions", " {}/metrics "])
def test_addresses_as_people_paste_them(spelling):
    with Vllm() as server:
        for url in (server.url, server.url.removeprefix("http://")):
            assert forge("probe", spelling.format(url), "--json").json["url"] == server.url


@pytest.mark.parametrize(
    "spelling", ["ftp://{}", "http://me:hunter2@{}", "http://{}/?key=hunter2", "{}x", "http://", ""]
)
def test_bad_addresses_are_refused_without_being_repeated(spelling):
    with Vllm() as server:
        finding = refusal("probe", spelling.format(server.url.removeprefix("http://")))
    assert (finding["code"], server.requests) == ("url-invalid", [])
    assert "hunter2" not in str(finding)


def test_the_key_is_sent_but_never_shown(monkeypatch, tmp_path):
    assert run(Vllm(key=KEY)).codes == ["server-unauthorized"]
    monkeypatch.setenv("DFLASH_FORGE_API_KEY", KEY)

    def echo(handler):
        return handler.path == CHAT and handler.send(
            500, {"sent": handler.headers["Authorization"]}
        )

    outcomes = [
        run(Vllm(key=KEY, text=f"Your key is {KEY}"), "--report", tmp_path / "page.md"),
        run(Vllm(key="another")),
        run(Vllm(override=echo)),
        run(Vllm(), "--api-key", f"{KEY}\nsecond line"),
        forge("probe", "--help"),
    ]
    assert [outcome.status for outcome in outcomes] == [0, 2, 2, 2, 0]
    assert all("secret" not in outcome.text for outcome in outcomes)
    assert "secret" not in (tmp_path / "page.md").read_text()


def test_neither_a_redirect_nor_a_proxy_leads_elsewhere(monkeypatch):
    with Vllm() as elsewhere:
        for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
            monkeypatch.setenv(name, elsewhere.url)
        redirecting = Vllm(override=lambda h: h.send(307, "", Location=elsewhere.url + h.path))
        assert run(redirecting).codes == ["server-redirect"]
        assert run(Vllm()).status == 0
    assert elsewhere.requests == []


def test_a_silent_server_times_out():
    done = threading.Event()
    outcome = run(Vllm(override=lambda handler: done.wait(30)), "--timeout", "0.1")
    done.set()
    assert outcome.codes == ["server-timeout"]


def test_a_reply_that_never_ends_times_out():
    def drip(handler):
        handler.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
        while not threading.Event().wait(0.01):
            handler.wfile.write(b" ")

    assert run(Vllm(override=drip), "--timeout", "0.2").codes == ["server-timeout"]


def test_an_oversized_reply_is_cut_off(monkeypatch):
    monkeypatch.setattr(client, "MAX_REPLY_BYTES", 500)
    assert run(Vllm()).codes == ["server-not-understood"]


def test_a_closed_port_is_explained():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        finding = refusal("probe", f"127.0.0.1:{reserved.getsockname()[1]}")
    assert finding["code"] == "server-unreachable"


@pytest.mark.parametrize(
    ("status", "reply", "words"),
    [
        (200, "<html>", "not a JSON object"),
        (200, {"choices": []}, "no usage.completion_tokens"),
        (400, {"error": {"message": "prompt too long"}}, "HTTP 400: prompt too long"),
    ],
)
def test_odd_chat_replies_are_explained(status, reply, words):
    outcome = run(Vllm(override=lambda h: h.path == CHAT and h.send(status, reply)))
    assert outcome.status == 2
    assert words in outcome.json["findings"][0]["message"]


@pytest.fixture
def smoke(tmp_path):
    def write(verdict, lengths, **changes):
        messages = [[{"role": "user", "content": f"Question {n}"}] for n in range(8)]
        report = {
            "format": "dflash-forge-smoke",
            "version": 1,
            "verdict": verdict,
            **Acceptance.of(lengths * 8, 7).to_json(),
            "settings": {"max_new_tokens": 33, "thinking": True, "temperature": 0.5, "top_p": 0.9},
            "prompts": [{"messages": each, "text": "Sure, here it is."} for each in messages],
            **changes,
        }
        (tmp_path / "smoke.json").write_text(json.dumps(report))
        return "--smoke", tmp_path / "smoke.json"

    return write


GOOD = [1, 2, 4, 8, 1, 3, 6, 1]


@pytest.mark.parametrize("name", ENGINES)
@pytest.mark.parametrize(
    ("verdict", "lengths", "accepted", "diagnosis", "code", "status"),
    [
        ("healthy", GOOD, (0, 1, 3, 7, 0, 2, 4, 0), "agrees", "engine-agrees", 0),
        ("healthy", GOOD, (0, 1, 0, 0, 0, 1, 0, 0), "engine", "engine-misuses-drafter", 1),
        ("healthy", GOOD, (0, 1, 3, 7, 0, 2, 1, 0), "engine", "engine-misuses-drafter", 1),
        ("healthy", GOOD, (1, 0), "inconclusive", "probe-inconclusive", 0),
        ("broken", [1] * 8, (0,) * 8, "drafter", "drafter-at-fault", 1),
        ("weak", [1, 1, 2], (0, 0, 1), "drafter", "drafter-at-fault", 0),
        ("broken", [1] * 8, (3,) * 8, "inconclusive", "probe-inconclusive", 0),
    ],
)
def test_the_fault_is_placed(smoke, name, verdict, lengths, accepted, diagnosis, code, status):
    outcome = run(ENGINES[name](accepted), *smoke(verdict, lengths))
    assert (outcome.json["diagnosis"], outcome.codes, outcome.status) == (diagnosis, [code], status)


def test_smokes_prompts_and_settings_are_replayed(smoke):
    run(server := Vllm(), *smoke("healthy", GOOD))
    last = server.bodies[-1]
    assert (last["messages"][0]["content"], last["max_tokens"]) == ("Question 7", 33)
    assert last["chat_template_kwargs"] == {"enable_thinking": True}
    assert (last["temperature"], last["top_p"], last["top_k"]) == (0.5, 0.9, -1)


def test_settings_survive_a_tool_that_writes_integers_as_floats(smoke):
    run(server := Vllm(), *smoke("healthy", GOOD, settings={"max_new_tokens": 8.0, "top_k": 5.0}))
    assert (server.bodies[-1]["max_tokens"], server.bodies[-1]["top_k"]) == (8, 5)


def test_other_settings_than_smokes_do_not_blame_the_engine(smoke):
    outcome = run(Vllm((0, 1) * 4), *smoke("healthy", GOOD), "--temperature", 1.5)
    assert outcome.json["diagnosis"] == "inconclusive"


def test_the_report_that_smoke_writes_is_understood(tmp_path):
    acceptance = Acceptance.of(GOOD * 8, 7)
    report = smoke_report.SmokeReport(
        "drafter", "target", {"block_size": 8}, "inferred", 8, {},
        smoke_report.SmokeSettings(20, 0.0, 1.0, 0, 0, False, False, "cpu", "float32", None),
        "healthy", acceptance, True, 1.0, 1.0, {},
        (smoke_report.PromptResult(BUILT_IN_PROMPTS[1], "Sure", 20, acceptance),) * 3, None,
    )  # fmt: skip
    (tmp_path / "smoke.json").write_text(json.dumps(report.to_json()))
    found = run(Vllm(), "--smoke", tmp_path / "smoke.json").json
    assert (found["diagnosis"], found["config"]) == ("agrees", {"block_size": 8})
    assert [each["label"] for each in found["prompts"]] == [BUILT_IN_PROMPTS[1].label] * 3


def test_a_small_gap_on_other_text_proves_nothing(smoke):
    server = Vllm((0, 1, 3, 7, 0, 2, 1, 0), text="Something else entirely")
    assert run(server, *smoke("healthy", GOOD)).json["diagnosis"] == "inconclusive"


def test_other_text_is_the_first_suspect(smoke):
    outcome = run(Vllm((0,) * 8, text="<think> Let me see"), *smoke("healthy", GOOD, drafter="d"))
    fix = outcome.json["findings"][0]["fix"]
    assert fix.startswith("Likely causes: its replies differ")
    assert "--engine vllm@0.35.0" in fix


@pytest.mark.parametrize(
    ("engine", "advice"),
    [(LlamaCpp, "--spec-draft-n-max 7"), (Sglang, "--speculative-num-draft-tokens 8")],
)
def test_too_few_drafts_are_named_as_the_cause(smoke, engine, advice):
    outcome = run(engine((0, 1, 3, 3, 0, 2, 3, 0), width=3), *smoke("healthy", GOOD))
    assert (outcome.json["diagnosis"], outcome.codes) == ("engine", ["draft-count-differs"])
    assert advice in outcome.json["findings"][0]["fix"]


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({"version": 2}, "format-too-new"),
        ({"format": "dflash-forge-probe"}, "smoke-report-invalid"),
        ({"acceptance_length": "high"}, "smoke-report-invalid"),
        ({"settings": {"max_new_tokens": 8.5}}, "smoke-report-invalid"),
        ({"prompts": [{"messages": [1]}]}, "smoke-report-invalid"),
    ],
)
def test_a_bad_smoke_report_is_refused_before_any_request(smoke, changes, code):
    outcome = run(server := Vllm(), *smoke("healthy", GOOD, **changes))
    assert (outcome.codes, server.requests) == ([code], [])


def test_the_screen_shows_the_figures_and_keeps_prompts_plain(tmp_path, smoke):
    (tmp_path / "prompts.txt").write_text("[bold]hi\x1b[2J\n")
    with Vllm() as server:
        arguments = ("--prompts", tmp_path / "prompts.txt", *smoke("healthy", GOOD))
        shown = forge("probe", server.url, *arguments).text
    assert "[bold]hi\\x1b[2J 3.25 8" in shown
    assert "prompts-differ" in shown


def test_a_page_is_replaced_only_with_force(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# dflash-forge probe report\n")
    assert (run(server := Vllm(), "--report", page).codes, server.requests) == (
        ["output-exists"],
        [],
    )
    assert run(Vllm(), "--report", page, "--force").status == 0
    assert "| Acceptance length | 3.25 " in page.read_text()


def test_a_page_that_cannot_be_written_does_not_cost_the_figures(tmp_path):
    (tmp_path / "file").touch()
    outcome = run(Vllm(), "--report", tmp_path / "file" / "page.md")
    assert (outcome.codes, outcome.json["acceptance_length"]) == (["output-unwritable"], LENGTH)
