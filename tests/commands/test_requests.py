"""All that a prompt states reaches the server, in the first run and in a replay of its report."""

import json
from pathlib import Path

import pytest

from dflash_forge.cli.page import markdown_report
from dflash_forge.measure.against import ProbeResult
from dflash_forge.measure.reports import StoredPrompt
from dflash_forge.measure.score import Score
from tests.support.cli import forge
from tests.support.conversations import ASK, CALL, CALLING, RESULT, TOOLS
from tests.support.engine_servers import Sglang, Vllm, finding, run_probe, warned

LOGIN = {"name": "login", "parameters": {"properties": {"password": {"type": "string"}}}}
ROWS = [
    {
        "messages": [ASK, CALLING, RESULT],
        "tools": [*TOOLS, {"type": "function", "function": LOGIN}],
        "chat_template_kwargs": {"persona": "pirate", "thinking": True},
        "temperature": 0.6,
        "top_p": 0.9,
    },
    {"messages": [ASK], "reasoning_effort": "low"},
]


@pytest.fixture
def rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.json").write_text(json.dumps(ROWS))
    return "--prompts", "rows.json"


def test_each_row_is_sent_as_it_is_stated_and_so_is_its_replay(rows):
    (earlier := Path("earlier.json")).write_text(run_probe(server := Vllm(), *rows).stdout)
    first, second = server.bodies
    assert [each["function"]["name"] for each in first["tools"]] == ["weather", "clock", "login"]
    assert first["messages"][1]["tool_calls"] == [CALL]
    assert first["messages"][1]["reasoning"] == CALLING["reasoning_content"]
    assert first["chat_template_kwargs"] == ROWS[0]["chat_template_kwargs"]
    assert (first["temperature"], first["top_p"], second["temperature"]) == (0.6, 0.9, 0)
    assert (second["reasoning_effort"], "tool_choice" in first) == ("low", False)

    replay = run_probe(again := Vllm(), "--against", earlier)
    assert (again.bodies, replay.json["against"]["paired_prompts"]) == (server.bodies, 2)
    assert "settings-differ" not in replay.codes
    assert "settings-differ" in run_probe(Vllm(), "--against", earlier, "--temperature", 0).codes
    other = run_probe(Vllm(), "--against", earlier, "--reasoning-effort", "high")
    assert "reasoning_effort" in finding(other, "report-mismatch")["message"]


def test_turns_of_a_stored_conversation_are_one_observation():
    turn = StoredPrompt(steps=8, acceptance_length=3, new_tokens=25, conversation=4)
    stored = ProbeResult(verdict="healthy", results=(turn, turn))
    assert Score(tuple(stored.score_of(turn, key) for key in "ab")).observations == 1


def test_an_effort_goes_where_each_engine_and_template_reads_it():
    run_probe(server := Vllm(), "--reasoning-effort", "high")
    efforts = {"reasoning_effort": "high", "reasoning_strength": "high"}
    options = efforts | {"enable_thinking": True, "thinking": True}
    assert server.bodies[0]["chat_template_kwargs"] == options
    assert (server.bodies[0]["reasoning_effort"], len(server.bodies)) == ("high", 8)


def test_sglangs_own_endpoint_gets_each_rows_sampling(rows):
    class Old(Sglang):
        def answer(self, path, body):
            sampled.extend([body["sampling_params"]["temperature"]] if path == "/generate" else [])
            return super().answer(path, body)

    sampled = []
    assert "no-chat-template" in warned(run_probe(Old(old=True), *rows))
    assert sampled == [0.6, 0]


@pytest.mark.parametrize(
    ("choice", "is_degenerate"),
    [
        ({"message": {"content": None, "tool_calls": [CALL]}}, False),
        ({"message": {"content": None}, "token_ids": list(range(27))}, False),  # half a call
        ({"message": {"content": None}, "token_ids": [5] * 27}, True),
        ({"message": {"content": None, "tool_calls": [None, {"function": 1}]}}, True),
    ],
)
def test_a_reply_that_is_only_a_tool_call_is_not_empty(rows, choice, is_degenerate):
    server = Vllm(extend=lambda reply, _: reply | {"choices": [choice]})
    outcome = run_probe(server, *rows, "--max-new-tokens", server.tokens)
    assert outcome.json["prompts"][0]["degenerate"] == is_degenerate


@pytest.mark.parametrize(
    "damage",
    [
        {"messages": [{"content": "Hi"}]},
        {"messages": [{"role": "user", "content": [1]}]},
        {"tools": [{"function": 1}]},
        {"sampling": {"temperature": -1}},
    ],
)
def test_a_damaged_prompt_in_a_report_is_refused(tmp_path, damage):
    report = run_probe(Vllm()).json
    report["prompts"][0] |= damage
    (path := tmp_path / "earlier.json").write_text(json.dumps(report))
    assert run_probe(Vllm(), "--against", path).codes == ["report-invalid"]


