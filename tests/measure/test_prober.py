"""Counting a server's acceptance, whatever else it is doing."""

from functools import partial

import pytest

import dflash_forge
from dflash_forge.measure import prober
from dflash_forge.measure.prompts import BUILT_IN_PROMPTS
from tests.support.engine_servers import (
    CHAT,
    ENGINES,
    LENGTH,
    PER_POSITION,
    LlamaCpp,
    Sglang,
    Vllm,
    finding,
    run_probe,
    warned,
)


@pytest.mark.parametrize("per_request", [False, True])
def test_drafts_accepted_past_the_end_of_a_reply_do_not_count(per_request):
    class CutShort(Vllm):
        """Its last step accepts 7 drafts, where the reply has room for 3 tokens."""

        tokens = 1 + 2 + 1 + 3

        def count(self, accepted):
            super().count(accepted)
            self.totals["tokens"] -= 5

    report = run_probe(CutShort(accepted=(1, 0, 7), per_request=per_request)).json
    assert report["acceptance_length"] == (2 + 1 + 3) / 3
    assert report["per_position"] == pytest.approx([2 / 3, 1 / 3, 0, 0, 0, 0, 0])
    assert report["acceptance_rate"] == 8 / 21  # as the server's own log has it


@pytest.mark.parametrize("name", ENGINES)
def test_every_engine_gives_the_same_figures_for_the_same_steps(name):
    server = ENGINES[name]()
    server.count([1] * 50)  # earlier requests
    outcome = run_probe(server)
    report = outcome.json
    assert (outcome.status, warned(outcome), report["engine"]) == (0, [], name)
    assert (report["acceptance_length"], report["per_position"]) == (LENGTH, PER_POSITION)
    assert (report["steps"], report["drafts_per_step"], report["verdict"]) == (64, 7, "healthy")
    assert report["versions"][name] in str(server.pages)
    assert "server secret" not in outcome.stdout
    assert [body["messages"] for body in server.bodies[:8]] == [
        list(prompt.messages) for prompt in BUILT_IN_PROMPTS
    ]
    assert {(body["model"], body["temperature"]) for body in server.bodies} == {("org/target", 0)}


@pytest.mark.parametrize("name", ENGINES)
def test_a_server_without_speculation_fails(name):
    outcome = run_probe(ENGINES[name](speculating=False))
    assert (outcome.status, warned(outcome)) == (1, ["no-speculation"])
    assert outcome.json["acceptance_length"] is None


def test_llama_cpp_without_metrics_is_read_from_its_replies():
    outcome = run_probe(LlamaCpp(metrics=False))
    assert (outcome.json["acceptance_length"], outcome.json["per_position"]) == (LENGTH, [])
    assert "steps-estimated" in outcome.codes


def test_llama_cpp_counters_past_six_digits_are_not_trusted():
    server = LlamaCpp()
    server.totals.update(tokens=87_654_321, steps=12_345_678, accepted=23_456_789)
    server.totals[0] = 23_456_789
    outcome = run_probe(server)
    assert (outcome.json["acceptance_length"], outcome.json["steps"]) == (LENGTH, 64)
    assert (outcome.json["per_position"], warned(outcome)) == (PER_POSITION, [])


def test_an_old_sglang_is_read_from_its_native_endpoint():
    outcome = run_probe(Sglang(old=True))
    assert (outcome.json["per_position"], warned(outcome)) == (PER_POSITION, ["no-chat-template"])


def test_counters_that_lag_behind_the_reply_are_waited_for():
    class Lagging(Vllm):
        shown = ()

        def metric_lines(self):
            earlier, self.shown = self.shown, list(super().metric_lines())
            return earlier or self.shown

    outcome = run_probe(Lagging())
    assert (outcome.json["steps"], warned(outcome)) == (64, [])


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
    outcome = run_probe(server)
    assert (outcome.json["acceptance_length"], outcome.json["steps"]) == (LENGTH, steps)
    assert warned(outcome) == codes


def test_a_vllm_that_is_never_idle_gets_no_verdict():
    outcome = run_probe(Vllm(others=lambda number: True))
    assert (outcome.json["verdict"], warned(outcome)) == ("inconclusive", ["other-traffic"])


def test_a_restart_is_not_taken_for_a_measurement(monkeypatch):
    monkeypatch.setattr(prober, "SETTLE_SECONDS", 0)
    server = Vllm()
    server.others = lambda number: number == 3 and server.totals.clear()
    assert run_probe(server).json["acceptance_length"] == LENGTH


@pytest.mark.parametrize("per_request", [False, True])
def test_other_traffic_is_recorded_for_those_who_take_the_speed(per_request):
    def flags(others):
        report = run_probe(Vllm(others=others, per_request=per_request)).json
        return [each["other_traffic"] for each in report["prompts"]]

    assert (flags(lambda number: False), flags(lambda number: True)) == ([False] * 8, [True] * 8)


@pytest.mark.parametrize("started", [1.8e9, None])
def test_counters_of_two_replicas_are_not_subtracted_round_a_request(started):
    first, second = Vllm(started=started and 1.7e9), Vllm(started=started)
    second.count([7] * 1000)

    def balance(handler):  # the read before a request goes to one, the read after to the other
        is_after = first.requests[-2:] == [CHAT, "/metrics"]
        return is_after and handler.send(200, second.answer("/metrics", None))

    first.override = balance
    outcome = run_probe(first)
    assert (outcome.status, outcome.json["acceptance_length"]) == (1, None)


