"""probe --parity, against stand-ins that really draft, and against the steps of real servers."""

import json
import re
import shlex
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoTokenizer

from dflash_forge.measure.prompts import BUILT_IN_PROMPTS
from tests.support.cli import forge
from tests.support.engine_servers import finding, run_probe
from tests.support.streaming_servers import STREAMING, StreamingVllm, decoder
from tests.support.targets import (
    fitted_drafter,
    plain_text,
    random_target,
    save_drafter,
    save_target,
)

pytestmark = pytest.mark.slow

PROMPTS, NEW = ["one", "two", "six", "ten"], 64
EXAMPLE = Path(__file__).parents[2] / "examples" / "smollm2-135m"
RECORDED = Path(__file__).parents[1] / "fixtures" / "steps"


def encoder(target):
    tokenizer = AutoTokenizer.from_pretrained(target)
    return lambda chat: tokenizer.apply_chat_template(chat, add_generation_prompt=True).input_ids


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    root, model = tmp_path_factory.mktemp("a [b] é"), random_target()
    target = save_target(model, root / "target")
    encode = encoder(target)
    asked = [encode([{"role": "user", "content": each}]) for each in PROMPTS]
    fitted = fitted_drafter(
        model, [plain_text(model, ids, NEW + 8) for ids in asked], 40, target_layer_ids=(1, 2)
    )
    drafter = save_drafter(fitted, root / "drafter")
    (root / "prompts.json").write_text(json.dumps(PROMPTS))
    options = ("--config", drafter, "-t", target, "--parity", "--device", "cpu")
    options += ("--prompts", root / "prompts.json", "--max-new-tokens", NEW)

    def server(engine="vllm", served=fitted, target=model, changes=None, **how):
        served = served.with_config(served.config.replace(**changes or {}))
        decode = decoder(target, served)
        how |= {"encode": encode, "decode": decode, "width": served.drafts_per_step}
        return STREAMING[engine](**how)

    def probe(*further, **how):
        return run_probe(server(**how), *options, *further)

    return SimpleNamespace(
        fitted=fitted, config=fitted.config, server=server, probe=probe, options=options
    )


def test_a_prompt_that_is_too_long_costs_no_other(world, tmp_path):
    many = {"messages": [{"role": "user", "content": "so " * 9}] * 60}
    (path := tmp_path / "long.json").write_text(json.dumps([many, *PROMPTS]))
    outcome = run_probe(world.server(), *world.options[:-4], "--prompts", path, *world.options[-2:])
    assert "exceeds the target's context" in finding(outcome, "prompt-failed")["message"]
    assert outcome.json["parity"]["outcome"] == "as-written"


@pytest.mark.parametrize(
    "how",
    [
        {"engine": "vllm"},
        {"engine": "vllm", "per_request": True, "merges": lambda _, chunk: chunk % 3},
        {"engine": "sglang"},
        {"engine": "sglang", "incremental": True},
        {"engine": "llama.cpp"},
        {"engine": "llama.cpp", "unsent": (55,)},
    ],
)
def test_a_sound_server_runs_the_config_as_written(world, how):
    outcome = world.probe(**how)
    parity = outcome.json["parity"]
    assert (parity["outcome"], parity["agreement"], parity["target_passes"]) == ("as-written", 1, 1)
    assert parity["reading"] == {"name": "as-written", "changes": {}, "agreement": 1}
    assert parity["runner_up"]["agreement"] < 1 and parity["lead"] > 0
    lost = outcome.json["steps"] - parity["steps"]
    assert lost > len(PROMPTS) if "unsent" in how else lost == len(PROMPTS)  # the last of each


@pytest.mark.parametrize("engine", STREAMING)
@pytest.mark.parametrize(
    "changes",
    [
        {"rope_theta": 1e7},
        {"mask_token_id": 0},
        {"layer_types": ["sliding_attention"] * 2, "sliding_window": 16},
    ],
)
def test_another_value_in_the_server_is_named(world, engine, changes):
    outcome = world.probe(engine=engine, changes=changes)
    parity = outcome.json["parity"]
    assert (parity["outcome"], outcome.status) == ("differs", 1)
    assert (parity["reading"]["changes"], parity["reading"]["agreement"]) == (changes, 1)
    assert outcome.json["verdict"] != "healthy"


