"""What a step costs at each draft count, and the speed that follows from it."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from dflash_forge.core import jsontext, limits
from dflash_forge.core.findings import ForgeError, too_new

_FORMATS = {"dflash-forge-probe": 1, "dflash-forge-tune": 1}  # and the newest version of each


@dataclass(frozen=True)
class Timing:
    drafts: int  # 0 is a step of plain decoding
    step_seconds: float  # for one request
    concurrency: int
    source: str


class StepCosts:
    """Straight lines between the counts that were timed, continued past the outermost ones."""

    def __init__(self, timings: Sequence[Timing]) -> None:
        if len({each.concurrency for each in timings}) > 1:
            seen = ", ".join(f"{each.source} at {each.concurrency}" for each in timings)
            raise ForgeError(
                "timings-invalid",
                f"The timings were taken at different concurrency: {seen}.",
                "Time every count with the same --concurrency.",
            )
        repeats = defaultdict(list)
        for each in timings:
            repeats[each.drafts].append(each.step_seconds)
        self.timed = {drafts: fmean(repeats[drafts]) for drafts in sorted(repeats)}
        self.plain = self.timed.pop(0, None)

    def seconds(self, drafts: int) -> float | None:
        counts = list(self.timed)
        if drafts in counts or len(counts) < 2:
            return self.timed.get(drafts)
        after = min(max(bisect_left(counts, drafts), 1), len(counts) - 1)
        low, high = counts[after - 1], counts[after]
        slope = (self.timed[high] - self.timed[low]) / (high - low)
        if not low < drafts < high:
            slope = max(slope, 0)  # more drafts never cost less; that would be noise
        nearest = low if drafts < high else high
        return max(
            self.timed[nearest] + slope * (drafts - nearest), self.plain or self.timed[nearest] / 2
        )


def read_timings(path: Path) -> list[Timing]:
    """From the JSON of probe, or of an earlier tune."""
    report = jsontext.read_json_object(path, limit=limits.LARGE_JSON_BYTES).value
    kind, version = str(report.get("format")), report.get("version")
    if kind in _FORMATS and isinstance(version, int) and version > _FORMATS[kind]:
        raise too_new(str(path), "report", version, _FORMATS[kind])
    found = []
    match report:
        case {"format": "dflash-forge-tune", "timings": [*timings]}:
            for each in timings:
                match each:
                    case {
                        "drafts": int(n),
                        "step_seconds": int(t) | float(t),
                        "concurrency": int(c),
                    }:
                        found.append(Timing(n, t, c, str(path)))
        case {"format": "dflash-forge-probe", "tokens_per_second": int(speed) | float(speed)} if (
            speed > 0
        ):
            match report.get("drafts_per_step"), report.get("acceptance_length"):
                case int(drafts), int(length) | float(length):
                    found.append(Timing(drafts, length / speed, 1, str(path)))
                case None, None:  # a server that does not speculate
                    found.append(Timing(0, 1 / speed, 1, str(path)))
    if not found or not all(each.drafts >= 0 and each.step_seconds > 0 for each in found):
        raise ForgeError(
            "timings-invalid",
            f"{path} holds no speed together with a draft count.",
            "Write it with `dflash-forge probe URL --json`; llama-server needs --metrics for that.",
        )
    return found
