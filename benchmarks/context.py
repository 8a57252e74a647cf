"""smoke's time and memory on one text, at a length and at ten times that.

    python -m benchmarks.context 3200 --family gemma3
    python -m benchmarks.context 800 --drafter DIR --target ID --only text

Attention needs up to 100 times the time, and 10 times the memory.
"""

from __future__ import annotations

import argparse
import json
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from transformers import AutoTokenizer

import dflash_forge.measure.runner  # its import is not measured
from dflash_forge.core.files import PathLike
from dflash_forge.measure.ladder import ladder
from dflash_forge.measure.prompts import BUILT_IN_PROMPTS, Prompt
from tests.support.models import random_drafter
from tests.support.targets import FAMILIES, random_target, save_drafter, save_target

NEW_TOKENS = 24


def random_pair(family: str, folder: Path, length: int) -> tuple[Path, Path]:
    model = random_target(family)
    model.config.get_text_config().max_position_embeddings = length
    target = save_target(model, folder / "target")
    (target / "chat_template.jinja").write_text("{% for m in messages %}{{m.content}}{% endfor %}")
    return save_drafter(random_drafter(), folder / "drafter"), target


def measured(drafter: PathLike, target: PathLike, length: int, source: str) -> tuple[float, float]:
    """Seconds of CPU, and the megabytes by which the peak rose."""
    tokenizer = AutoTokenizer.from_pretrained(target)

    def count(prompt: Prompt) -> int:
        return len(tokenizer.apply_chat_template(prompt.messages).input_ids)

    messages = [*ladder(BUILT_IN_PROMPTS, length, 2 * NEW_TOKENS, count, 1).prompts[-1].messages]
    if source == "text":
        messages.append({"role": "assistant", "content": "Here is one way to do it, in a line."})
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "text.jsonl")).write_text(json.dumps({"messages": messages}))
        before, began = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
        given = {source: file, "max_new_tokens": NEW_TOKENS, "device": "cpu"}
        report = dflash_forge.smoke(drafter, target, **given)
    return time.process_time() - began, report.peak_memory["cpu"] / 1e6 - before / 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("length", type=int)
    parser.add_argument("--family", choices=FAMILIES, default="qwen3")
    parser.add_argument("--drafter")
    parser.add_argument("--target")
    parser.add_argument("--only", choices=("text", "prompts"), help="one pass, or the live loop")
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        pair = asked.drafter, asked.target
        if not asked.drafter:
            pair = random_pair(asked.family, Path(folder), 10 * asked.length)
        for source in [asked.only] if asked.only else ["text", "prompts"]:
            for length in (asked.length, 10 * asked.length):
                with ProcessPoolExecutor(1, get_context("fork")) as fresh:
                    seconds, megabytes = fresh.submit(measured, *pair, length, source).result()
                print(f"--{source} {length:>7,}: {seconds:6.1f} s {megabytes:7.0f} MB", flush=True)


if __name__ == "__main__":
    main()