@pytest.mark.parametrize(
    "changes",
    [{"rope_theta": 3e4}, {"layer_types": ["sliding_attention"] * 2, "sliding_window": 24}],
)
def test_a_value_between_the_usual_ones_is_found(world, changes):
    assert world.probe(changes=changes).json["parity"]["reading"]["changes"] == changes


def test_rivals_that_cannot_run_together_are_left_out(world, tmp_path):
    slides = world.config.replace(layer_types=("sliding_attention",) * 2, sliding_window=16)
    written = save_drafter(world.fitted.with_config(slides), tmp_path / "drafter")
    server = world.server(changes={"mask_token_id": 40})
    parity = run_probe(server, "--config", written, *world.options[2:]).json["parity"]
    assert parity["outcome"] != "as-written"


def test_two_faults_at_once_are_both_named(world):
    changes = {"rope_theta": 1e7, "is_causal": True}
    assert world.probe(changes=changes).json["parity"]["reading"]["changes"] == changes


@pytest.mark.parametrize("version", [None, "0.21.0", "0.36.0"])
def test_a_known_fault_is_named_with_its_cures(world, version, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    early = [tap - 1 for tap in world.config.target_layer_ids]
    pages = {"/version": {"version": version}} if version else {}
    outcome = world.probe(changes={"target_layer_ids": early}, pages=pages)
    reading, found = outcome.json["parity"]["reading"], finding(outcome, "parity-differs")
    assert (reading["name"], reading["changes"]) == ("vllm/taps-early", {"target_layer_ids": early})
    assert outcome.json["diagnosis"] == "engine"
    assert ("calls itself" in found["message"]) == (version == "0.36.0")
    assert "Upgrade to vLLM 0.22.0" in found["fix"]
    command = shlex.split(re.findall("`dflash-forge (.+?)`", found["fix"])[-1])
    assert forge(*command).status == 0
    exported = json.loads(Path(command[-1], "config.json").read_text())
    assert exported["eagle_aux_hidden_state_layer_ids"] == [tap + 2 for tap in early]


@pytest.mark.parametrize("engine", STREAMING)
def test_fewer_drafts_than_a_block_are_no_fault(world, engine):
    parity = world.probe(engine=engine, changes={"block_size": 3}).json["parity"]
    assert (parity["outcome"], parity["agreement"]) == ("as-written", 1)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_reply_with_merged_chunks_is_asked_again(world, engine):
    server = world.server(engine, merges=lambda request, chunk: request == 2 and chunk % 2)
    assert run_probe(server, *world.options).json["parity"]["agreement"] == 1
    assert sum("stream" in body for body in server.bodies) == len(PROMPTS) + 1


@pytest.mark.parametrize("how", [{}, {"metrics": False}, {"others": lambda _: True}])
def test_a_server_that_always_merges_is_not_accused(world, how):
    outcome = world.probe(merges=lambda _, chunk: chunk % 2 and chunk < 16, **how)
    assert outcome.json["parity"]["outcome"] == "inconclusive"
    assert "--per-request-spec-decode-metrics" in finding(outcome, "parity-inconclusive")["fix"]


def test_other_traffic_hides_no_fault(world):
    parity = world.probe(changes={"rope_theta": 1e7}, others=lambda _: True).json["parity"]
    assert (parity["outcome"], parity["reading"]["changes"]) == ("differs", {"rope_theta": 1e7})


def test_steps_that_no_reading_predicts_are_located(world):
    server = world.server()
    sound = server.decode

    def failing_from_the_second_draft(prompt, limit):
        reply, accepted = sound(prompt, limit)
        halved = ([1] * ((n + 1) // 2) + [0] * ((n + 1) % 2) for n in accepted)
        return reply, [drafts for steps in halved for drafts in steps]

    server.decode = failing_from_the_second_draft
    outcome = run_probe(server, *world.options)
    parity = outcome.json["parity"]
    assert (parity["outcome"], outcome.status) == ("unexplained", 1)
    assert min(parity["by_position"], key=lambda x: x["agreement"])["label"] == "position 2"
    for parts in ("by_context", "by_prompt"):
        assert sum(each["steps"] for each in parity[parts]) == parity["steps"]


def test_a_few_misses_that_all_go_one_way_clear_nothing(world):
    server = world.server()
    sound = server.decode

    def dead_at_the_end(prompt, limit):
        reply, accepted = sound(prompt, limit)
        return reply, [*accepted[:-3], *[0] * (3 + sum(accepted[-3:]))]

    server.decode = dead_at_the_end
    parity = run_probe(server, *world.options).json["parity"]
    assert parity["agreement"] < 1 and parity["outcome"] in ("inconclusive", "unexplained")


def test_steps_alone_show_that_a_server_speculates(world):
    outcome = world.probe(metrics=False)
    assert outcome.json["parity"]["outcome"] == "as-written"
    assert "no-speculation" not in outcome.codes


@pytest.mark.parametrize("seed", range(3))
def test_other_weights_blame_no_field(world, seed):
    torch.manual_seed(seed)
    other = world.fitted.with_config(world.config)
    noisy = {name: x + x.std() * torch.randn_like(x) for name, x in other.state_dict().items()}
    other.load_state_dict(noisy, assign=True)
    assert world.probe(served=other).json["parity"]["outcome"] in ("unexplained", "inconclusive")


def test_another_target_is_not_taken_for_a_fault(world):
    outcome = world.probe(target=random_target("qwen3.5"))
    assert outcome.json["parity"]["outcome"] == "inconclusive"
    assert "another model" in finding(outcome, "parity-inconclusive")["message"]


def test_a_few_steps_clear_nothing(world):
    parity = run_probe(world.server(), *world.options[:-1], 12).json["parity"]
    assert (parity["outcome"], parity["agreement"]) == ("inconclusive", 1)


def test_a_server_that_does_not_speculate_costs_no_pass(world):
    server = world.server(speculating=False)
    server.decode = lambda prompt, limit: (list(range(limit)), [0] * (limit - 1))
    outcome = run_probe(server, *world.options)
    assert "no-speculation" in outcome.codes
    parity = outcome.json["parity"]
    assert (parity["outcome"], parity["target_passes"]) == ("inconclusive", 0)


def test_the_terminal_and_the_page_show_the_readings(world, tmp_path):
    with world.server(changes={"rope_theta": 1e7}) as server:
        shown = forge("probe", server.url, *world.options, "--report", tmp_path / "page.md").stdout
    for text in (shown, (tmp_path / "page.md").read_text()):
        assert re.search(r"theta\W+10000000\S*\W+100\.0%", text) and "differs" in text


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--parity"], "--config"),
        (["--parity", "--watch", 1], "--watch"),
        (["--device", "cpu"], "--parity"),
        (["--parity", "--config", EXAMPLE, "--temperature", 1], "--temperature 0"),
    ],
)
def test_what_cannot_be_replayed_is_refused_before_a_prompt_is_sent(options, cause):
    outcome = run_probe(server := StreamingVllm(), *options)
    assert outcome.status == 2 and cause in outcome.stdout and not server.bodies


@pytest.mark.parametrize(
    ("stream", "code"),
    [
        ('data: {"error": {"message": "The engine died"}}\n\n', "server-error"),
        ('data: {"choices": [{"delta": {"content": "no ids"}}]}\n\n', "server-not-understood"),
        ("<html>", "server-not-understood"),
    ],
)
def test_a_stream_without_tokens_gets_one_message(world, stream, code):
    server = world.server(override=lambda at: at.command == "POST" and at.send(200, stream))
    assert run_probe(server, *world.options).codes == [code]


@cache
def example_encoder():
    return encoder("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.mark.model
@pytest.mark.parametrize("path", sorted(RECORDED.glob("*.json")), ids=lambda path: path.stem)
def test_the_steps_of_real_servers(path):
    """Each file holds a real server's replies to the built-in prompts, with the example drafter."""
    recorded = json.loads(path.read_text())
    replies = iter(recorded["replies"])
    server = STREAMING[recorded["engine"]](
        encode=example_encoder(), decode=lambda *_: next(replies), pages={}
    )
    outcome = run_probe(server, "--config", EXAMPLE, "--parity", "--device", "cpu")
    assert len(server.bodies) == len(BUILT_IN_PROMPTS)
    parity = outcome.json["parity"]
    assert parity["outcome"] in recorded["outcomes"]
    if parity["outcome"] == "differs":
        assert parity["reading"]["changes"] == recorded["changes"]
