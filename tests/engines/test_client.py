"""The client: addresses, the key, identifying a server, and servers that misbehave."""

import json
import socket
import threading
import time
from collections import Counter
from types import SimpleNamespace

import pytest

import dflash_forge
from dflash_forge.core.findings import ForgeError
from dflash_forge.core.sampling import Sampling
from dflash_forge.engines import client
from dflash_forge.engines.client import Client
from dflash_forge.engines.metrics_page import read_counters
from dflash_forge.engines.question import Question
from dflash_forge.engines.release import Release
from dflash_forge.engines.server import SERVERS
from dflash_forge.measure.prober import figures_of
from dflash_forge.measure.score import Score
from dflash_forge.rules.verdict import judge
from tests.support.cli import forge, refusal
from tests.support.engine_servers import (
    CHAT,
    LENGTH,
    LlamaCpp,
    Sglang,
    Vllm,
    run_probe,
)
from tests.support.fuzzing import CASES, mutated_bytes, mutated_values

KEY = 'sk-"very/secret'

HI = Question([{"role": "user", "content": "Hi"}])


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.delenv("DFLASH_FORGE_API_KEY", raising=False)


def test_the_library_reads_the_key_variable_as_the_command_does(monkeypatch):
    monkeypatch.setenv("DFLASH_FORGE_API_KEY", KEY)
    with Vllm(key=KEY) as server:
        assert dflash_forge.probe(server.url, prompts=["a"]).acceptance_length == LENGTH
        with pytest.raises(ForgeError) as refused:
            dflash_forge.probe(server.url, api_key="another")
    assert refused.value.finding.code == "server-unauthorized"


@pytest.mark.parametrize(
    ("said", "named", "release"),
    [
        ("0.21.0", None, "vllm@0.21.0"),
        ("0.21.0", "vllm", "vllm@0.21.0"),
        ("0.21.0", "vllm@0.28.0", "vllm@0.28.0"),
        ("dev", None, "vllm"),
        (None, None, "vllm"),
    ],
)
def test_a_server_is_identified_as_a_release(said, named, release):
    with Vllm(pages={"/version": {"version": said}}) as server:
        assert Client(server.url).identify(named).release == Release.parse(release)


def test_one_chat_gives_text_reasoning_ids_and_counts():
    class Talkative(Vllm):
        def extend(self, reply, body):
            reply["choices"][0]["message"]["reasoning"] = "Hm."
            if body.get("return_token_ids"):
                reply["choices"][0]["token_ids"], reply["prompt_token_ids"] = [4, 5], [1]
            return super().extend(reply, body)

    with Talkative(per_request=True) as server:
        (asking := Client(server.url)).connect()
        reply = asking.chat(HI, Sampling(), 9, ids=True)
    assert (reply.text, reply.reasoning) == (server.text, "Hm.")
    assert (reply.prompt_ids, reply.reply_ids, reply.counts.accepted) == ([1], [4, 5], 18)


