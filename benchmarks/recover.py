"""Time and memory of `recover`.

python -m benchmarks.recover example [--release FOLDER]   both runs, beside an earlier checkout
python -m benchmarks.recover taps-27b [--layers N]        --only taps at the size of Qwen3.6-27B
python -m benchmarks.recover 27b                          each step of a search there (needs 13 GB)
"""

from __future__ import annotations

import argparse
import json
import os
import resource
import tempfile
import time
from collections.abc import Callable
from math import prod
from pathlib import Path

import torch

from benchmarks import full_size
from benchmarks.measure import FORGE, measure
from dflash_forge.commands.recover import NEW_TOKENS
from dflash_forge.config.model import FULL, resolve
from dflash_forge.drafters.dflash.model import DFlashModel
from dflash_forge.drafters.model import Vocabulary
from dflash_forge.drafters.reading import Reading
from dflash_forge.drafters.registry import TABLE
from dflash_forge.measure.trace import Trace, every_layer
from dflash_forge.search.budget import USUAL_PROMPTS
from dflash_forge.search.masks import Masks
from dflash_forge.search.rivals import with_tap
from dflash_forge.search.smooth_score import SHORT_BLOCK, SmoothScorer, split
from tests.support.traces import write_trace

ROOT = Path(__file__).parents[1]
EXAMPLE = ROOT / "examples" / "smollm2-135m"
QUIET = ("--device", "cpu", "-o", "-", "--json")
USED_ROWS = 50_000  # of the embedding, by the benchmark's tokenizer
HIDDEN, DEPTH, VOCABULARY = 5120, 64, 248_320
PROMPT_TOKENS, DISTINCT_TOKENS = 32, 2500
LARGE = TABLE.stated(
    variant="dflash",
    hidden_size=HIDDEN,
    num_hidden_layers=5,
    num_attention_heads=32,
    num_key_value_heads=8,
    head_dim=128,
    intermediate_size=17408,
    num_target_layers=DEPTH,
    target_layer_ids=(1, 16, 31, 46, 61),
    mask_token_id=0,
    block_size=SHORT_BLOCK,
    rope_theta=1e7,
    rms_norm_eps=1e-6,
    max_position_embeddings=32768,
    layer_types=(FULL,) * 5,
)


def example(release: Path | None) -> None:
    print("| Run | Seconds | CPU seconds | Peak MB | Drafter passes | Taps | Acceptance length |")
    print("|---" * 7 + "|")
    runs = [("--only taps", ROOT, ["--only", "taps"]), ("full", ROOT, [])]
    for name, checkout, options in runs + ([("release", release.resolve(), [])] if release else []):
        os.chdir(checkout)  # `python -m` looks here first
        run = measure([*FORGE, "recover", EXAMPLE, *options, *QUIET])
        report = json.loads(run.stdout)
        taps = report["fields"]["target_layer_ids"]
        print(
            f"| {name} | {run.seconds:.1f} | {run.cpu_seconds:.1f} | {run.megabytes:.0f} "
            f"| {report['passes']} | {taps['value']}, {taps['source']} "
            f"| {report.get('acceptance_length', '')} |",
            flush=True,
        )


def large_taps(depth: int) -> None:
    """The floor is that of full_size.py: the target's products, or the reading of its files."""
    with tempfile.TemporaryDirectory() as work:
        target, drafter = Path(work, "target"), Path(work, "drafter")
        shapes = full_size.write_target(target, depth)
        full_size.write_drafter(drafter, depth)
        # Zeros would give the decompositions nothing to do.
        _randomize(target, "embed_tokens.weight")
        _randomize(drafter, "fc.weight")
        rate, _ = full_size.float32_rates()
        reading = 2 * sum(map(prod, shapes.values())) / full_size.reading_rate(target)
        run = measure([*FORGE, "recover", drafter, "--target", target, "--only", "taps", *QUIET])
    report = json.loads(run.stdout)
    tokens = report["settings"]["tap_tokens"]
    matrices = [s for name, s in shapes.items() if "language_model.layers" in name and s[1:]]
    computing = 2 * tokens * sum(map(prod, matrices)) / rate
    print("| Layers | Tokens | Passes | Peak GB | Seconds | Products | Reading | Time / floor |")
    print("|---" * 8 + "|")
    print(
        f"| {depth} | {tokens} | {report['target_passes']} | {run.megabytes / 1000:.1f} "
        f"| {run.seconds:.0f} | {computing:.0f} s at {rate / 1e9:.0f} GFLOP/s | {reading:.0f} s "
        f"| {run.seconds / max(computing, reading):.2f} |"
    )


