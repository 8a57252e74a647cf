"""What tune returns. Its JSON is a stored format, which a later tune reads timings from."""

from __future__ import annotations

from dataclasses import dataclass, field

from dflash_forge.commands.report import Report
from dflash_forge.commands.tune.cost import Timing
from dflash_forge.commands.tune.memory import Memory
from dflash_forge.core.typed_json import INLINE
from dflash_forge.measure.breakdown import Depth
from dflash_forge.measure.statistics import Acceptance


@dataclass(frozen=True)
class Count:
    drafts: int
    acceptance: Acceptance = field(metadata=INLINE)
    by_kind: dict[str, float]  # acceptance length by kind of prompt
    break_even_cost: float  # in plain steps: a step that costs more is slower than no drafter
    step_seconds: float | None  # None where the timings do not tell
    timed: bool  # as against lying on the line between timed counts
    tokens_per_second: float | None  # for one request
    speedup: float | None  # None unless plain decoding was timed too

    @property
    def acceptance_length(self) -> float:
        return self.acceptance.length


@dataclass(frozen=True)
class TuneReport(Report):
    format: str = field(default="dflash-forge-tune", init=False)
    version: int = field(default=1, init=False)
    drafter: str
    target: str
    counts: tuple[Count, ...]  # empty if acceptance was not measured
    by_depth: tuple[Depth, ...]  # with the whole block
    recommended_drafts: int | None  # 0 is "do not speculate"; None without timings at two counts
    recommended_by_kind: dict[str, int]
    timings: tuple[Timing, ...]
    memory: Memory
    engine: str
    export_command: str | None  # None if the answer is not to speculate
    command: str | None  # the launch line, for the folder that the export writes
    target_passes: int
    versions: dict[str, str]
