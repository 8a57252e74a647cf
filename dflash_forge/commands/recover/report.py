"""What recover returns. Its JSON is a stored format, so it carries a version."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from dflash_forge.commands.new_config import assumed_names
from dflash_forge.commands.recover.peak import Peak
from dflash_forge.commands.report import Report
from dflash_forge.config.provenance import Sourced
from dflash_forge.core.typed_json import HIDDEN, INLINE, json_property
from dflash_forge.measure.statistics import Acceptance, PairedDifference


@dataclass(frozen=True)
class RecoverSettings:
    budget: float | None
    device: str
    dtype: str
    trace: str | None  # where it is, if it still is
    search_prompts: int
    held_out_prompts: int
    longest_text: int  # in tokens
    tap_tokens: int = 0  # that the taps were read on


@dataclass(frozen=True)
class Rival:
    """Another value, and how far it scored behind the one found, on held-out prompts."""

    value: Any
    margin: float  # nats per token
    error: float | None  # one standard error
    beaten: bool


@dataclass(frozen=True)
class Slot:
    """One tap. A rival's value is a layer, or "normed" for the last one after the final norm."""

    layer: int | str
    measured: bool
    rivals: tuple[Rival, ...]  # by drafter passes
    peak: Peak | None = None  # what the weights say


@dataclass(frozen=True)
class Change:
    """Where the given config differs from the result. Coupled fields share one entry."""

    given: dict[str, Any]
    found: dict[str, Any]
    cost: PairedDifference  # acceptance length lost by these given values alone
    margin: float  # the same in nats per token
    wrong: bool  # False: the evidence is too thin to say


@dataclass(frozen=True)
class _Start:
    source: str  # the given config's origin, or "inferred"
    acceptance: Acceptance = field(metadata=INLINE)


@dataclass(frozen=True)
class RecoverReport(Report):
    drafter: str
    target: str
    complete: bool  # False if the budget or Ctrl-C ended the search
    config: dict[str, Any] | None  # None if no config makes the drafter work
    fields: dict[str, Sourced]
    output: Path | None  # where the config was written, if it was
    last_tap: Literal["raw", "normed"] | None  # None unless the target's last layer is tapped
    # On prompts that the search did not use. With --only taps, nothing is drafted.
    acceptance: Acceptance | None = field(metadata=INLINE)
    start: str  # the given config's origin, or "inferred"
    start_acceptance: Acceptance | None = field(metadata=HIDDEN)
    gain: PairedDifference | None
    runners_up: dict[str, Rival]
    taps: tuple[Slot, ...]
    changes: tuple[Change, ...]
    settings: RecoverSettings
    versions: dict[str, str]
    seconds: float
    passes: int  # of the drafter over a batch of prompts
    only: Literal["taps"] | None = None
    answer: str = ""  # in one sentence: the config or the training, or else the taps
    target_passes: int = 0
    peak_memory: dict[str, int] = field(default_factory=dict)  # bytes, by device
    planned_memory: dict[str, int] = field(default_factory=dict)
    format: Literal["dflash-forge-recover"] = field(default="dflash-forge-recover", init=False)
    version: Literal[1] = field(default=1, init=False)

    @property
    def acceptance_length(self) -> float | None:
        return self.acceptance.length if self.acceptance else None

    @json_property
    def _start(self) -> _Start | None:
        return _Start(self.start, self.start_acceptance) if self.start_acceptance else None

    @json_property
    def assumed(self) -> tuple[str, ...]:
        return assumed_names(self.fields)
