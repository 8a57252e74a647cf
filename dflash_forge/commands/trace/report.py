"""The report of `trace`."""

from __future__ import annotations

from dataclasses import dataclass

from dflash_forge.commands.report import Report
from dflash_forge.measure.estimate import Estimate


@dataclass(frozen=True)
class TraceReport(Report):
    target: str
    output: str | None  # None while --states waits for vLLM's files
    source: str  # of the replies: "target", "server" or "text"
    layers: tuple[int, ...]  # zero-based; -1 is the last layer after the final norm
    conversations: int
    commands: tuple[str, ...]  # what to run next, in this order
    tokens: int = 0  # in prompts and replies
    reply_tokens: int = 0
    own_share: float | None = None  # of the reply tokens that are the target's greedy choice
    size: int = 0  # of the output, in bytes
    target_passes: int = 0
    device: str | None = None  # where the target ran; None if vLLM ran it
    estimate: Estimate | None = None  # as it was stated before the run
