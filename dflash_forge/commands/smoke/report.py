"""Smoke's report. Its JSON is a stored format, which probe and the Markdown report read."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any, Literal

from dflash_forge.acceptance.prompts import Prompt
from dflash_forge.acceptance.statistics import Acceptance, PairedDifference
from dflash_forge.acceptance.verdict import Name
from dflash_forge.commands.report import Report

FORMAT, VERSION = "dflash-forge-smoke", 1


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
class PromptResult:
    prompt: Prompt
    text: str
    new_tokens: int
    acceptance: Acceptance

    def to_json(self) -> dict[str, Any]:
        return {
            "label": self.prompt.label,
            "kind": self.prompt.kind,
            "messages": list(self.prompt.messages),
            "text": self.text,
            "new_tokens": self.new_tokens,
            **self.acceptance.to_json(),
        }


@dataclass(frozen=True)
class Comparison:
    """The other side of --against. `difference` is the drafter under test minus this one."""

    name: str
    config: dict[str, Any]
    acceptance: Acceptance
    difference: PairedDifference

    @property
    def outcome(self) -> Literal["better", "worse", "cannot tell apart"]:
        if not self.difference.is_clear:
            return "cannot tell apart"
        return "better" if self.difference.value > 0 else "worse"

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "config": self.config,
            **self.acceptance.to_json(),
            "difference": self.difference.value,
            "difference_interval": list(self.difference.interval),
            "outcome": self.outcome,
        }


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
    acceptance: Acceptance
    lossless: bool | None  # None when sampling, or replaying a trace
    tokens_per_second: float | None  # after the prefill; None when replaying a trace
    baseline_tokens_per_second: float | None
    peak_memory: dict[str, int]  # bytes, by device
    prompts: tuple[PromptResult, ...]
    against: Comparison | None

    @property
    def acceptance_length(self) -> float:
        return self.acceptance.length

    def to_json(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "version": VERSION,
            "verdict": self.verdict,
            **self.acceptance.to_json(),
            "lossless": self.lossless,
            "tokens_per_second": self.tokens_per_second,
            "baseline_tokens_per_second": self.baseline_tokens_per_second,
            "peak_memory": self.peak_memory,
            "drafter": self.drafter,
            "target": self.target,
            "config": self.config,
            "config_source": self.config_source,
            "block_size": self.block_size,
            "max_new_tokens": self.settings.max_new_tokens,
            "settings": asdict(self.settings),
            "versions": self.versions,
            "prompts": [result.to_json() for result in self.prompts],
            "against": self.against and self.against.to_json(),
            **super().to_json(),
        }
