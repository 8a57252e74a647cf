"""What recover returns. Its JSON is a stored format, so it carries a version."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from dflash_forge.acceptance.statistics import Acceptance, PairedDifference
from dflash_forge.commands.new_config import assumed_names
from dflash_forge.commands.report import Report
from dflash_forge.config.provenance import Sourced, jsonable

FORMAT, VERSION = "dflash-forge-recover", 1


@dataclass(frozen=True)
class RecoverSettings:
    budget: float | None
    device: str
    dtype: str
    trace: str | None  # where it is, if it still is
    search_prompts: int
    held_out_prompts: int
    longest_text: int  # in tokens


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
    rivals: tuple[Rival, ...]


@dataclass(frozen=True)
class Change:
    """Where the given config differs from the result. Coupled fields share one entry."""

    given: dict[str, Any]
    found: dict[str, Any]
    cost: PairedDifference  # acceptance length lost by these given values alone
    margin: float  # the same in nats per token
    wrong: bool  # False: the evidence is too thin to say


@dataclass(frozen=True)
class RecoverReport(Report):
    drafter: str
    target: str
    complete: bool  # False if the budget or Ctrl-C ended the search
    config: dict[str, Any] | None  # None if no config makes the drafter work
    fields: dict[str, Sourced]
    output: Path | None  # where the config was written, if it was
    last_tap: Literal["raw", "normed"] | None  # None unless the target's last layer is tapped
    acceptance: Acceptance  # on prompts that the search did not use
    start: str  # the given config's origin, or "inferred"
    start_acceptance: Acceptance
    gain: PairedDifference
    runners_up: dict[str, Rival]
    taps: tuple[Slot, ...]
    changes: tuple[Change, ...]
    settings: RecoverSettings
    versions: dict[str, str]
    seconds: float
    passes: int  # of the drafter over a batch of prompts

    @property
    def acceptance_length(self) -> float:
        return self.acceptance.length

    @property
    def assumed(self) -> tuple[str, ...]:
        return assumed_names(self.fields)

    def to_json(self) -> dict[str, Any]:
        start = {"source": self.start, **self.start_acceptance.to_json()}
        return {
            "format": FORMAT,
            "version": VERSION,
            "drafter": self.drafter,
            "target": self.target,
            "complete": self.complete,
            "config": self.config,
            "fields": {name: field.to_json() for name, field in self.fields.items()},
            "assumed": list(self.assumed),
            "output": self.output and str(self.output),
            "last_tap": self.last_tap,
            **self.acceptance.to_json(),
            "start": start,
            "gain": jsonable(asdict(self.gain)),
            "runners_up": {name: jsonable(asdict(each)) for name, each in self.runners_up.items()},
            "taps": jsonable([asdict(slot) for slot in self.taps]),
            "changes": jsonable([asdict(change) for change in self.changes]),
            "settings": asdict(self.settings),
            "versions": self.versions,
            "seconds": self.seconds,
            "passes": self.passes,
            **super().to_json(),
        }
