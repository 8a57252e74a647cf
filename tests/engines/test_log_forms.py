"""However a log was kept, and however long it is, it says the same."""

from __future__ import annotations

import gzip
import json
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest

from dflash_forge.core.findings import ForgeError
from dflash_forge.engines.logs.log import Log
from dflash_forge.engines.logs.read import looks_like_log, read_log
from dflash_forge.engines.server import Counts
from tests.support.logs import METRICS, READY, failed, read, traceback, vllm, vllm_start

RECORDED = sorted((Path(__file__).parents[1] / "fixtures/logs").rglob("*.log"))
SERVED = vllm_start() + READY + vllm(METRICS) + vllm(traceback("KeyError: 'é'"), "ERROR")
ACCESS = 'INFO:     127.0.0.1:1 - "GET /health HTTP/1.1" 200 OK\n'
PREFIXES = [
    "",
    "vllm-1  | ",
    "2026-05-01T12:00:00.123456789Z ",
    "llm_server-1  | 2026-05-01T12:00:00.123456789Z ",
    "May 01 12:00:00 box python3[4242]: ",
    "2026-05-01T12:00:00+0200 box llama-server[4242]: ",
    "[pod/llm-7d9f/server] ",
    "2026-05-01T12:00:00.123456789Z stderr F ",
    "(ServeReplica:llm pid=99, ip=10.0.0.2) ",
    "[rank0]: ",
    "(pid=99, ip=10.0.0.2) ",
    "> ",
]
ESCAPES = ["\x1b", "", "^[", "\\x1b", "\\033", "#033", "␛", "\ufffd"]


def gist(log: Log) -> object:
    entries = [(each.quote, each.text) for each in (*log.failures, *log.entries)]
    stretches = [(each.quote, each.counts) for each in log.stretches]
    flags = log.launch and log.launch.flags
    return log.release, flags, log.starts, log.last_alive, failed(log), entries, stretches


def disguised(text: str, choose: random.Random) -> bytes:
    prefix, escape = choose.choice(PREFIXES), choose.choice(ESCAPES)
    lines = [prefix + line for line in text.removesuffix("\n").split("\n")]
    if choose.random() < 0.5:
        coloured = f"{escape}[1;36m\\g<0>{escape}[0m".replace("\\x", "\\\\x").replace(
            "\\0", "\\\\0"
        )
        lines = [re.sub(r"\(\w+ pid=\d+\)|INFO|ERROR|^\S+", coloured, line) for line in lines]
    if choose.random() < 0.2:
        lines = [json.dumps({"log": f"{line}\n", "stream": "stdout"}) for line in lines]
    ending = choose.choice(["\n", "\r\n"])
    data = (ending.join(lines) + ending).encode(choose.choice(["utf-8", "utf-8-sig", "utf-16"]))
    return gzip.compress(data, 1) if choose.random() < 0.3 else data


@pytest.mark.parametrize("path", [None, *RECORDED], ids=lambda path: path and path.stem)
def test_prefixes_colours_and_encodings_change_nothing(path: Path | None) -> None:
    text = path.read_bytes().decode() if path else SERVED
    plain = gist(read(text))
    for seed in range(4 if path else 200):
        choose = random.Random(f"{path and path.name}{seed}")
        assert gist(read(disguised(text, choose))) == plain, seed


def test_a_pipe_is_read_and_left_open() -> None:
    code = "import sys; sys.stdout.buffer.write(bytes.fromhex(sys.argv[1]))"
    data = gzip.compress(SERVED.encode("utf-16"))
    with subprocess.Popen(
        [sys.executable, "-c", code, data.hex()], stdout=subprocess.PIPE
    ) as child:
        assert child.stdout
        assert gist(read_log(child.stdout, "server.log")) == gist(read(SERVED))
        assert not child.stdout.closed


def test_bad_bytes_and_a_huge_line_stop_nothing() -> None:
    log = read(b"\0" * 99 + b"\xff\xfe\x80\n" + b"x" * 10**6 + b"\n" + SERVED.encode())
    assert [each.quote.line for each in log.failures] == [11]
    assert max(len(each.quote.text) for each in log.entries) < 500


