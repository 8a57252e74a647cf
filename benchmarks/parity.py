"""`probe --parity` on real servers that run the example's config, or one with another value.

    python -m benchmarks.parity PATH_TO_LLAMA_CPP

The checkout needs llama-server and llama-quantize built. Exits with 1 if any run blames a sound
field, or under 19 in 20 are right. On a quantized target, inconclusive is not held against it.
"""

from __future__ import annotations

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import dflash_forge
from benchmarks.llama_cpp import EXAMPLE, Bench, convert_target
from benchmarks.measure import FORGE, measure
from benchmarks.verdicts import LAYOUT, PROMPTS
from dflash_forge.config.model import SLIDING
from dflash_forge.engines.client import Client, _Fetched
from dflash_forge.rules.parity import Parity
from tests.real_vllm.server import WITHOUT_VERSION, serving

Values = dict[str, Any]

SERVERS = ("vllm@0.36.0", "vllm@0.21.0", "F32", "Q8_0", "Q4_K_M")  # the last are llama.cpp's
SLIDES = {"layer_types": (SLIDING, SLIDING)}
TAPS_EARLY = "taps-early"  # as 0.21.0 reads them, unless the export is made for it
SERVED: dict[str, Values] = {
    "sound": {},
    "theta": {"rope_theta": 1e4},
    "mask": {"mask_token_id": 0},
    "window": {**SLIDES, "sliding_window": 32},
}
# Values that no list of rivals holds.
ODD: dict[str, Values] = {"odd-theta": {"rope_theta": 3e4}, "odd-mask": {"mask_token_id": 1000}}
# What --config says, beside the example's own and the served one.
OTHER_CONFIGS: dict[str, list[Values]] = {
    "sound": [{"rope_theta": 1e6}, {"mask_token_id": 2}, {**SLIDES, "sliding_window": 16}],
    "window": [{**SLIDES, "sliding_window": 2048}],
}


def setups(server: str) -> Iterator[tuple[str, str]]:
    """What is served, and the set of prompts that it gets."""
    yield from ((setup, "built-in") for setup in SERVED)
    if server == "vllm@0.21.0":
        yield TAPS_EARLY, "built-in"
    if server == "F32":
        yield from ((setup, "built-in") for setup in ODD)
        yield from (("sound", prompts) for prompts in ("like", "unlike"))


@contextmanager
def served(bench: Bench, server: str, setup: str) -> Iterator[str]:
    config = bench.config(bench.work / "served.json", **(SERVED | ODD).get(setup, {}))
    if not server.startswith("vllm"):
        with bench.serving(bench.export(config)) as url:
            yield url
        return
    line = bench.export(config, "vllm" if setup == TAPS_EARLY else server)
    with serving(f"{line} {WITHOUT_VERSION}", server.partition("@")[2]) as running:
        yield running.url


def probed(url: str, config: Path, prompts: str) -> Parity:
    how = {"prompts": PROMPTS[prompts], "device": "cpu", "timeout": 600}
    parity = dflash_forge.probe(url, config=config, parity=True, **how).parity
    assert parity
    return parity


def record(url: str, prompts: str, path: Path) -> None:
    """A CPU server takes minutes over the prompts, so its answers serve for every --config."""
    answers, request = [], Client._request

    def noting(*arguments: Any) -> _Fetched:
        fetched = request(*arguments)
        answers.append(fetched._replace(headers=dict(fetched.headers)))
        return fetched

    with patch.object(Client, "_request", noting):
        probed(url, EXAMPLE, prompts)
    path.write_text(json.dumps(answers))


def grade(parity: Parity, changed: set[str]) -> str:
    if parity.outcome == "as-written":
        return "missed" if changed else "right"
    if parity.outcome == "differs" and parity.reading:
        true = LAYOUT if changed & LAYOUT else changed  # one of these may stand for another
        return "right" if parity.reading.changes.keys() <= true else "wrong"
    return "wrong" if parity.outcome == "unexplained" and not changed else parity.outcome


def graded(bench: Bench, server: str, setup: str, prompts: str, answers: Path) -> Iterator[str]:
    if not answers.exists():
        with served(bench, server, setup) as url:
            record(url, prompts, answers)
    own, drafter = (SERVED | ODD).get(setup, {}), bench.work / "drafter"
    shutil.copytree(EXAMPLE, drafter, dirs_exist_ok=True)
    for values in ({}, *[own] * bool(own and setup in SERVED), *OTHER_CONFIGS.get(setup, ())):
        runs = {} if (server, setup) == ("vllm@0.21.0", "window") else own  # no layer slides there
        changed = {name for name in runs | values if runs.get(name) != values.get(name)}
        changed |= {"target_layer_ids"} if setup == TAPS_EARLY else set()
        bench.config(drafter / "config.json", **values)
        again = [_Fetched(*each) for each in json.loads(answers.read_text())]
        with patch.object(Client, "_request", side_effect=again):
            parity = probed("127.0.0.1", drafter, prompts)
        assert parity.reading
        shares = parity.own_share, parity.agreement, parity.reading.agreement
        cells = server, setup, prompts, values, parity.steps, *(f"{x:.1%}" for x in shares)
        found = parity.reading.changes, parity.outcome, grade(parity, changed)
        print("", *cells, *found, "", sep=" | ", flush=True)
        yield found[-1]


def timed(bench: Bench, server: str) -> float:
    """Both commands as they are typed, with their own defaults."""
    with served(bench, server, "sound") as url:
        smoke = measure([*FORGE, "smoke", EXAMPLE, "--server", url, "--device", "cpu"])
        parity = measure([*FORGE, "probe", url, "--config", EXAMPLE, "--parity", "--device", "cpu"])
    assert smoke.status == parity.status == 0
    print(f"{server}: {parity.seconds:.1f} s, where smoke --server takes {smoke.seconds:.1f} s")
    return parity.seconds / smoke.seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("llama_cpp", type=Path, help="a built checkout")
    parser.add_argument("--servers", nargs="+", choices=SERVERS, default=SERVERS)
    parser.add_argument("--only", choices=("outcomes", "time"))
    parser.add_argument("--answers", type=Path, help="a folder that keeps the servers' answers")
    parser.add_argument("--threads", default="-1")
    options = parser.parse_args()
    programs, passed = options.llama_cpp.resolve() / "build" / "bin", True
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        plain = convert_target(programs, work / "F32.gguf")
        for server in options.servers:
            if (target := work / f"{server}.gguf") != plain and server.startswith("Q"):
                quantize = [programs / "llama-quantize", plain, target, server]
                subprocess.run(quantize, check=True, capture_output=True)
            bench = Bench(programs / "llama-server", target, EXAMPLE, options.threads, work)
            if options.only != "time":
                for setup, prompts in setups(server):
                    answers = (options.answers or work) / f"{server}-{setup}-{prompts}.json"
                    totals[server].update(graded(bench, server, setup, prompts, answers))
            if options.only != "outcomes":
                passed &= timed(bench, server) <= 2
    for server, counts in totals.items():
        print(f"{server}: {dict(counts)}")
    plain_ones = sum((totals[x] for x in totals if not x.startswith("Q")), Counter())
    passed &= 20 * plain_ones["right"] >= 19 * plain_ones.total()
    sys.exit(0 if passed and not any(each["wrong"] for each in totals.values()) else 1)


if __name__ == "__main__":
    main()