def test_the_engine_is_found_from_its_metrics_or_named():
    def no_list(handler):
        return handler.path == "/v1/models" and handler.send(404, "")

    assert run_probe(Vllm(override=no_list)).json["engine"] == "vllm"
    assert run_probe(LlamaCpp(override=no_list, metrics=False)).codes == ["server-not-understood"]
    assert run_probe(LlamaCpp(override=no_list, metrics=False), "--engine", "llama.cpp").status == 0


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
    assert run_probe(Vllm(key=KEY)).codes == ["server-unauthorized"]
    monkeypatch.setenv("DFLASH_FORGE_API_KEY", KEY)

    def echo(handler):
        return handler.path == CHAT and handler.send(
            500, {"sent": handler.headers["Authorization"]}
        )

    outcomes = [
        run_probe(Vllm(key=KEY, text=f"Your key is {KEY}"), "--report", tmp_path / "page.md"),
        run_probe(Vllm(key="another")),
        run_probe(Vllm(override=echo)),
        run_probe(Vllm(), "--api-key", f"{KEY}\nsecond line"),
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
        assert run_probe(redirecting).codes == ["server-redirect"]
        assert run_probe(Vllm()).status == 0
    assert elsewhere.requests == []


@pytest.mark.parametrize(
    ("engine", "own"),
    [
        (Vllm, {"repetition_penalty": 1}),
        (Sglang, {"repetition_penalty": 1}),
        (LlamaCpp, {"repeat_penalty": 1, "dry_multiplier": 0, "xtc_probability": 0}),
    ],
)
def test_no_penalty_is_left_to_the_server(engine, own):
    run_probe(server := engine())
    pinned = {"presence_penalty": 0, "frequency_penalty": 0, **own}
    assert all(pinned.items() <= body.items() for body in server.bodies)
    assert len(server.bodies) == 8 + 2  # which ask whether it thinks by default


@pytest.fixture
def pauses(monkeypatch):
    """The client's pauses, which pass at once on a clock of its own."""
    slept = []

    def now():
        return time.monotonic() + sum(slept)

    clock = SimpleNamespace(sleep=slept.append, monotonic=now, perf_counter=now, time=time.time)
    monkeypatch.setattr(client, "time", clock)
    return slept


def busy(times, status, retry_after=None):
    def refuse(handler):
        if handler.path != CHAT or server.requests.count(CHAT) > times:
            return False
        handler.date_time_string = lambda: "Sat, 01 Jan 2000 00:00:00 GMT"  # its clock is off
        return handler.send(status, "Busy", **({"Retry-After": retry_after} if retry_after else {}))

    server = Sglang(override=refuse)
    return server


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize(
    ("retry_after", "waits"),
    [
        (None, [0.5, 1]),
        ("40", [40, 40]),
        ("Sat, 01 Jan 2000 00:00:30 GMT", [30, 30]),
        ("Fri, 31 Dec 1999 00:00:00 GMT", [0.5, 1]),
        ("nan", [0.5, 1]),
    ],
)
def test_a_busy_server_is_asked_again_when_it_says(pauses, status, retry_after, waits):
    report = run_probe(busy(2, status, retry_after)).json
    assert (report["steps"], report["failed_prompts"], pauses) == (64, [], waits)


def test_waiting_is_not_part_of_a_requests_time(pauses):
    with busy(1, 429, "80") as server:
        reply = Client(server.url).chat(HI, Sampling(), 9)
    assert reply.seconds < sum(pauses) == 80


@pytest.mark.parametrize(("retry_after", "waited", "sent"), [(None, 7.5, 5 + 7), ("3600", 0, 1)])
def test_a_server_that_stays_busy_is_waited_for_once(pauses, retry_after, waited, sent):
    outcome = run_probe(server := busy(999, 503, retry_after))
    assert (outcome.status, sum(pauses), server.requests.count(CHAT)) == (2, waited, sent)


def test_a_silent_server_times_out():
    done = threading.Event()
    outcome = run_probe(Vllm(override=lambda handler: done.wait(30)), "--timeout", "0.1")
    done.set()
    assert outcome.codes == ["server-timeout"]


def test_a_reply_that_never_ends_times_out():
    def drip(handler):
        handler.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
        while not threading.Event().wait(0.01):
            handler.wfile.write(b" ")

    assert run_probe(Vllm(override=drip), "--timeout", "0.2").codes == ["server-timeout"]


def test_headers_that_never_end_time_out():
    done = threading.Event()

    def drip(handler):
        handler.wfile.write(b"HTTP/1.0 200 OK\r\nX: ")
        while not done.wait(0.05):
            handler.wfile.write(b"x")

    outcome = run_probe(Vllm(override=drip), "--timeout", "0.2")
    done.set()
    assert outcome.codes == ["server-timeout"]


def test_an_oversized_reply_is_cut_off(monkeypatch):
    monkeypatch.setattr(client, "MAX_REPLY_BYTES", 500)
    assert run_probe(Vllm()).codes == ["server-not-understood"]


def test_a_closed_port_is_explained():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        finding = refusal("probe", f"127.0.0.1:{reserved.getsockname()[1]}")
    assert finding["code"] == "server-unreachable"


@pytest.mark.parametrize(
    ("status", "reply", "words"),
    [
        (200, "<html>", "not a JSON object"),
        (200, {"choices": []}, "no message"),
        (200, {"choices": [{"message": {}}]}, "no usage.completion_tokens"),
        (400, {"error": {"message": "prompt too long"}}, "HTTP 400: prompt too long"),
    ],
)
def test_odd_chat_replies_are_explained(status, reply, words):
    outcome = run_probe(Vllm(override=lambda h: h.path == CHAT and h.send(status, reply)))
    assert outcome.status == 2
    assert words in outcome.json["findings"][0]["message"]


def assert_usable(counts):
    json.dumps(figures_of(Score.of_counts(counts)), allow_nan=False)
    assert min(counts.steps, counts.accepted, counts.drafted, *counts.reached) >= 0
    assert judge(Score.of_counts(counts))


def assert_both_outcomes(read):
    """A reader that refuses everything, or nothing, has not been tested."""
    assert CASES / 10 < read < CASES


def test_fuzzed_metrics_give_counts_or_none():
    stand_in = LlamaCpp(width=2)
    stand_in.count([0, 2, 1])
    read = 0
    for page in mutated_bytes([stand_in.answer("/metrics", None).encode()]):
        if counters := read_counters(page.decode(errors="replace"), SERVERS["llama.cpp"]):
            assert_usable(counters.counts)
            read += 1
    assert_both_outcomes(read)


def test_fuzzed_replies_give_counts_or_none():
    stand_ins = (Vllm(per_request=True), Sglang(), LlamaCpp())
    seeds = [each.answer("/v1/chat/completions", {"return_meta_info": True}) for each in stand_ins]
    read = Counter()
    for reply in mutated_values(seeds):
        for name, server in SERVERS.items():
            if counts := server.read_reply(reply):
                assert_usable(counts)
                read[name] += 1
    for name in ("vllm", "sglang", "llama.cpp"):
        assert_both_outcomes(read[name])