def test_a_long_line_that_docker_cut_is_joined() -> None:
    text = vllm_start(more=f"'x': '{'y' * 20_000}', ").splitlines(True)[1]
    records = (json.dumps({"log": part}) for part in (text[:16_384], text[16_384:]))
    assert read("\n".join(records)).drafter == "org/drafter"


def test_a_cut_gzip_file_is_refused() -> None:
    with pytest.raises(ForgeError) as refusal:
        read(gzip.compress(SERVED.encode())[:-20])
    assert refusal.value.finding.code == "file-unreadable"


@pytest.mark.slow
def test_a_long_log_loses_no_count_and_no_new_failure() -> None:
    chat = vllm(f"Received request 1: prompt: {METRICS!r}", site="logger")
    usual = (vllm(METRICS) + chat + traceback("ValueError: too long") + ACCESS * 20) * 2000
    first = vllm_start() + READY + usual
    log = read(first + traceback("KeyError: 'once'") + usual)
    assert failed(log) == ["KeyError: 'once'", "ValueError: too long"]
    assert log.failures[0].quote.line == first.count("\n") + 5
    assert log.counts == Counts(40_000, 48_000, 120_000, (24_000, 16_000, 8000))


@pytest.mark.slow
def test_the_last_of_very_many_starts_is_read() -> None:
    loop = (vllm_start("0.21.0") + vllm("Loading " * 2000) + traceback("KeyError: 1")) * 2000
    log = read(loop + vllm_start() + READY + ACCESS * 100_000)
    assert (log.starts, str(log.release), log.failures) == (2001, "vLLM 0.36.0", ())


@pytest.mark.slow
def test_a_crash_is_kept_behind_a_long_loop_of_restarts() -> None:
    served = vllm_start() + READY + (vllm(METRICS) + ACCESS * 50) * 1000
    loop = (vllm_start() + vllm("Loading " * 2000) + traceback("KeyError: 1")) * 300
    log = read(served + traceback("KeyError: 'first'") + loop)
    assert failed(log) == ["KeyError: 1"]
    assert [each.quote.line for each in log.earlier_failures] == [served.count("\n") + 5]


@pytest.mark.slow
def test_the_last_request_is_seen_among_many_idle_lines() -> None:
    request = ACCESS.replace("GET /health", "POST /v1/completions")
    served = SERVED + ACCESS * 40_000 + request
    assert read(served + ACCESS * 40_000).last_alive == served.count("\n")


@pytest.mark.parametrize(
    "text",
    [
        SERVED,
        "KeyError: 'a'",
        "version: 9000 (abc1234)\nllama-server -m t -md d",
        "Ignore import error when loading sglang.srt.models.other: no triton",
        "There is no module or parameter named 'fc' in DFlashQwen3Model",
        '{"error": {"code": 500, "message": "failed to process speculative batch"}}',
        "llama_model_load: error loading model: unknown model architecture: 'dflash'",
        "wrong number of tensors\n0.00.630.679 W srv  init: a warning",
        "srv  load_model: speculative decoding not supported by this context",
        "draft acceptance rate = 0.45312 (   58 accepted /   128 generated)",
        "It's slow.\n```\nvllm serve org/target --enforce-eager\n```\n",
        "vllm serve org/target --enforce-eager\n" + traceback("KeyError: 1"),
    ],
)
def test_what_looks_like_a_log(text: str) -> None:
    assert looks_like_log(text)


@pytest.mark.parametrize(
    "text",
    [
        'vllm serve org/target --speculative-config \'{"method": "dflash"}\'',
        "#!/bin/sh\ncat <<E\nValueError: no\nE\nvllm serve a",
        '# KeyError: 1\n[ -d a ] || { echo "RuntimeError: no a"; exit 1; }\nvllm serve a',
        'until grep -q "Application startup complete" log; do sleep 1; done\nvllm serve a &',
        'vllm serve a 2>&1 | grep "Mean acceptance length: 1"',
        "name: a\nservices:\n  a:\n    image: vllm/vllm-openai\n    command: |\n      --model a",
        "model: org/target\nspeculative-config:\n  method: dflash\n",
        "",
    ],
)
def test_what_does_not(text: str) -> None:
    assert not looks_like_log(text)
