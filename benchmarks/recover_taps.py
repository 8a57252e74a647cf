"""Read the taps of drafters whose truth is known, and of some that must show none.

python -m benchmarks.recover_taps FOLDER [NAME ...]

FOLDER keeps the rollouts and drafters, so only a first run pays for them.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from benchmarks.training.fresh import FRESH, plant_fresh
from benchmarks.training.planted import PLANTED, plant
from benchmarks.training.rollouts import DEFAULT_TARGET
from dflash_forge import recover

EXAMPLE = Path(__file__).parents[1] / "examples" / "smollm2-135m" / "model.safetensors"
CONTROLS = ("random", "other-model", "relative")
HEADINGS = (
    *("Drafter", "True taps", "Exact", "Clear", "Wrong and clear", "Last layer"),
    *("Least times the null", "Least sharpness", "Answer"),
)


def case(folder: Path, name: str) -> tuple[Path, str, tuple[int, ...]]:
    """The weights, the target to read them against, and the true taps if there are any."""
    if name in FRESH:
        return *plant_fresh(folder, name), FRESH[name].taps
    if name in PLANTED:
        return plant(folder, name), PLANTED[name].target, PLANTED[name].truth["target_layer_ids"]
    if name == "relative":  # distilgpt2 began as a copy of half of GPT-2's layers
        return plant(folder, "e"), "openai-community/gpt2", ()
    if name == "other-model":  # as wide as distilgpt2
        return plant(folder, "e"), _unrelated(folder / "unrelated"), ()
    torch.manual_seed(0)
    tensors = load_file(EXAMPLE)
    tensors["fc.weight"] = 0.02 * torch.randn_like(tensors["fc.weight"])
    save_file(tensors, folder / "random.safetensors")
    return folder / "random.safetensors", DEFAULT_TARGET, ()


def _unrelated(folder: Path) -> str:
    """distilgpt2's config with other weights."""
    import transformers as hf

    if not folder.exists():
        torch.manual_seed(0)
        config = hf.AutoConfig.from_pretrained(PLANTED["e"].target)
        hf.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        hf.AutoTokenizer.from_pretrained(PLANTED["e"].target).save_pretrained(folder)
    return str(folder)


def row(name: str, weights: Path, target: str, truth: tuple[int, ...]) -> list[str]:
    report = recover(weights, target, only="taps")
    peaks = [slot.peak for slot in report.taps if slot.peak]
    field = report.fields.get("target_layer_ids")
    right = [bool(field and truth and field.value[at] == truth[at]) for at in range(len(peaks))]
    clear = [peak.is_clear for peak in peaks]
    return [
        name,
        ", ".join(map(str, truth)) or "none",
        f"{sum(right)} of {len(peaks)}",
        str(sum(clear)),
        str(sum(is_clear > is_right for is_clear, is_right in zip(clear, right, strict=True))),
        report.last_tap or "",
        f"{min(peak.score / peak.null for peak in peaks):.1f}",
        f"{min(peak.sharpness for peak in peaks):.2f}",
        report.answer,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=[*FRESH, *CONTROLS])
    options = parser.parse_args()
    print(f"| {' | '.join(HEADINGS)} |\n{'|---' * len(HEADINGS)}|")
    for name in options.names:
        print(f"| {' | '.join(row(name, *case(options.folder, name)))} |", flush=True)


if __name__ == "__main__":
    main()
