"""--suite, held against z-lab's own benchmark."""

import json
import re
import sys
import time
from argparse import Namespace
from dataclasses import replace
from statistics import fmean
from types import SimpleNamespace

import pyarrow as pa
import pytest
import torch
from huggingface_hub import ModelCard
from pyarrow import parquet
from transformers import AutoTokenizer

from dflash_forge import compare, smoke
from dflash_forge.cli.page import markdown_report
from dflash_forge.measure.suites import SUITES, Suite, digest_of
from dflash_forge.measure.traffic import choose_prompts
from tests.support.cli import forge, refused
from tests.support.engine_servers import Vllm, run_probe
from tests.support.models import zlab_twin
from tests.support.targets import (
    fitted_drafter,
    plain_text,
    random_target,
    save_drafter,
    save_target,
)
from tests.support.traces import Pair, Serving

benchmark = pytest.importorskip("dflash.benchmark")

NEW, ROWS = 24, 4
CHATS = [[f"Question {n * 37} of {n}", f"And then {n * 11}?"] for n in range(7)]


def hub_rows(name, count=200):
    if name == "mt-bench":
        return [{"prompt": [f"é {n}", f"more {n}"], "category": "x"} for n in range(count)]
    row = dict.fromkeys(("answer", "solution", "test"), "not the prompt")
    column = {"gsm8k": "question", "math500": "problem"}.get(name, "prompt")
    return [{**row, column: f"def f({n}):\n    {{é}}\n"} for n in range(count)]


def save_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        parquet.write_table(pa.Table.from_pylist(rows), path)
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def zlabs_rows(name, rows, monkeypatch):
    """As their benchmark words them, and the repo that it asked for."""
    asked = []
    datasets = SimpleNamespace(load_dataset=lambda *names, **_: asked.extend(names) or rows)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "datasets", datasets)
        return benchmark.load_and_process_dataset(name), asked[0]


def turns_of(traffic):
    return [{"turns": [*each.texts, *each.later_turns]} for each in traffic.prompts]


@pytest.mark.parametrize("file", ["raw/question.jsonl", "question.jsonl", "mt-bench.jsonl"])
def test_a_copy_may_be_a_folder_and_a_name_may_be_spelled_as_on_the_hub(tmp_path, file):
    suite = Suite.named("MT_Bench")
    with refused("prompts-invalid"):
        suite.traffic(tmp_path)
    copy = save_rows(tmp_path / file, hub_rows("mt-bench"))
    assert suite.traffic(tmp_path) == suite.traffic(copy)


@pytest.mark.parametrize("name", SUITES)
def test_the_hubs_file_gives_zlabs_sample_and_is_fetched_once(name, hub, tmp_path, monkeypatch):
    suite, rows = Suite.named(name), hub_rows(name)
    worded, repo = zlabs_rows(name, rows, monkeypatch)
    save_rows(tmp_path / "repo" / suite.file, rows)
    hub.repos[f"datasets/{repo}", "main"] = tmp_path / "repo"
    assert turns_of(suite.traffic()) == benchmark._select_dataset(worded, 128)
    hub.reply = 500, {}
    for limit in (5, 1000):
        assert turns_of(suite.traffic(None, limit)) == benchmark._select_dataset(worded, limit)


@pytest.mark.parametrize("name", SUITES)
def test_a_copy_is_worded_once_in_either_form(name, tmp_path, monkeypatch):
    worded, _ = zlabs_rows(name, hub_rows(name), monkeypatch)
    for rows in (hub_rows(name), worded):
        traffic = Suite.named(name).traffic(save_rows(tmp_path / "copy.jsonl", rows), 9)
        assert turns_of(traffic) == benchmark._select_dataset(worded, 9)


def test_a_copy_is_the_set_only_with_its_rows_in_order(monkeypatch):
    rows = hub_rows("gsm8k", 5)
    digest = digest_of([each["turns"] for each in zlabs_rows("gsm8k", rows, monkeypatch)[0]])
    suite = replace(SUITES["gsm8k"], size=5, digest=digest)
    assert (suite.traffic(rows).findings, suite.traffic(rows).prompts[0].kind) == ((), "gsm8k")
    for other in (rows[::-1], rows[:4]):
        traffic = suite.traffic(other)
        assert [each.code for each in traffic.findings] == ["suite-copy-differs"]
        assert traffic.prompts[0].kind == "gsm8k-altered"


