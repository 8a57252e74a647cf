"""Each source of text gives the steps of the live loop."""

import json

import numpy as np
import pytest
import torch

import dflash_forge
from dflash_forge.measure.chat import Chat
from dflash_forge.measure.prompts import Prompt, WrittenReply
from dflash_forge.measure.texts import Text, Texts
from dflash_forge.measure.trace import Trace
from dflash_forge.targets.load import load_target
from dflash_forge.targets.target import Target
from tests.support.cli import assert_fits_schema, forge, refusal
from tests.support.simulated_gpus import simulated_gpus
from tests.support.targets import random_target, save_target
from tests.support.traces import NEW, Serving, steps_of


def test_the_live_run_has_ended_and_cut_replies_and_accepts_drafts(pair):
    lengths = [each["new_tokens"] for each in pair.live["prompts"]]
    assert min(lengths) < max(lengths) == NEW
    assert pair.live["acceptance_length"] > 1.5
    assert pair.live["target_passes"] > pair.live["steps"]


@pytest.mark.parametrize("limit", [(), ("--max-new-tokens", NEW)])
def test_the_targets_own_replies_as_text(pair, limit):
    outcome = pair.smoke("--text", pair.text, *limit)
    report = outcome.json
    assert_fits_schema(report, "smoke")
    assert steps_of(report) == steps_of(pair.live)
    assert (report["target_passes"], report["own_share"], report["source"]) == (1, 1, "text")
    assert (report["verdict"], report["max_new_tokens"]) == (pair.live["verdict"], NEW)
    assert "the target needs 1 pass" in outcome.stderr


def test_max_new_tokens_cuts_written_replies(pair):
    report = dflash_forge.smoke(
        pair.drafter, pair.target, text=pair.conversations, max_new_tokens=9
    )
    live = pair.smoke("--prompts", pair.prompts, "--max-new-tokens", 9).json
    assert steps_of(report.to_json()) == steps_of(live)


def test_foreign_text_gets_no_verdict_even_from_a_saved_trace(pair, tmp_path):
    reply = pair.decode(pair.tokenizer("Not mine. " * 9).input_ids)
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": reply}]
    (tmp_path / "logs.json").write_text(json.dumps([{"messages": turns}]))
    first = pair.smoke("--text", tmp_path / "logs.json", "--save-trace", tmp_path / "trace")
    for outcome in (first, pair.smoke("--trace", tmp_path / "trace")):
        assert (outcome.status, outcome.json["verdict"]) == (0, "inconclusive")
        assert outcome.json["steps"] > 50
        assert outcome.json["own_share"] < 0.2
        assert "text-foreign" in outcome.codes


def test_a_target_that_does_not_fit_answers_together_and_is_replayed(pair):
    outcome = pair.smoke(*pair.asked, "--max-memory", "1KB")
    assert steps_of(outcome.json) == steps_of(pair.live)
    assert NEW == outcome.json["target_passes"] <= outcome.json["estimate"]["target_passes"]
    assert (outcome.json["lossless"], outcome.json["tokens_per_second"]) == (None, None)
    assert {"target-offloaded", "live-loop-skipped"} <= set(outcome.codes)


@pytest.mark.parametrize("owner", ["vllm", "sglang", "llamacpp", "another"])
def test_a_server_writes_the_replies(pair, owner, monkeypatch):
    monkeypatch.setenv("DFLASH_FORGE_API_KEY", "secret")
    with Serving(pair=pair, owner=owner, key="secret") as server:
        outcome = pair.smoke(*pair.asked, "--server", server.url)
    assert steps_of(outcome.json) == steps_of(pair.live)
    assert (outcome.json["target_passes"], outcome.json["source"]) == (1, "server")
    assert ("server-text-retokenized" in outcome.codes) == (owner == "another")
    assert {(body["model"], body["temperature"]) for body in server.bodies} == {("org/target", 0)}


@pytest.mark.parametrize("owner", ["vllm", "sglang", "llamacpp", "another"])
def test_a_servers_own_chat_template_is_followed_or_reported(pair, owner):
    with Serving(pair=pair, owner=owner, system="Be brief. ") as server:
        outcome = pair.smoke(*pair.asked, "--server", server.url)
    if owner == "another":
        assert {"server-template-differs", "text-foreign"} <= set(outcome.codes)
    else:
        assert outcome.json["own_share"] == 1


def test_a_server_with_another_model_gets_no_verdict(pair, tmp_path):
    other = save_target(random_target(seed=3), tmp_path)
    with Serving(pair=pair, owner="vllm") as server:
        report = dflash_forge.smoke(pair.drafter, other, server=server.url, max_new_tokens=20)
    assert (report.verdict, report.ok) == ("inconclusive", True)
    assert "text-foreign" in [finding.code for finding in report.findings]


@pytest.mark.parametrize(
    ("answer", "code"),
    [
        ({"choices": []}, "server-not-understood"),
        ({"choices": [{"message": {}, "token_ids": [5, 10**6]}]}, "server-other-model"),
    ],
)
def test_a_servers_unusable_answer(pair, answer, code):
    def override(handler):
        return handler.command == "POST" and handler.send(200, answer)

    with Serving(pair=pair, override=override) as server:
        assert pair.smoke("--server", server.url).codes == [code]


