"""Smoke's report. Its JSON is a stored format, which probe and the Markdown report read."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from dflash_forge.commands.report import Report
from dflash_forge.core.typed_json import INLINE, JsonObject, json_property
from dflash_forge.measure.estimate import Estimate
from dflash_forge.measure.prompts import Prompt
from dflash_forge.measure.statistics import Acceptance, PairedDifference
from dflash_forge.measure.verdict import Name


@dataclass(frozen=True)
class SmokeSettings:
    max_new_tokens: int
    temperature: float
    top_p: float
    top_k: int
    seed: int
    thinking: bool
    raw_last_tap: bool
    device: str
    dtype: str
    trace: str | None  # the trace that was replayed in place of a live run


@dataclass(frozen=True)
class PromptResult(JsonObject):
    prompt: Prompt = field(metadata=INLINE)
    text: str
    new_tokens: int
    acceptance: Acceptance = field(metadata=INLINE)


@dataclass(frozen=True)
class Comparison(JsonObject):
    """The other side of --against. `difference` is the drafter under test minus this one."""

    name: str
    config: dict[str, Any]
    acceptance: Acceptance = field(metadata=INLINE)
    difference: PairedDifference

    @json_property
    def _difference(self) -> float:
        """The drafter under test minus this one."""
        return self.difference.value

    @json_property
    def _difference_interval(self) -> tuple[float, float]:
        return self.difference.interval

    @json_property
    def outcome(self) -> Literal["better", "worse", "cannot tell apart"]:
        if not self.difference.is_clear:
            return "cannot tell apart"
        return "better" if self.difference.value > 0 else "worse"


@dataclass(frozen=True)
class SmokeReport(Report):
    drafter: str
    target: str
    config: dict[str, Any]
    config_source: str  # where it was read, or "inferred"
    block_size: int
    versions: dict[str, str]
    settings: SmokeSettings
    verdict: Name
    acceptance: Acceptance = field(metadata=INLINE)
    lossless: bool | None  # None when sampling, or replaying a trace
    tokens_per_second: float | None  # after the prefill; None when replaying a trace
    baseline_tokens_per_second: float | None
    peak_memory: dict[str, int]  # bytes, by device
    prompts: tuple[PromptResult, ...]
    against: Comparison | None
    speedup: float | None = None  # over plain decoding; None unless the timing is clear
    speedup_interval: tuple[float, float] | None = None
    planned_memory: dict[str, int] = field(default_factory=dict)  # bytes, by device
    target_passes: int = 0  # how many times its layers were run through
    source: str = "target"  # of the replies: "target", "server" or "text"
    own_share: float | None = None  # of their tokens that are its greedy choice; None in a live run
    estimate: Estimate | None = None  # as it was stated before tracing; None without tracing
    format: Literal["dflash-forge-smoke"] = field(default="dflash-forge-smoke", init=False)
    version: Literal[1] = field(default=1, init=False)

    @json_property
    def _max_new_tokens(self) -> int:
        return self.settings.max_new_tokens

    @property
    def acceptance_length(self) -> float:
        return self.acceptance.length