def test_what_is_no_suite_is_refused(hub):
    with refused("option-invalid"):
        Suite.named("aime")
    with refused("option-invalid"):
        choose_prompts(["a"], "mbpp", 0, 0, None)
    for rows in ([], hub_rows("humaneval"), [{"question": 7}], [{"turns": []}]):
        with refused("prompts-invalid"):
            Suite.named("gsm8k").traffic(rows)
    with refused("hub-not-found"):
        Suite.named("gsm8k").traffic()
    hub.reply = 429, {}
    with refused("hub-rate-limited"):
        Suite.named("gsm8k").traffic()


@pytest.fixture(scope="module")
def chatting(tmp_path_factory):
    """A pair whose drafter knows both turns. A stop token ends some replies, the limit others."""
    root, model = tmp_path_factory.mktemp("suite"), random_target()
    model.lm_head.weight[95] = 0  # <unk>, which no text can spell
    pair = Pair.__new__(Pair)
    pair.model, pair.target = model, save_target(model, root / "target")
    pair.tokenizer = AutoTokenizer.from_pretrained(pair.target)

    def answer(messages):
        ids = pair.encode(messages)
        return ids, plain_text(model, ids, 76 - len(ids))[len(ids) :]

    chats = benchmark._select_dataset(CHATS, ROWS)
    firsts = [answer([{"role": "user", "content": first}]) for first, _ in chats]
    pair.stop = next(x for x in firsts[0][1][9:NEW] if x not in firsts[0][1][:9] + firsts[1][1])
    seconds = [
        answer(
            [
                {"role": "user", "content": first},
                {
                    "role": "assistant",
                    "content": pair.tokenizer.decode(pair.until_stop(reply[:NEW])),
                },
                {"role": "user", "content": second},
            ]
        )
        for (first, second), (_, reply) in zip(chats, firsts, strict=True)
    ]
    for name in ("config.json", "generation_config.json"):
        path = pair.target / name
        path.write_text(json.dumps(json.loads(path.read_text()) | {"eos_token_id": pair.stop}))
    texts = [ids + reply for ids, reply in firsts + seconds]
    pair.fitted = fitted_drafter(model, texts, 60)
    pair.drafter = save_drafter(pair.fitted, root / "drafter")
    model.generation_config.eos_token_id = pair.stop
    pair.copy = save_rows(root / "mt.jsonl", [{"prompt": each} for each in CHATS])
    pair.options = {"suite": "mt-bench", "prompts": pair.copy, "limit": ROWS, "device": "cpu"}
    pair.options["max_new_tokens"] = NEW
    return pair


def zlabs_benchmark(pair, monkeypatch, capsys):
    """The figure that it prints, and each turn's steps."""
    responses, summarize = [], benchmark._print_decode_summary
    loaded = pair.model, zlab_twin(pair.fitted), pair.tokenizer
    with monkeypatch.context() as patch:
        patch.setitem(
            sys.modules, "torch", SimpleNamespace(**vars(torch) | {"device": lambda _: "cpu"})
        )
        patch.setattr("dflash.model._cuda_time", time.perf_counter)
        patch.setattr(benchmark, "load_transformers_models", lambda *_: loaded)
        patch.setattr(
            benchmark, "load_and_process_dataset", lambda _: [{"turns": x} for x in CHATS]
        )
        patch.setattr(
            benchmark, "_print_decode_summary", lambda *x: (responses.extend(x[0]), summarize(*x))
        )
        unset = dict.fromkeys(("model", "draft", "block_size", "dataset", "reasoning"))
        greedy = {"temperature": 0.0, "top_p": 1.0, "top_k": 0}
        benchmark._run_transformers(
            Namespace(**unset, **greedy, max_samples=ROWS, max_new_tokens=NEW)
        )
    printed = re.search(r"Average Acceptance length: (\S+)", capsys.readouterr().out)[1]
    return printed, [each[max(each)] for each in responses]


