"""smoke's verdicts on true configs and on single wrong values, over trained drafters.

    python -m benchmarks.verdicts FOLDER [NAME ...]

What FOLDER lacks is made first: the drafters, and a trace of each set of prompts. A wrong value's
cost is what it loses against the true config on the same prompts. Exits with 1 if a goal is missed.
"""

from __future__ import annotations

import argparse
import json
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import dflash_forge
from benchmarks.training.planted import DEFAULT_TARGET, PLANTED, plant
from dflash_forge.config.dialects import write_zlab
from dflash_forge.config.model import FULL, SLIDING, StatedConfig, even_taps
from dflash_forge.measure.prompts import built_in_questions
from dflash_forge.measure.runner import Runner
from dflash_forge.measure.texts import TextOptions
from dflash_forge.rules.case import Case
from dflash_forge.targets.machine import PlacementOptions

EXAMPLE = Path(__file__).parents[1] / "examples" / "smollm2-135m"
DRAFTERS = ("example", *(name for name, each in PLANTED.items() if each.target == DEFAULT_TARGET))
PROMPTS = {
    "built-in": None,
    "like": [each.texts[0] for each in built_in_questions()[:8]],  # the training data
    "unlike": [
        "Tell me a story about a lighthouse keeper who collects clocks.",
        "Translate into French: The library closes at six, so please return your books early.",
        "Write a SQL query that lists the five customers who spent most last year.",
        "Draft a polite complaint to a landlord about a broken heater.",
        "Turn this into JSON: the order has three lamps, two chairs and one desk, and ships on "
        "Monday.",
        "What caused the fall of the Western Roman Empire?",
        "Write a short poem about fog over a harbour.",
        "Summarize: The council met on Tuesday to discuss the new bridge. Engineers said that the "
        "old one could last two more winters, while shopkeepers feared a long closure of the high "
        "street. A vote was put off until the spring, when a second survey is due.",
    ],
}
LAYOUT = {"layer_types", "sliding_window", "is_causal"}  # one mistake may be mended by another
BANDS = {"10% or more": (0.10, 1.0), "5% to 10%": (0.05, 0.10)}


def wrong_values(truth: StatedConfig) -> Iterator[dict[str, Any]]:
    taps, kinds = truth["target_layer_ids"], truth["layer_types"]
    shifted = [tuple(tap + step for tap in taps) for step in (-1, 1)]
    moved = (taps[0], taps[0] + 1, *taps[2:]), (*taps[:-1], taps[-2] + 1)
    for each in (*shifted, even_taps(30, len(taps)), tuple(range(2, 2 + 3 * len(taps), 3)), *moved):
        if 0 <= min(each) <= max(each) < 30:
            yield {"target_layer_ids": each}
    yield from ({"rope_theta": theta} for theta in (1e3, 1e4, 1e6, 1e7))
    yield from ({"mask_token_id": token} for token in (0, 2, 1000))
    yield from ({"is_causal": is_causal} for is_causal in (True, False))
    if SLIDING in kinds:
        yield from ({"sliding_window": window} for window in (4, 2048))
        yield {"layer_types": (FULL,) * len(kinds), "sliding_window": None}
    else:
        yield {"layer_types": (SLIDING,) * len(kinds), "sliding_window": 16}
    yield {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}
    yield {"rope_is_neox_style": False}
    yield from ({"block_size": size} for size in (3, 16))


def trials(folder: Path, name: str, prompts: str) -> Iterator[dict[str, Any]]:
    """smoke on the true config, and on each wrong value that costs enough to be counted."""
    trace = folder / f"{prompts}.trace"
    if not trace.exists():
        dflash_forge.trace(DEFAULT_TARGET, trace, prompts=PROMPTS[prompts])
    if name == "example":
        weights, truth, is_raw = EXAMPLE, Case.open(EXAMPLE).resolved.as_stated(), False
    else:
        weights, truth, is_raw = plant(folder, name), PLANTED[name].truth, PLANTED[name].raw_last
    case = Case.open(weights, DEFAULT_TARGET).with_config(write_zlab(truth))
    reading, options = case.reading(is_raw), TextOptions.parse(trace=trace)
    with Runner(case.require_target(), options, PlacementOptions()) as runner:
        runner.prepare([reading])
        costs = [
            (wrong, 1 - runner.score(reading.changed(**wrong)).length / true_length)
            for true_length in [runner.score(reading).length]
            for wrong in wrong_values(truth)
        ]
    config = folder / f"tried-{name}.json"
    for wrong, cost in [({}, 0.0), *(each for each in costs if each[1] >= 0.05)]:
        config.write_text(json.dumps(write_zlab(truth.replace(**wrong))))
        report = dflash_forge.smoke(
            weights, DEFAULT_TARGET, config=config, trace=trace, raw_last_tap=is_raw
        )
        blamed = report.rivals[0].field if report.verdict == "misconfigured" else None
        is_right = blamed in (LAYOUT if LAYOUT & wrong.keys() else wrong)
        row = name, prompts, wrong or "true", f"{report.acceptance_length:.2f}", f"{cost:.1%}"
        best = report.rivals[0]
        found = best.changes, f"{best.acceptance_length:.2f}", f"{report.least_visible_loss:.0%}"
        print(*row, report.verdict, *found, sep=" | ", file=sys.stderr, flush=True)
        yield {"is_true": not wrong, "cost": cost, "verdict": report.verdict, "right": is_right}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=DRAFTERS)
    options = parser.parse_args()
    done = [
        trial
        for name in options.names
        for prompts in PROMPTS
        for trial in trials(options.folder, name, prompts)
    ]
    rows = {"true config": [each for each in done if each["is_true"]]}
    for band, (low, high) in BANDS.items():
        rows[f"costs {band}"] = [each for each in done if low <= each["cost"] < high]
    verdicts = ("misconfigured", "healthy", "weak", "broken", "inconclusive")
    print(f"| Config | Runs | {' | '.join(verdicts)} | Right field |\n{'|---' * 8}|")
    counts = [Counter(each["verdict"] for each in row) for row in rows.values()]
    rights = [sum(each["right"] for each in row) for row in rows.values()]
    for (title, row), count, right in zip(rows.items(), counts, rights, strict=True):
        print(f"| {title} | {len(row)} | {' | '.join(str(count[v]) for v in verdicts)} | {right} |")
    true, costly, _ = counts
    sys.exit(bool(true["misconfigured"] or costly["healthy"] or rights[1] < 0.95 * costly.total()))


if __name__ == "__main__":
    main()
