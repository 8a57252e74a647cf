"""What probe returns."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from dflash_forge import __version__
from dflash_forge.commands.probe.against import Against
from dflash_forge.commands.probe.diagnosis import Diagnosis
from dflash_forge.commands.probe.smoke_report import SmokeResult
from dflash_forge.commands.report import Report
from dflash_forge.core.typed_json import HIDDEN, inline_property, json_property
from dflash_forge.engines.client.figures import Figures, drafts_per_step, figures_json
from dflash_forge.engines.client.identify import Identity
from dflash_forge.engines.client.measure import FailedPrompt, ProbeSettings, Sample
from dflash_forge.engines.client.watch import Watched
from dflash_forge.engines.server import Counts


@dataclass(frozen=True)
class _Smoke:
    verdict: str
    acceptance_length: float


@dataclass(frozen=True)
class _Setup:
    engine: str
    model: str | None
    versions: dict[str, str | None]
    drafter: str | None = None  # from the smoke report, as are target and config
    target: str | None = None
    config: dict[str, Any] | None = None


@dataclass(frozen=True)
class ProbeReport(Report):
    url: str
    identity: Identity = field(metadata=HIDDEN)
    settings: ProbeSettings | None  # None with --watch
    samples: tuple[Sample, ...] = field(metadata=HIDDEN)
    counts: Counts | None = field(metadata=HIDDEN)  # None if the server does not speculate
    verdict: str
    smoke: SmokeResult | None = None
    diagnosis: Diagnosis | None = None  # needs a smoke report
    against: Against | None = None
    failed_prompts: tuple[FailedPrompt, ...] = ()
    checked_config: str | None = None  # the served drafter, if it was known and could be read
    watched: Watched | None = field(default=None, metadata=HIDDEN)
    format: Literal["dflash-forge-probe"] = field(default="dflash-forge-probe", init=False)
    version: Literal[1] = field(default=1, init=False)

    @property
    def ok(self) -> bool:
        return super().ok and self.verdict != "broken"

    @property
    def acceptance_length(self) -> float | None:
        return self.figures["acceptance_length"]

    @inline_property
    def figures(self) -> Figures:
        return figures_json(self.counts)

    @json_property
    def drafts_per_step(self) -> int | None:
        return drafts_per_step(self.counts) if self.counts else None

    @json_property
    def tokens_per_second(self) -> float:
        """Over whole requests, prefill included. With --watch, over all of the server's traffic."""
        if self.watched:
            increase = self.watched.increase
            return ((increase.tokens or 0) if increase else 0) / self.watched.seconds
        return sum(s.tokens for s in self.samples) / sum(s.seconds for s in self.samples)

    @json_property
    def watched_seconds(self) -> float | None:
        return self.watched.seconds if self.watched else None

    @json_property
    def logged_as(self) -> str | None:
        """The acceptance rate as the engine's log words it."""
        rate = self.figures["acceptance_rate"]
        return None if rate is None else self.identity.server.logged_rate.format(rate)

    @json_property
    def _prompts(self) -> tuple[Sample, ...]:
        return self.samples

    @json_property
    def _smoke(self) -> _Smoke | None:
        return _Smoke(self.smoke.verdict, self.smoke.acceptance_length) if self.smoke else None

    @inline_property
    def _setup(self) -> _Setup:
        engine, smoke = self.identity.engine, self.smoke
        versions = {"dflash-forge": __version__, engine: self.identity.version}
        measured = (smoke.drafter, smoke.target, smoke.config) if smoke else ()
        return _Setup(engine, self.identity.model, versions, *measured)