@pytest.mark.slow
def test_the_mean_is_that_of_zlabs_benchmark(chatting, monkeypatch, capsys, tmp_path):
    pair = chatting
    printed, turns = zlabs_benchmark(pair, monkeypatch, capsys)
    mean = fmean(fmean(each.acceptance_lengths) for each in turns if each.acceptance_lengths)
    last_steps = [(x.num_output_tokens < NEW, *x.acceptance_lengths[-1:]) for x in turns]
    for stops in (True, False):  # each way of ending cuts a block short
        assert any(each[0] is stops and each[-1] > 1 for each in last_steps)

    live = smoke(pair.drafter, pair.target, **pair.options, save_trace=tmp_path / "trace")
    assert (f"{live.mean_acceptance_length:.2f}", len(live.prompts)) == (printed, 2 * ROWS)
    assert live.lossless and live.acceptance_length != pytest.approx(mean, abs=0.01)
    replayed = smoke(pair.drafter, pair.target, trace=tmp_path / "trace", device="cpu")
    (traced,) = compare([pair.drafter], pair.target, **pair.options).ranking
    with Serving(pair=pair, owner="vllm") as server:
        served = smoke(pair.drafter, pair.target, server=server.url, **pair.options)
    assert len(server.bodies) == 2 * ROWS
    for each in (live, replayed, traced, served):
        assert each.mean_acceptance_length == pytest.approx(mean)


@pytest.mark.slow
def test_our_card_names_the_suite_and_gives_the_mean(chatting, tmp_path):
    pair, path = chatting, tmp_path / "smoke.json"
    report = smoke(pair.drafter, pair.target, **pair.options).to_json()
    path.write_text(json.dumps(report | {"verdict": "healthy"}))
    options = ("--target", pair.target, "--for", "vllm", "-o", tmp_path / "out", "--figures", path)
    assert forge("export", pair.drafter, *options).status == 0
    text = ModelCard.load(tmp_path / "out" / "README.md").text.replace("\\", "")
    assert f"| Mean over prompts | {report['mean_acceptance_length']:.2f} |" in text
    assert "differs from z-lab's mt-bench" in text and f"max_new_tokens {NEW}" in text


def test_probe_asks_the_second_turn_after_the_servers_own_reply(tmp_path):
    copy, server = save_rows(tmp_path / "mt.jsonl", [{"turns": x} for x in CHATS]), Vllm()
    options = ("--suite", "mt-bench", "--prompts", copy, "--limit", 2, "--no-thinking")
    report = run_probe(server, *options).json
    chats = benchmark._select_dataset(CHATS, 2)
    sent = [[each["content"] for each in body["messages"]] for body in server.bodies]
    assert sent == [[a] for a, _ in chats] + [[a, server.text, b] for a, b in chats]
    assert {(body["max_tokens"], body["temperature"]) for body in server.bodies} == {(2048, 0)}
    assert len(report["prompts"]) == 4


def test_a_loop_counts_in_a_suites_mean_and_in_nothing_else(tmp_path):
    def every_third_loops(handler):
        if handler.path.endswith("completions"):
            loops = len(server.bodies) % 3 == 2
            server.text, server.accepted = ("la " * 99, (7,) * 8) if loops else ("Fine.", (1,) * 8)

    server, copy = (
        Vllm(override=every_third_loops),
        save_rows(tmp_path / "a.jsonl", hub_rows("mbpp", 6)),
    )
    report = run_probe(server, "--suite", "mbpp", "--prompts", copy).json
    assert (report["acceptance_length"], report["mean_acceptance_length"]) == (2, 4)


def test_a_page_keeps_the_suites_mean_though_it_hides_the_prompts(tmp_path):
    copy = save_rows(tmp_path / "copy.jsonl", hub_rows("mbpp", 3))
    page = markdown_report("probe", run_probe(Vllm(), "--suite", "mbpp", "--prompts", copy).json)
    assert "3.25 on mbpp" in page and "def f" not in page
