"""smoke --text on a target of Qwen3.6-27B's shape, against the least time that it could take.

    python -m benchmarks.full_size --layers 16 64 [--without-bfloat16]

The weights are sparse files of zeros, which cost as much to multiply as real ones. No draft is
accepted, which is the most work that a drafter can be. Exits with 1 unless each run makes one pass,
stays under 6 GB and takes at most 1.3 times its floor. Processor time is shown too, because other
work on the host changes it less.
"""

from __future__ import annotations

import argparse
import json
import random
import sys
import tempfile
import time
from math import prod
from pathlib import Path

import torch
import transformers as hf

from benchmarks.llama_cpp import TARGET
from benchmarks.measure import FORGE, measure
from tests.support.checkpoints import QWEN36_27B, drafter_shapes, write_shards, write_sparse

HIDDEN, VOCABULARY, BLOCK = 5120, 248_320, 16
PROMPT_TOKENS, REPLY_TOKENS = (21, 30, 23, 25, 24, 25, 22, 31), 48  # as the built-in prompts
MOST_GIGABYTES, MOST_FLOORS = 6, 1.3

Shapes = dict[str, tuple[int, ...]]


def write_target(folder: Path, depth: int) -> Shapes:
    text = {
        "vocab_size": VOCABULARY,
        "hidden_size": HIDDEN,
        "intermediate_size": 17_408,
        "num_hidden_layers": depth,
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * (depth // 4),
        "num_attention_heads": 24,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 48,
        "max_position_embeddings": 262_144,
        "eos_token_id": 248_044,
    }
    config = hf.Qwen3_5Config(
        text_config=text, vision_config={"out_hidden_size": HIDDEN}, tie_word_embeddings=False
    )
    with torch.device("meta"):
        model = hf.Qwen3_5ForConditionalGeneration(config)
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    config.save_pretrained(folder)
    write_shards(folder, shapes, 15)
    tokenizer = hf.AutoTokenizer.from_pretrained(TARGET)
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    tokenizer.save_pretrained(folder)
    return shapes


def write_drafter(folder: Path, depth: int) -> Shapes:
    shapes = drafter_shapes(**QWEN36_27B)
    write_sparse(folder / "model.safetensors", shapes)
    taps = [round(1 + slot * (depth - 4) / 4) for slot in range(5)]
    config = {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "num_target_layers": depth,
        "block_size": BLOCK,
        "rope_theta": 1e7,
        "rms_norm_eps": 1e-6,
        "dflash_config": {"target_layer_ids": taps, "mask_token_id": 248_070},
    }
    (folder / "config.json").write_text(json.dumps(config))
    return dict(shapes)


def write_text(path: Path) -> None:
    """Of random words, since smoke races no rivals on a loop."""
    words, chance = (" one", " two", " three", " four", " five", " six"), random.Random(0)

    def turn(role: str, count: int) -> dict[str, str]:
        return {"role": role, "content": "".join(chance.choices(words, k=count))}  # a token each

    conversations = [
        {"messages": [turn("user", count), turn("assistant", REPLY_TOKENS)]}
        for count in PROMPT_TOKENS
    ]
    path.write_text(json.dumps(conversations))


def operations(target: Shapes, drafter: Shapes, steps: int) -> tuple[int, int]:
    """The target's and the drafter's, counting only products with their matrices."""

    def values(shapes: Shapes, part: str) -> int:
        return sum(prod(shape) for name, shape in shapes.items() if part in name and shape[1:])

    replies = len(PROMPT_TOKENS) * REPLY_TOKENS
    tokens = sum(PROMPT_TOKENS) + replies
    return (
        2 * (tokens * values(target, "language_model.layers") + replies * VOCABULARY * HIDDEN),
        2 * (tokens * values(drafter, "fc") + steps * BLOCK * values(drafter, "layers")),
    )


def float32_rates() -> tuple[float, float]:
    """Operations a second in the largest product, at best: by the clock, and by processor time."""
    rows, weight, times = torch.rand(1024, HIDDEN), torch.rand(17_408, HIDDEN), []
    for _ in range(3):
        began, used = time.perf_counter(), time.process_time()
        rows @ weight.T
        times.append((time.perf_counter() - began, time.process_time() - used))
    wall, processor = (
        2 * len(rows) * weight.numel() / min(each) for each in zip(*times, strict=True)
    )
    return wall, processor


def reading_rate(folder: Path) -> float:
    """Bytes a second, from one shard that has not been read before."""
    shard, buffer = max(folder.glob("*.safetensors")), bytearray(1 << 24)
    began = time.perf_counter()
    with shard.open("rb", buffering=0) as stream:
        while stream.readinto(buffer):
            pass
    return shard.stat().st_size / (time.perf_counter() - began)


def run(work: Path, depth: int, options: list[str], environment: dict[str, str]) -> bool:
    target, drafter = write_target(work / "target", depth), write_drafter(work / "drafter", depth)
    write_text(work / "text.json")
    wall_rate, processor_rate = float32_rates()
    reading = 2 * sum(map(prod, target.values())) / reading_rate(work / "target")
    smoke = [*FORGE, "smoke", work / "drafter", "--target", work / "target", "--device", "cpu"]
    done = measure([*smoke, "--text", work / "text.json", "--json", *options], 1, **environment)
    report = json.loads(done.stdout)
    if done.status > 1:
        sys.exit(done.stdout)
    ours, drafters = operations(target, drafter, report["steps"])
    floor = max((ours + drafters) / wall_rate, reading)
    processor_floor, gigabytes = (ours + drafters) / processor_rate, done.megabytes / 1000
    print(
        f"| {depth} | {report['target_passes']} | {gigabytes:.1f} GB "
        f"| {ours / 1e12:.1f} + {drafters / 1e12:.1f} | {done.seconds:.0f} s | {floor:.0f} s "
        f"| {done.cpu_seconds:.0f} s | {processor_floor:.0f} s |",
        flush=True,
    )
    is_quick = done.seconds <= MOST_FLOORS * floor
    return bool(report["target_passes"] == 1 and gigabytes < MOST_GIGABYTES and is_quick)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--layers", type=int, nargs="+", default=[16, 64])
    parser.add_argument("--without-bfloat16", action="store_true", help="hide it, on an x86 CPU")
    known, for_smoke = parser.parse_known_args()
    # With AVX-512, oneDNN would still offer bfloat16, by emulating it.
    environment = {"ONEDNN_MAX_CPU_ISA": "AVX2"} if known.without_bfloat16 else {}
    print("| Layers | Passes | Memory | TFLOP | Time | Floor | Processor time | Its floor |")
    print("|---|---|---|---|---|---|---|---|")
    passed = True
    for depth in known.layers:
        with tempfile.TemporaryDirectory() as work:
            passed &= run(Path(work), depth, for_smoke, environment)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