def _randomize(folder: Path, ending: str) -> None:
    """Fills one tensor of a folder's sparse files with bfloat16 numbers, in place."""
    for path in folder.glob("*.safetensors"):
        with path.open("r+b") as stream:
            size = int.from_bytes(stream.read(8), "little")
            for name, entry in json.loads(stream.read(size)).items():
                if name.endswith(ending):
                    stream.seek(8 + size + entry["data_offsets"][0])
                    rows = torch.randn(min(entry["shape"][0], USED_ROWS), entry["shape"][1])
                    stream.write(rows.bfloat16().view(torch.int16).numpy().tobytes())


def large_search() -> None:
    print("| Step | CPU seconds | Peak GB so far |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        trace = _synthetic_trace(Path(folder, "trace.safetensors"))
        drafter = _random_drafter()
        searched, held_out = split(trace, USUAL_PROMPTS, on_cpu=True)
        scorer = SmoothScorer(drafter, trace, searched.prompts + held_out.prompts)
        best, batches = Reading(None, resolve(LARGE)), searched.batches
        size = trace.path.stat().st_size / 1e9
        _timed(f"weights loaded, and a {size:.1f} GB trace opened", lambda: None)
        _timed("one pass over a new batch", lambda: scorer.score([best], batches[:1]))
        _timed(
            "the same with a tap moved", lambda: scorer.score([with_tap(best, 2, 30)], batches[:1])
        )
        _timed(
            "every layer of that batch read",
            lambda: [len(trace.hidden(i, n)) for i in batches[0].prompts for n in trace.layers],
        )
        _timed("all rows ranked as masks", lambda: Masks(drafter, [0]))
        masks = Masks(drafter, [0])
        _timed("the rows all but equal to a mask", lambda: masks.twins(0))


def _timed(step: str, work: Callable[[], object]) -> None:
    began = time.process_time()
    work()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9  # Linux counts KiB
    print(f"| {step} | {time.process_time() - began:.1f} | {peak:.1f} |", flush=True)


def _synthetic_trace(path: Path) -> Trace:
    """Only the first prompts get states; the rest of the file is a hole of the right size."""
    torch.manual_seed(0)
    layers = every_layer(DEPTH)
    length, used = PROMPT_TOKENS + NEW_TOKENS, torch.randperm(VOCABULARY)[:DISTINCT_TOKENS]
    texts = used[torch.randint(len(used), (USUAL_PROMPTS, length))].tolist()

    def states(index: int) -> list[torch.Tensor]:
        return [torch.randn(length - 1, HIDDEN) for _ in layers if index < 3]

    return write_trace(path, texts, PROMPT_TOKENS, layers, states, HIDDEN, torch.bfloat16)


def _random_drafter() -> DFlashModel:
    rows = torch.empty(VOCABULARY, HIDDEN).uniform_(-0.03, 0.03)
    return DFlashModel(resolve(LARGE), Vocabulary(rows, rows)).requires_grad_(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("example", "taps-27b", "27b"))
    parser.add_argument("--release", type=Path)
    parser.add_argument("--layers", type=int, default=DEPTH)
    options = parser.parse_args()
    if options.part == "example":
        example(options.release)
    elif options.part == "taps-27b":
        large_taps(options.layers)
    else:
        large_search()


if __name__ == "__main__":
    main()