@pytest.mark.parametrize(
    "entry",
    [
        "a prompt",
        {"messages": [{"role": "user", "content": "no reply"}]},
        {"messages": [{"role": "assistant", "content": "no prompt"}]},
        {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": None}]},
    ],
)
def test_text_without_a_reply_is_refused_by_its_line(pair, tmp_path, entry):
    path = tmp_path / "logs.jsonl"
    path.write_text(f"{json.dumps(pair.conversations[0])}\n{json.dumps(entry)}\n")
    finding = refusal("smoke", pair.drafter, "-t", pair.target, "--text", path)
    assert (finding["code"], "line 2" in finding["message"]) == ("text-invalid", True)


@pytest.mark.parametrize(
    "options",
    [
        ("--text", "TEXT", "--prompts", "TEXT"),
        ("--text", "TEXT", "--server", "127.0.0.1:1"),
        ("--trace", "TEXT", "--text", "TEXT"),
    ],
)
def test_sources_that_contradict_each_other(pair, options):
    options = [pair.text if option == "TEXT" else option for option in options]
    assert pair.smoke(*options).codes == ["option-invalid"]


def test_a_server_samples_as_it_is_told_and_the_trace_says_so(pair, tmp_path):
    sampled = ("--temperature", 0.5, "--top-k", 7, "--seed", 3)
    with Serving(pair=pair, owner="vllm") as server:
        pair.trace(tmp_path / "trace", *pair.asked, "--server", server.url, *sampled)
    assert {(x["temperature"], x["top_k"], x["seed"]) for x in server.bodies} == {(0.5, 7, 3)}
    outcome = pair.smoke("--trace", tmp_path / "trace")
    assert (outcome.json["settings"]["temperature"], "sampled" in outcome.codes) == (0.5, True)


def test_the_target_samples_a_trace_from_its_own_distribution(pair, tmp_path):
    options = {"prompts": ["Hi"] * 400, "max_new_tokens": 1, "temperature": 2.0, "layers": [0]}
    report = dflash_forge.trace(pair.target, tmp_path / "trace", **options)
    trace = Trace.open(tmp_path / "trace")
    assert (report.own_share, trace.texts.is_own) == (None, True)
    drawn = torch.tensor([text.reply[0] for text in trace.texts]).bincount(minlength=96) / 400
    wanted = (pair.model(torch.tensor(pair.ids[-1:])).logits[0, -1] / 2).softmax(-1)
    assert (drawn - wanted).abs().max() < 0.05


@pytest.mark.parametrize(("text", "whole"), [("Yes.", "Hm.</t>Yes."), ("", "Hm.")])
def test_reasoning_is_put_back_where_the_template_has_it(pair, text, whole):
    chat = Chat(Target(load_target(pair.target)), thinking=True)
    chat.stop_ids = frozenset()
    chat.tokenizer.chat_template = (
        "{{ messages[0].content }}<t>{% for m in messages[1:] %}"
        "{{ m.reasoning_content }}</t>{{ m.content }}<end>{% endfor %}"
    )
    assert chat.decode(chat.encode_reply(Prompt.from_text("Q"), WrittenReply(text, "Hm."))) == whole


def test_python_callers_may_pass_numpy_numbers_and_message_objects(pair):
    chats = [{"messages": each["messages"][:1]} for each in pair.conversations]
    numbers = {"max_new_tokens": np.int64(NEW), "seed": np.int64(1), "top_p": np.float32(1)}
    report = dflash_forge.smoke(pair.drafter, pair.target, prompts=chats, **numbers)
    assert steps_of(json.loads(json.dumps(report.to_json()))) == steps_of(pair.live)


@pytest.mark.parametrize("source", ["text", "asked"])
def test_a_gpu_too_full_for_the_target_runs_it_by_layers(pair, source):
    options = ("--text", pair.text) if source == "text" else (*pair.asked, "--max-memory", "1KB")
    with simulated_gpus(free=(10**6, 3 * 10**9)):
        outcome = forge("smoke", pair.drafter, "-t", pair.target, *options, "--json")
    assert "On cuda:1" in outcome.stderr
    assert steps_of(outcome.json) == steps_of(pair.live)


@pytest.mark.parametrize(
    ("share", "is_own"), [(0.958, True), (0.904, False)], ids=["its 4-bit copy", "a larger model"]
)
def test_the_bar_for_a_verdict_parts_the_measured_writers(share, is_own):
    text = Text(Prompt.from_text("Q"), [0] * 1001, 1, 1001, round(1000 * share))
    assert Texts((text,), "text").is_own == Texts((text,), "server").is_own == is_own


@pytest.mark.parametrize("command", ["smoke", "compare", "tune", "recover", "trace"])
def test_a_wrong_address_costs_no_download(pair, command, monkeypatch, tmp_path):
    monkeypatch.delattr(Target, "stored")
    with Serving(pair=pair) as server:
        pass
    subject = ("-o", tmp_path / "trace") if command == "trace" else (pair.drafter,)
    finding = refusal(command, *subject, "-t", pair.target, "--server", server.url)
    assert finding["code"] == "server-unreachable"
