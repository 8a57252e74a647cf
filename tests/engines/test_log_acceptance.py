from __future__ import annotations

import textwrap

import pytest

from dflash_forge.engines.server import Counts
from tests.support.logs import METRICS, READY, read, vllm, vllm_start

DECODE = (
    "[2026-05-01 12:00:00{}] Decode batch, #running-req: {}, #token: 42, token usage: 0.01, "
    "accept len: {}, accept rate: {}, block accept len: 9.00, cuda graph: True\n"
)
OLD_LLAMA = """\
prompt eval time =     294.81 ms /    40 tokens (    7.37 ms per token,   135.68 tokens per second)
       eval time =    1784.52 ms /    80 tokens (   22.59 ms per token,    44.27 tokens per second)
      total time =    2079.34 ms /   120 tokens
"""
OLD_RATE = "draft acceptance rate = 0.45312 (   58 accepted /   128 generated)\n"
TOTALS = (
    "statistics dflash: #calls(b,g,a) = 1 21 21, #gen drafts = {}, #acc drafts = 15, "
    "#gen tokens = {}, #acc tokens = {}, dur(b,g,a) = 0.1, 3.2, 0.2 ms\n"
)


def test_vllms_lines_pool_by_their_counts() -> None:
    poor = (
        "SpecDecoding metrics: Mean acceptance length: 1.00, Accepted throughput: 0.00 tokens/s, "
        "Drafted throughput: 27.00 tokens/s, Accepted: 0 tokens, Drafted: 270 tokens, Verified: "
        "270 tokens, Per-position acceptance rate: 0.000, 0.000, 0.000, "
        "Avg Draft acceptance rate: 0.0%"
    )
    log = read(vllm(f"{METRICS}\n{poor}"))
    assert log.counts == Counts(100, 12, 300, (6, 4, 2))
    assert [(each.quote.line, each.time) for each in log.stretches] == [
        (1, "05-01 12:00:00"),
        (2, "05-01 12:00:00"),
    ]


def test_a_line_cut_anywhere_after_its_length_still_gives_that() -> None:
    for end in range(METRICS.index("2.20") + 4, len(METRICS)):
        counts = read(METRICS[:end]).counts
        assert 1 + counts.accepted / counts.steps == pytest.approx(2.2), METRICS[:end]
        assert counts.reached in ((), (6, 4, 2)), METRICS[:end]


@pytest.mark.parametrize(
    ("text", "engine", "counts"),
    [
        (
            "Mean acceptance length: 1.16, ... Avg Draft acceptance rate: 1.1%",
            "vllm",
            (100, 16, 1455),
        ),
        ("Avg Draft acceptance rate: 1.1%", "vllm", (0, 11, 1000)),
        (
            "SpecDecoding metrics: Draft acceptance rate: 40.0%, Mean acceptance length: 2.20, "
            "Accepted: 12 tokens, Drafted: 30 tokens, Per-position acceptance rate: 0.600, 0.400, "
            "0.200",
            "vllm",
            (10, 12, 30),
        ),
        ("Drafts:        10\nDraft tokens:    30\nAccepted tokens:   12\n", "vllm", (10, 12, 30)),
        ("accept len: 2.50, accept rate: 0.10", "sglang", (100, 150, 1500)),
        (
            "slot print_timing: id  0 | task 0 | draft acceptance = 0.45312 (   58 accepted /   "
            "128 generated), mean len =  3.90",
            "llama.cpp",
            (20, 58, 128),
        ),
        (OLD_LLAMA + OLD_RATE, "llama.cpp", (21, 58, 128)),
        (OLD_RATE, "llama.cpp", (0, 58, 128)),
        ("llama-server -m a -md b --spec-draft-n-max 8\n" + OLD_RATE, "llama.cpp", (16, 58, 128)),
        (OLD_LLAMA + OLD_RATE + OLD_RATE, "llama.cpp", (21, 58, 128)),
        ((OLD_LLAMA + OLD_RATE + TOTALS.format(21, 128, 58)) * 2, "llama.cpp", (42, 116, 256)),
        (TOTALS.format(10, 70, 9) + TOTALS.format(21, 128, 58), "llama.cpp", (21, 58, 128)),
        (
            "Speculative decoding: 3.50 accepted tokens/round (2.50 accepted drafts/round, 35.7% "
            "of drafted, avg draft 7.00) over 20 rounds",
            "mlx-vlm",
            (20, 50, 140),
        ),
        (
            "2026-05-01 12:00:00,123 - omlx.engine.dflash - INFO - DFlash generation complete: "
            "100 tokens, 19.2 tok/s, acceptance=75.0%, cycles=25",
            "mlx",
            (25, 75, 0),
        ),
        ("[dflash] 50.1 tok/s | 75.0% accepted | 100 tokens | 2.0s", "mlx", (25, 75, 0)),
    ],
)
def test_each_wording(text: str, engine: str, counts: tuple[int, int, int]) -> None:
    log = read(text)
    total = log.counts
    assert (total.steps, total.accepted, total.drafted) == counts
    assert log.release and log.release.engine.name == engine


