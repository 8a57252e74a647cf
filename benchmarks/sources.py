"""The example drafter on each source of text, with a real llama.cpp as the server.

    python -m benchmarks.sources PATH_TO_LLAMA_CPP

Exits with 1 unless --text gives the live loop's steps, --server is within 5% of probe, and text
that is not the target's own gets no verdict.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.llama_cpp import EXAMPLE, TARGET, convert_target, forge, serving
from dflash_forge import smoke
from dflash_forge.measure.texts import TextOptions, trace_output
from dflash_forge.measure.tracer import Tracer
from dflash_forge.targets.load import load_target
from dflash_forge.targets.machine import PlacementOptions

RELATIVE = "HuggingFaceTB/SmolLM2-360M-Instruct"
QUANTIZED = ("Q8_0", "Q4_K_M")


def run(label: str, **options: Any) -> dict[str, Any]:
    report = smoke(EXAMPLE, TARGET, device="cpu", **options).to_json()
    own = "" if report["own_share"] is None else f"{report['own_share']:.1%}"
    cells = f"{report['acceptance_length']:.2f} | {report['steps']} | {report['target_passes']}"
    print(f"| {label} | {cells} | {own} | {report['verdict']} |", flush=True)
    return report


def conversations(report: dict[str, Any]) -> list[dict[str, Any]]:
    return [
        {"messages": [*each["messages"], {"role": "assistant", "content": each["text"]}]}
        for each in report["prompts"]
    ]


def steps(report: dict[str, Any]) -> list[Any]:
    return [(each["steps"], each["per_position"]) for each in report["prompts"]]


def is_near_probe(binaries: Path, gguf: Path, label: str, work: Path, threads: str) -> bool:
    exported = forge(
        *("export", EXAMPLE, "--target", TARGET, "--for", "llama.cpp", "--target-gguf", gguf),
        *("-o", work / label),
    )
    command = [binaries / "llama-server", *exported["arguments"][1:], "--threads", threads]
    with serving(command, work / "server.log") as url:
        probed = forge("probe", url, "--timeout", 600)
        print(f"| probe, {label} | {probed['acceptance_length']:.2f} | {probed['steps']} | | | |")
        served = run(f"`--server`, {label}", server=url)
    return bool(abs(served["acceptance_length"] / probed["acceptance_length"] - 1) <= 0.05)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("llama_cpp", type=Path, help="built, with llama-server and llama-quantize")
    parser.add_argument("--target-gguf", type=Path, help="in F32; default: converted anew")
    parser.add_argument("--threads", default="-1")
    options = parser.parse_args()
    binaries = options.llama_cpp / "build" / "bin"
    print("| Text | Length | Steps | Passes | Own choice | Verdict |\n|---|---|---|---|---|---|")
    live = run("the live loop")
    passed = steps(run("`--text`, its own replies", text=conversations(live))) == steps(live)
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        gguf = options.target_gguf or convert_target(options.llama_cpp.resolve(), work / "F32.gguf")
        passed &= is_near_probe(binaries, gguf, "F32", work, options.threads)
        for kind in QUANTIZED:
            smaller = work / f"{kind}.gguf"
            command = [binaries / "llama-quantize", gguf, smaller, kind]
            subprocess.run(command, check=True, capture_output=True)
            passed &= is_near_probe(binaries, smaller, kind, work, options.threads)
    others = {
        "sampled at 0.7": conversations(run("live, at 0.7", temperature=0.7)),
        "by SmolLM2-360M": written_by(RELATIVE),
    }
    for label, text in others.items():
        passed &= run(f"`--text`, {label}", text=text)["verdict"] == "inconclusive"
    sys.exit(0 if passed else 1)


def written_by(model: str) -> list[dict[str, Any]]:
    with (
        tempfile.TemporaryDirectory() as folder,
        Tracer(load_target(model), TextOptions(), PlacementOptions(device="cpu")) as tracer,
    ):
        texts = tracer.record([0], trace_output(Path(folder, "trace"))).texts
    replies = ({"role": "assistant", "content": tracer.chat.decode(x.reply)} for x in texts)
    return [
        {"messages": [*x.prompt.messages, reply]} for x, reply in zip(texts, replies, strict=True)
    ]


if __name__ == "__main__":
    main()