def test_another_models_requests_do_not_disturb_the_count():
    other = Vllm((7,) * 8, model="org/other")

    class Both(Vllm):
        def metric_lines(self):
            other.count(other.accepted)
            return [*other.metric_lines(), *super().metric_lines()]

    outcome = run_probe(Both())
    assert (outcome.json["acceptance_length"], warned(outcome)) == (LENGTH, [])


@pytest.mark.parametrize("status", [400, 401, 403, 500])
@pytest.mark.parametrize("engine", [partial(Vllm, per_request=True), Sglang, LlamaCpp])
def test_a_refused_metrics_page_is_no_loss_where_the_replies_hold_counts(engine, status):
    outcome = run_probe(engine(override=lambda h: "/metrics" in h.path and h.send(status, "No")))
    assert (outcome.status, outcome.json["acceptance_length"], warned(outcome)) == (0, LENGTH, [])


def test_a_forbidden_metrics_page_is_named_where_nothing_else_holds_counts():
    outcome = run_probe(Vllm(override=lambda h: h.path == "/metrics" and h.send(403, "No")))
    assert outcome.status == 2
    assert "/metrics" in finding(outcome, "server-unauthorized")["message"]


def test_llama_servers_router_is_asked_for_the_model_that_it_has_loaded():
    class Router(LlamaCpp):
        """tools/server/server-models.cpp: get_router_models and proxy_get."""

        def answer(self, path, body):
            if path == "/v1/models":
                states = {"a/cold": "unloaded", "b/warm:Q4": "loaded"}
                cards = ({"id": name, "status": {"value": at}} for name, at in states.items())
                return {"data": [card | {"owned_by": "llamacpp"} for card in cards]}
            is_its_page = path == "/metrics?model=b%2Fwarm%3AQ4&autoload=false"
            return super().answer("/metrics" if is_its_page else path, body)

    missing = {"error": {"code": 400, "message": "model name is missing from the request"}}
    server = Router(override=lambda h: h.path == "/metrics" and h.send(400, missing))
    assert run_probe(server).json["per_position"] == PER_POSITION
    assert {body["model"] for body in server.bodies} == {"b/warm:Q4"}


@pytest.mark.parametrize(
    ("status", "failures", "prompts", "verdict"),
    [
        (500, 5, 8, "inconclusive"),
        (500, 1, 8, "inconclusive"),
        (500, 1, 20, "healthy"),
        (400, 3, 8, "healthy"),
        (400, 5, 8, "inconclusive"),
    ],
)
def test_a_server_that_fails_often_is_not_healthy(tmp_path, status, failures, prompts, verdict):
    (tmp_path / "p.txt").write_text("\n".join(f"Question {n}" for n in range(prompts)))
    server = Sglang()
    server.override = lambda h: (
        h.path == CHAT and server.requests.count(CHAT) <= failures and h.send(status, "No")
    )
    outcome = run_probe(server, "--prompts", tmp_path / "p.txt")
    assert (outcome.json["verdict"], outcome.status) == (verdict, verdict != "healthy")
    assert ("too-many-failures" in outcome.codes) == (verdict != "healthy")


def test_a_failed_prompt_is_named_and_the_others_are_kept():
    server = Vllm()
    server.override = lambda h: (
        h.path == CHAT and server.requests.count(CHAT) == 2 and h.send(400, {"error": "too long"})
    )
    outcome = run_probe(server)
    assert (outcome.status, outcome.json["steps"], warned(outcome)) == (0, 56, ["prompt-failed"])
    message = finding(outcome, "prompt-failed")["message"]
    assert message.startswith("Prompt 2 failed") and "too long" in message


def test_a_server_that_dies_leaves_what_was_measured():
    server = Vllm()
    server.override = lambda handler: len(server.bodies) >= 3 and handler.path == CHAT
    outcome = run_probe(server)
    assert [each["number"] for each in outcome.json["failed_prompts"]] == [4, 5]
    assert (outcome.json["steps"], outcome.status) == (24, 1)
    assert "last 3 prompt(s) were not sent" in outcome.stdout


def test_no_cut_of_the_metrics_page_gives_a_wrong_figure(monkeypatch):
    monkeypatch.setattr(prober, "SETTLE_SECONDS", 0)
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

    assert run_probe(Vllm(override=hang_up), *options).codes == ["server-reply-incomplete"]


@pytest.mark.parametrize("cut_reads", [{1}, {2, 3}, {3, 4, 5}, {4, 5, 6}])
def test_counters_that_are_missing_for_a_while_are_not_taken_for_absent(cut_reads):
    server = Vllm()
    server.override = lambda h: (
        h.path == "/metrics"
        and server.requests.count("/metrics") in cut_reads
        and h.send(200, TOKENS_ALONE)
    )
    outcome = run_probe(server)
    assert (outcome.status, outcome.json["acceptance_length"]) == (0, 3.25)
    assert outcome.json["steps"] + 8 * len(outcome.json["failed_prompts"]) == 64


def test_a_whole_page_without_the_engines_statistics_is_no_cut():
    page = "# TYPE http_requests_total counter\nhttp_requests_total 1.0\n"
    server = Vllm(override=lambda h: h.path == "/metrics" and h.send(200, page))
    assert "--disable-log-stats" in finding(run_probe(server), "no-speculation")["fix"]


def test_a_metrics_page_that_breaks_off_once_is_read_again():
    server = Vllm()
    server.override = lambda h: (
        h.path == "/metrics"
        and server.requests.count("/metrics") == 3
        and h.send(200, "vllm:spec", **{"Content-Length": 999})
    )
    outcome = run_probe(server)
    assert (outcome.json["steps"], warned(outcome)) == (64, [])
