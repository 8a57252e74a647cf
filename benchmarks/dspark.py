"""Train a DSpark drafter briefly, serve its export with a real llama.cpp, and compare with smoke.

    python -m benchmarks.training.rollouts rollouts.safetensors
    python -m benchmarks.dspark PATH_TO_LLAMA_CPP rollouts.safetensors FOLDER

The layers start as the example drafter's, and are trained on with a new Markov head. A drafter
that FOLDER already holds is used as it is. Two controls show that the server uses the head and
the anchor's key. Exits with 1 unless every row is within 10% of smoke.
"""

from __future__ import annotations

import argparse
import json
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from benchmarks.llama_cpp import EXAMPLE, TARGET, convert_target, forge, serving
from benchmarks.training.train import train_to_file
from dflash_forge.config.dialects import write_zlab
from dflash_forge.drafters.drafter import require_config
from dflash_forge.rules.case import Case

WEIGHTS = "model.safetensors"
RANK = 32
_BIAS_TABLE = "markov_head.markov_w2.weight"


def train_dspark(rollouts: Path, folder: Path, steps: int) -> None:
    head = {"markov_rank": RANK, "markov_head_type": "vanilla", "sample_from_anchor": True}
    spec = Case.open(EXAMPLE).resolved.replace(variant="dspark", **head)
    torch.manual_seed(0)
    start = load_file(EXAMPLE / WEIGHTS) | {
        "markov_head.markov_w1.weight": torch.randn(spec.vocab_size, RANK),
        _BIAS_TABLE: torch.zeros(spec.vocab_size, RANK),
    }
    with tempfile.TemporaryDirectory() as work:
        save_file(start, first := Path(work, WEIGHTS))
        output = folder / WEIGHTS
        train_to_file(spec, rollouts, output, steps=steps, seed=0, raw_last=False, resume=first)
    (folder / "config.json").write_text(json.dumps(write_zlab(spec.as_stated())))


def altered(drafter: Path, folder: Path, *, head: bool = True, anchor: bool = True) -> Path:
    weights, spec = load_file(drafter / WEIGHTS), require_config(drafter).stated
    weights[_BIAS_TABLE] = weights[_BIAS_TABLE] * head
    folder.mkdir()
    save_file(weights, folder / WEIGHTS)
    config = write_zlab(spec.replace(sample_from_anchor=anchor))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("llama_cpp", type=Path, help="a built checkout")
    parser.add_argument("rollouts", type=Path)
    parser.add_argument("folder", type=Path, help="for the trained drafter")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--target-gguf", type=Path, help="default: converted to F32")
    parser.add_argument("--max-new-tokens", default="48")
    parser.add_argument("--threads", default="-1")
    options = parser.parse_args()
    binary = options.llama_cpp / "build" / "bin" / "llama-server"
    if not binary.is_file():
        sys.exit(f"{binary} does not exist. Build llama-server first.")
    if not (options.folder / "config.json").exists():
        train_dspark(options.rollouts, options.folder, options.steps)

    with tempfile.TemporaryDirectory() as name:
        work, passed = Path(name), True
        target_gguf = options.target_gguf or convert_target(options.llama_cpp, work / "target.gguf")
        drafters = {
            "as trained": options.folder,
            "Markov head zeroed": altered(options.folder, work / "zeroed", head=False),
            "`sample_from_anchor` false": altered(options.folder, work / "shifted", anchor=False),
        }
        print("| Drafter | smoke | llama.cpp | Difference |\n|---|---|---|---|")
        for label, drafter in drafters.items():
            smoke = forge(
                *("smoke", drafter, "--target", TARGET, "--device", "cpu"),
                *("--max-new-tokens", options.max_new_tokens),
            )
            (work / "smoke.json").write_text(json.dumps(smoke))
            exported = forge(
                *("export", drafter, "--target", TARGET, "--for", "llama.cpp"),
                *("--target-gguf", target_gguf, "-o", work / "out", "--force"),
            )
            command = [binary, *exported["arguments"][1:], "--threads", options.threads]
            with serving(command, work / "server.log") as url:
                found = forge("probe", url, "--smoke", work / "smoke.json", "--timeout", 600)
            ours, theirs = smoke["acceptance_length"], found["acceptance_length"]
            print(f"| {label} | {ours:.2f} | {theirs:.2f} | {theirs / ours - 1:+.1%} |", flush=True)
            passed &= smoke["lossless"] and abs(theirs / ours - 1) <= 0.1
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
