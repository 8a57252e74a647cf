"""tune's predictions against a real llama.cpp server, at every draft count.

python -m benchmarks.tune LLAMA_CPP [--target-gguf FILE] [--rounds N]
"""

from __future__ import annotations

import argparse
import json
import re
import shlex
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from benchmarks.llama_cpp import EXAMPLE, convert_target, forge, serving
from dflash_forge import probe

COUNTS, TIMED = range(1, 8), (1, 4, 7)
CONTEXT = 2048  # as `serving` starts the server


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("llama_cpp", type=Path, help="a built checkout")
    parser.add_argument("--target-gguf", type=Path, help="default: converted to F32")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    binary = options.llama_cpp.resolve() / "build" / "bin" / "llama-server"
    with tempfile.TemporaryDirectory() as name, ExitStack() as servers:
        work = Path(name)
        target = options.target_gguf or convert_target(options.llama_cpp, work / "target.gguf")
        urls = {0: servers.enter_context(serving([binary, "-m", target, "-t", 1], work / "0.log"))}
        for count in COUNTS:
            flags = ("--for", "llama.cpp", "--target-gguf", target, "--drafts", count)
            line = forge("export", EXAMPLE, *flags, "-o", work / str(count))["command"]
            command = [binary, *shlex.split(line)[1:], "-t", 1, "-np", 1, "-lv", 4]
            urls[count] = servers.enter_context(serving(command, work / f"{count}.log"))
        # The first round gives tune its timings; the others, in turns, judge its choice.
        first, *sweep = (
            {n: probe(url) for n, url in urls.items()} for _ in range(1 + options.rounds)
        )
        timings = []
        for count in (0, *TIMED):
            (work / f"{count}.json").write_text(json.dumps(first[count].to_json()))
            timings += ["--timings", work / f"{count}.json"]
        tuned = forge("tune", EXAMPLE, *timings, "--context", CONTEXT, "--device", "cpu")
        log = (work / "7.log").read_text()

    speeds = {n: median(each[n].tokens_per_second for each in sweep) for n in urls}
    print("| Drafts | Length | Server's | Tokens/s | Server's |\n|---|---|---|---|---|")
    print(f"| none | | | | {speeds[0]:.1f} |")
    for count in tuned["counts"]:
        n = count["drafts"]
        lengths = f"{count['acceptance_length']:.2f} | {first[n].acceptance_length:.2f}"
        print(f"| {n} | {lengths} | {count['tokens_per_second']:.1f} | {speeds[n]:.1f} |")
    best = tuned["recommended_drafts"]
    print(
        f"Recommended: {best}, at {speeds[best] / max(speeds.values()):.1%} of the best throughput."
    )
    for key, label in (("weights_bytes", "model"), ("cache_bytes", "KV")):
        logged = re.findall(rf"{label} buffer size = +([\d.]+) MiB", log)[-1]
        print(f"{key}: predicted {tuned['memory'][key] / 2**20:.2f} MiB, logged {logged} MiB")


if __name__ == "__main__":
    main()
