"""Whether `compare --why` names a planted cause first, and none where none was planted.

    python -m benchmarks.why FOLDER [CASE ...] [--set NAME]

What FOLDER lacks is made first. Each report goes to stderr. Exits with 1 if a case is missed.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any, NamedTuple

import dflash_forge
from benchmarks.training.rollouts import DEFAULT_TARGET
from benchmarks.why_drafters import OTHER_TARGET, Workshop

SETS: dict[str, dict[str, Any]] = {
    "first": {
        "taps": (3, 14, 26),
        "mask": 11,
        "block": 8,
        "seed": 1,
        "steps": 700,
        "prompts": slice(0, 48),
        "wrong_taps": (1, 7, 17),
        "wrong_mask": 0,
        "short_block": 2,
        "dead_slot": 2,
        "unseen_kind": "code",
    },
    # The method was mended on the first. To keep this one fair, replace it once it is tuned on.
    "second": {
        "taps": (5, 12, 20, 28),
        "mask": 7,
        "block": 6,
        "seed": 20,
        "steps": 500,
        "prompts": slice(48, 80),
        "wrong_taps": (2, 8, 14, 20),
        "wrong_mask": 1000,
        "short_block": 2,
        "dead_slot": 3,
        "unseen_kind": "maths",
    },
}


class Trial(NamedTuple):
    planted: str  # the causes that are due, in any order; none where it cannot tell
    drafters: str
    text: str | None = None
    trace: str = "held-out.trace"
    second_target: str | None = None


TRIALS = {
    "wrong-taps": Trial("config", "sound wrong-taps"),
    "wrong-mask": Trial("config", "sound wrong-mask"),
    "written": Trial("training-text", "sound written", "written.jsonl"),
    "memorised": Trial("training-text", "sound memorised", "few.jsonl"),
    "one-kind-unseen": Trial("kind-of-text", "sound one-kind-unseen"),
    "short-block": Trial("drafts", "sound short-block"),
    "stretched-block": Trial("block", "sound stretched-block"),
    "steep-decay": Trial("block", "sound steep-decay"),
    "fed-noise": Trial("tap", "sound fed-noise"),
    "slot-zeroed": Trial("tap", "seed-b slot-zeroed"),
    "own-embedding": Trial("table", "sound own-embedding"),
    "own-head": Trial("table", "seed-b own-head"),
    "random-head": Trial("table", "sound random-head"),
    "other-target": Trial("target", "sound other-target", second_target=OTHER_TARGET),
    "other-target-unnamed": Trial("", "sound other-target"),
    "rising": Trial("rising", "sound rising"),
    "flat": Trial("flat", "sound flat"),
    "falling": Trial("falling", "sound falling"),
    "mask-and-kind": Trial("config kind-of-text", "sound mask-and-kind"),
    "head-and-block": Trial("table block", "sound head-and-block"),
    "seeds": Trial("", "sound seed-b seed-c", "own.jsonl"),
    "seeds-reversed": Trial("", "seed-b sound"),
    "seeds-on-8": Trial("", "seed-c seed-b sound", trace="eight.trace"),
    "brief": Trial("", "sound brief", "own.jsonl"),
    "brief-on-8": Trial("", "brief sound", trace="eight.trace"),
    "more-taps": Trial("", "sound more-taps"),
}


def is_right(shop: Workshop, name: str) -> bool:
    """Runs one trial, and prints its row."""
    trial = TRIALS[name]
    folders = [shop[each] for each in trial.drafters.split()]
    drafters = [each for folder in folders for each in sorted(folder.glob("step_*")) or [folder]]
    options: dict[str, Any] = {"target": DEFAULT_TARGET, "trace": shop[trial.trace]}
    if trial.second_target:  # a trace belongs to one target
        targets = [DEFAULT_TARGET, trial.second_target]
        options = {"target": targets, "prompts": shop.held_out[:16], "max_new_tokens": 48}
    text = shop[trial.text] if trial.text else None
    report = dflash_forge.compare(drafters, text=text, why=True, **options)
    print(
        name, *(f"  {x.message} {x.fix or ''}" for x in report.findings), sep="\n", file=sys.stderr
    )
    causes = [cause for each in report.why for cause in each.causes]
    named = ", ".join(x.cause + ("" if x.share is None else f" {x.share:.0%}") for x in causes)
    hints = ", ".join(dict.fromkeys(hint.cause for each in report.why for hint in each.hints))
    due = set(trial.planted.split())
    right = {each.cause for each in causes[: len(due) or None]} == due
    right &= all(shop.unseen_kind in x.finding.message for x in causes if x.cause == "kind-of-text")
    gap = max((each.gap.value for each in report.why if each.gap), default=0)
    behind = gap / report.ranking[0].acceptance_length
    row = name, trial.planted or "none", f"{behind:.0%}", named or "none", hints, "yes" * right
    print("|", " | ".join(row), "|", flush=True)
    return right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="*", default=list(TRIALS))
    parser.add_argument("--set", choices=SETS, default="first")
    options = parser.parse_args()
    shop = Workshop(options.folder / options.set, **SETS[options.set])
    print(f"| Case | Planted | Gap | Named, with shares | Hints | Right |\n{'|---' * 6}|")
    missed = [name for name in options.cases if not is_right(shop, name)]
    sys.exit(f"Missed: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