def test_a_page_does_not_quote_a_prompt_that_was_left_out():
    message = 'Prompt 2 ("SECRET") failed. The chat template of x refuses it: SECRET.'
    report = run_probe(Vllm()).json
    report["findings"] = [report["findings"][0] | {"message": message}]
    assert "SECRET" not in markdown_report("probe", report)


class Thinker(Vllm):
    """`shows` how a request that thinks can be told from one that does not."""

    default, shows, thinking_steps = True, "length", (0, 1, 0, 0) * 6

    def answer(self, path, body):
        self.thinks = body and body.get("chat_template_kwargs", {}).get("thinking", self.default)
        self.accepted = self.thinking_steps if self.thinks else (5, 7, 3, 6) * 3
        return super().answer(path, body)

    def extend(self, reply, body):
        reply["usage"]["prompt_tokens"] += 4 * (self.shows == "length" and not self.thinks)
        if self.shows == "ids" and body.get("return_token_ids"):
            reply["prompt_token_ids"] = [1, 2, 3 + self.thinks]
        if self.shows == "reasoning" and self.thinks:
            reply["choices"][0]["message"] = {"reasoning": "Let me see what is asked."}
        return reply


@pytest.mark.parametrize("shows", ["length", "ids", "reasoning"])
def test_a_server_that_is_slow_as_it_thinks_by_default_is_not_healthy(shows):
    outcome = run_probe(server := Thinker(shows=shows))
    found = outcome.json["default_thinking"]
    assert (outcome.json["acceptance_length"], found["without_thinking"]) == (6.25, 6.25)
    assert (found["acceptance_length"], found["prompts"]) == (1.25, 8)
    assert server.bodies[-1]["max_tokens"] == found["max_new_tokens"] > 48
    assert (outcome.json["verdict"], warned(outcome)) == ("weak", ["slow-when-thinking"])
    assert "verdict-healthy" not in outcome.codes


def test_a_server_that_cannot_stop_thinking_is_not_judged_by_how_that_opens():
    class Always(Thinker):
        def answer(self, path, body):
            self.thinks, is_long = True, body and body["max_tokens"] > 48
            self.accepted = self.thinking_steps if is_long else (5, 7, 3, 6) * 3
            return Vllm.answer(self, path, body)

    outcome = run_probe(Always(shows="reasoning"))
    found = outcome.json["default_thinking"]
    assert (found["acceptance_length"], found["without_thinking"]) == (1.25, None)
    assert (outcome.json["verdict"], warned(outcome)) == ("weak", ["slow-when-thinking"])
    assert "thinking off" not in finding(outcome, "slow-when-thinking")["message"]
    assert "thinking-unsupported" in run_probe(Always(shows="reasoning"), "--no-thinking").codes


def test_doctor_finds_the_default_thinking_in_a_server_and_in_its_report(tmp_path):
    (saved := tmp_path / "probe.json").write_text(run_probe(Thinker()).stdout)
    with Thinker() as server:
        for thing in (server.url, saved):
            assert forge("doctor", thing, "--json").json["cause"]["code"] == "slow-when-thinking"


def test_a_default_mode_that_cannot_be_measured_is_warned_of():
    server = Thinker()
    server.override = lambda handler: len(server.bodies) > 10 and handler.send(500, {})
    outcome = run_probe(server)
    assert (outcome.json["default_thinking"], warned(outcome)) == (None, ["thinks-by-default"])


def test_the_minimum_holds_for_the_default_mode_too():
    assert run_probe(Thinker(), "--min-acceptance", 3).status == 1
    assert run_probe(Thinker(), "--min-acceptance", 3, "--no-thinking").status == 0


def test_thinking_that_costs_nothing_is_only_reported():
    outcome = run_probe(Thinker(thinking_steps=(5, 7, 3, 5) * 3))
    assert (outcome.json["verdict"], warned(outcome)) == ("healthy", [])
    assert "6.00" in finding(outcome, "thinks-by-default")["message"]


@pytest.mark.parametrize(
    ("server", "flags", "requests"),
    [
        (Thinker(default=False), (), 10),
        (Vllm(), (), 10),
        (Thinker(), ("--no-thinking",), 8),
        (Thinker(), ("--thinking",), 8),
    ],
)
def test_nothing_more_is_measured_if_it_does_not_think_or_the_user_chose(server, flags, requests):
    outcome = run_probe(server, *flags)
    assert (outcome.json["default_thinking"], len(server.bodies)) == (None, requests)
