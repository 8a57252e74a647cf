"""Time and memory of `recover`.

python -m benchmarks.recover example   the default run on the example pair, tracing included
python -m benchmarks.recover 27b       each kind of work at the size of Qwen3.6-27B (needs 13 GB)
"""

from __future__ import annotations

import argparse
import json
import resource
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks.measure import FORGE, measure
from dflash_forge.acceptance.prompts import Prompt
from dflash_forge.commands.recover.search import masks
from dflash_forge.commands.recover.search.candidate import Candidate
from dflash_forge.commands.recover.search.climb import SHORT_BLOCK
from dflash_forge.commands.recover.search.clock import Clock
from dflash_forge.commands.recover.search.sample import NEW_TOKENS, USUAL_PROMPTS, Effort, split
from dflash_forge.commands.recover.search.scorer import Scorer
from dflash_forge.commands.recover.search.tracing import every_layer
from dflash_forge.config.model import FULL
from dflash_forge.config.resolve import resolve
from dflash_forge.layers.decoder import Vocabulary
from dflash_forge.runtime.trace import Trace, TraceInfo
from dflash_forge.variants.dflash.model import Drafter
from dflash_forge.variants.registry import TABLE
from tests.support.traces import write_trace

EXAMPLE = Path(__file__).parents[1] / "examples" / "smollm2-135m"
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


def example() -> None:
    run = measure([*FORGE, "recover", EXAMPLE, "--device", "cpu", "-o", "-", "--json"])
    report = json.loads(run.stdout)
    taps = report["fields"]["target_layer_ids"]
    print("| Run | Seconds | Peak MB | Drafter passes | Taps |\n|---|---|---|---|---|")
    cells = f"{run.seconds:.0f} | {run.megabytes:.0f} | {report['passes']}"
    print(f"| recover, example pair | {cells} | {taps['value']}, {taps['source']} |")


def large() -> None:
    print("| Step | CPU seconds | Peak GB so far |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        trace = _synthetic_trace(Path(folder, "trace.safetensors"))
        drafter = _random_drafter()
        searched, held_out = split(trace, Effort.of(None, on_cpu=True))
        scorer = Scorer(drafter, trace, searched.prompts + held_out.prompts, Clock())
        best, batches = Candidate(resolve(LARGE)), searched.batches
        size = trace.path.stat().st_size / 1e9
        _timed(f"weights loaded, and a {size:.1f} GB trace opened", lambda: None)
        _timed("one pass over a new batch", lambda: scorer.score([best], batches[:1]))
        _timed(
            "the same with a tap moved", lambda: scorer.score([best.reading(2, 30)], batches[:1])
        )
        _timed(
            "every layer of that batch read",
            lambda: [
                len(trace.hidden(i, n)) for i in batches[0].prompts for n in trace.info.layers
            ],
        )
        _timed("all rows ranked as masks", lambda: masks.rows_the_weights_know(drafter, 12))
        _timed("the nearest rows to a mask", lambda: masks.rows_nearest(drafter, 0, 6))


def _timed(step: str, work: Callable[[], object]) -> None:
    began = time.process_time()
    work()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9  # Linux counts KiB
    print(f"| {step} | {time.process_time() - began:.1f} | {peak:.1f} |", flush=True)


def _synthetic_trace(path: Path) -> Trace:
    """Only the first prompts get states; the rest of the file is a hole of the right size."""
    torch.manual_seed(0)
    prompts = (Prompt.from_text("synthetic"),) * USUAL_PROMPTS
    about = TraceInfo("synthetic", "", every_layer(DEPTH), prompts, NEW_TOKENS)
    length, used = PROMPT_TOKENS + NEW_TOKENS, torch.randperm(VOCABULARY)[:DISTINCT_TOKENS]
    texts = used[torch.randint(len(used), (len(prompts), length))].tolist()

    def states(index: int) -> list[torch.Tensor]:
        return [torch.randn(length - 1, HIDDEN) for _ in about.layers if index < 3]

    return write_trace(path, about, texts, PROMPT_TOKENS, states, HIDDEN, torch.bfloat16)


def _random_drafter() -> Drafter:
    rows = torch.empty(VOCABULARY, HIDDEN).uniform_(-0.03, 0.03)
    return Drafter(resolve(LARGE), Vocabulary(rows, rows)).requires_grad_(False)


def main() -> None:
    parts = {"example": example, "27b": large}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parts[parser.parse_args().part]()


if __name__ == "__main__":
    main()