def test_sglangs_lines_weigh_by_running_requests_and_the_interval() -> None:
    lines = DECODE.format("", 3, "2.00", "0.14") + DECODE.format("", 1, "6.00", "0.71")
    assert (read(lines).counts.steps, read(lines).counts.accepted) == (160, 320)
    echo = "server_args=ServerArgs(model_path='t', decode_log_interval=10)\n"
    counts = read(echo + lines).counts
    assert (counts.steps, counts.accepted, counts.estimated) == (40, 80, True)


@pytest.mark.parametrize(
    ("ranks", "steps"),
    [((" TP0", " TP1"), 40), ((" PP0 TP0", " PP1 TP0"), 40), ((" DP0 TP0", " DP1 TP1"), 80)],
)
def test_ranks_that_share_a_batch_count_once(ranks: tuple[str, str], steps: int) -> None:
    lines = "".join(DECODE.format(rank, 1, "2.00", "0.14") for rank in ranks)
    assert read(lines).counts.steps == steps


def test_sglangs_warm_up_does_not_count() -> None:
    log = read(
        "server_args={'model_path': 't'}\n"
        + READY
        + DECODE.format("", 1, "1.00", "0.00")
        + "[2026-05-01 12:00:00] The server is fired up and ready to roll!\n"
        + DECODE.format("", 1, "3.00", "0.29")
    )
    assert [each.quote.line for each in log.stretches] == [5]


def test_many_lines_become_few_stretches_with_the_same_sum() -> None:
    log = read(vllm_start() + READY + vllm(METRICS) * 1500)
    assert 100 < len(log.stretches) <= 256
    assert log.counts == Counts(15_000, 18_000, 45_000, (9000, 6000, 3000))
    assert [each.counts.steps for each in log.stretches[-20:]] == [10] * 20


@pytest.mark.parametrize(
    "line",
    [
        METRICS,
        "Decode batch, #running-req: 3, token usage: 0.01, accept len: 3.25, accept rate: 0.15",
        "draft acceptance = 0.45312 (   58 accepted /   128 generated), mean len =  3.90",
    ],
)
def test_a_line_that_was_wrapped_is_read_whole(line: str) -> None:
    whole = read(line).counts
    for width in range(20, len(line)):
        anywhere = [line[at : at + width] for at in range(0, len(line), width)]
        for parts in (textwrap.wrap(line, width), anywhere):
            log = read("\n".join([*parts, "KeyError: 1"]))
            assert (log.counts, len(log.failures)) == (whole, 1), parts


@pytest.mark.parametrize("order", [1, -1])
def test_of_two_servers_the_worse_is_read(order: int) -> None:
    lines = ["good-1  | accept len: 4.00\n", "poor-1  | accept len: 1.00\n"]
    log = read("".join(lines[::order]))
    assert (log.servers, log.counts.accepted) == (("poor-1", "good-1"), 0)
