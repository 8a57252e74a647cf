"""Recover drafters whose truth is known, and print how close it comes, beside conventions alone.

python -m benchmarks.recover_truths FOLDER [NAME ...] [--budget SECONDS]

FOLDER keeps the rollouts, drafters, traces and reports, so only a first run pays for them.
"""

from __future__ import annotations

import argparse
import time
from pathlib import Path

import torch
from safetensors.torch import save_file

from benchmarks.training.planted import PLANTED, SECOND_COUNT, SECOND_TARGET, Planted, plant
from benchmarks.training.questions import openings, questions
from benchmarks.training.rollouts import COUNT, write_rollouts
from dflash_forge import RecoverReport, recover
from dflash_forge.config.model import resolve
from dflash_forge.core.jsontext import dump_json
from dflash_forge.drafters.dflash.model import DFlashModel
from dflash_forge.drafters.drafter import open_drafter, require_config
from dflash_forge.drafters.model import Vocabulary
from dflash_forge.measure.prompts import built_in_questions
from dflash_forge.measure.runner import Runner
from dflash_forge.measure.texts import TextOptions
from dflash_forge.rules.case import Case
from dflash_forge.search.budget import MOST_PROMPTS, Budget
from dflash_forge.search.masks import Masks
from dflash_forge.search.rivals import differences, starting_point
from dflash_forge.targets.facts import NORMED
from dflash_forge.targets.machine import PlacementOptions

EXAMPLE = Path(__file__).parents[1] / "examples" / "smollm2-135m"
UNSEEN = 32  # prompts like the training ones, used by neither the training nor the search
HEADINGS = (
    "Drafter",
    "Taps found",
    "Theta",
    "Mask",
    "Block",
    "Block's range",
    "Other errors",
    "True length",
    "Conventions",
    "Recovered",
    "At the true block",
    "Measured",
    "Measured but wrong",
    "CPU seconds",
)
_SHOWN = ("target_layer_ids", "rope_theta", "mask_token_id", "block_size")


def row(folder: Path, name: str, budget: float | None) -> list[str]:
    planted, weights = _drafter(folder, name)
    if planted.target == SECOND_TARGET:
        fresh = openings(SECOND_COUNT + UNSEEN + MOST_PROMPTS)[SECOND_COUNT:]
        texts = {"unseen": fresh[:UNSEEN], "search": fresh[UNSEEN:]}
    else:
        asked = [prompt.messages[0]["content"] for prompt in built_in_questions()]
        texts = {"unseen": questions(COUNT + UNSEEN)[COUNT:], "search": asked}
    model = planted.target.rpartition("/")[2]
    texts["search"] = texts["search"][: Budget(budget).prompts]
    paths = [folder / f"{use}-{len(each)}-{model}.safetensors" for use, each in texts.items()]
    unseen, trace = paths
    for path, prompts in zip(paths, texts.values(), strict=True):
        if not path.exists():
            write_rollouts(path, planted.target, prompts)

    began = time.process_time()
    report = recover(weights, planted.target, trace=trace, budget=budget)
    seconds = time.process_time() - began
    (folder / f"{name}-{budget or 'default'}.json").write_text(dump_json(report.to_json()))
    if report.config is None:
        return [name, "refused", *[""] * (len(HEADINGS) - 3), f"{seconds:.0f}"]
    return [name, *_judged(report, planted, weights, unseen), f"{seconds:.0f}"]


def _drafter(folder: Path, name: str) -> tuple[Planted, Path]:
    if name in PLANTED:
        return PLANTED[name], plant(folder, name)
    planted = Planted(require_config(EXAMPLE).stated)
    if name == "example":
        return planted, EXAMPLE / "model.safetensors"
    torch.manual_seed(0)
    save_file(
        DFlashModel(resolve(planted.truth), Vocabulary(*torch.empty(2, 1))).state_dict(),
        folder / "random.safetensors",
    )
    return planted, folder / "random.safetensors"


def _judged(report: RecoverReport, planted: Planted, weights: Path, trace_path: Path) -> list[str]:
    case = Case.open(open_drafter(weights, read_config=False), planted.target)
    usual = starting_point(case).reading
    truth = usual.changed(**planted.truth.values, raw_last_tap=planted.raw_last)
    found = case.with_config(report.config).reading(report.last_tap == "raw")
    compared = truth, usual, found, found.changed(block_size=truth.config.block_size)
    unseen, on_cpu = TextOptions.parse(trace=trace_path), PlacementOptions.parse(device="cpu")
    with Runner(case.target, unseen, on_cpu) as runner:
        runner.prepare(compared)
        true, by_convention, recovered, same_block = (runner.score(r).length for r in compared)
        twins = Masks(runner.load(truth), ()).twins(truth.config.mask_token_id)
    wrong = differences(found, truth)
    if "mask_token_id" in wrong and found.config.mask_token_id in twins:
        wrong.remove("mask_token_id")
    measured = [name for name, field in report.fields.items() if field.source == "measured"]
    settled = [slot.layer for slot in report.taps if slot.measured]
    true_layers = ["normed" if layer == NORMED else layer for layer in truth.layers]
    misplaced = [
        f"tap {slot.layer}"
        for slot, layer in zip(report.taps, true_layers, strict=True)
        if slot.measured and slot.layer != layer
    ]
    last = f" ({report.last_tap})" if report.last_tap else ""
    shown = [
        f"{found.config.get(name)}{last if name == 'target_layer_ids' else ''}"
        + (f", truly {truth.config.get(name)}" if name in wrong else "")
        for name in _SHOWN
    ]
    return [
        *shown,
        "{} to {}".format(*report.block_range) if report.block_range else "none",
        ", ".join(f"{n} {getattr(found.config, n)}" for n in wrong if n not in _SHOWN) or "none",
        f"{true:.2f}",
        f"{by_convention / true:.1%}",
        f"{recovered / true:.1%}",
        f"{same_block / true:.1%}",  # a longer block accepts a little more, whatever else is wrong
        ", ".join([f"{len(settled)} of {len(truth.layers)} taps", *measured]),
        ", ".join([*misplaced, *(name for name in measured if name in wrong)]) or "none",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=["example", *PLANTED, "random"])
    parser.add_argument("--budget", type=float)
    options = parser.parse_args()
    print(f"| {' | '.join(HEADINGS)} |\n{'|---' * len(HEADINGS)}|")
    for name in options.names:
        print(f"| {' | '.join(row(options.folder, name, options.budget))} |", flush=True)


if __name__ == "__main__":
    main()
