"""What probe returns."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from dflash_forge import __version__
from dflash_forge.commands.probe.diagnosis import Diagnosis
from dflash_forge.commands.probe.smoke_report import SmokeResult
from dflash_forge.commands.report import Report
from dflash_forge.engines.serving import Counts
from dflash_forge.server.figures import drafts_per_step, figures_json
from dflash_forge.server.identify import Identity
from dflash_forge.server.measure import ProbeSettings, Sample


@dataclass(frozen=True)
class ProbeReport(Report):
    url: str
    identity: Identity
    settings: ProbeSettings
    samples: tuple[Sample, ...]
    counts: Counts | None  # None if the server does not speculate
    verdict: str
    smoke: SmokeResult | None = None
    diagnosis: Diagnosis | None = None  # needs a smoke report

    @property
    def ok(self) -> bool:
        return super().ok and self.verdict != "broken"

    @property
    def acceptance_length(self) -> float | None:
        length: float | None = figures_json(self.counts)["acceptance_length"]
        return length

    @property
    def tokens_per_second(self) -> float:
        """Over whole requests, so the prefill and the network count."""
        return sum(s.tokens for s in self.samples) / sum(s.seconds for s in self.samples)

    def to_json(self) -> dict[str, Any]:
        identity, smoke = self.identity, self.smoke
        return {
            "format": "dflash-forge-probe",
            "version": 1,
            "url": self.url,
            "engine": identity.engine,
            "model": identity.model,
            "versions": {"dflash-forge": __version__, identity.engine: identity.version},
            "settings": asdict(self.settings),
            "verdict": self.verdict,
            "diagnosis": self.diagnosis,
            **figures_json(self.counts),
            "drafts_per_step": drafts_per_step(self.counts) if self.counts else None,
            "tokens_per_second": self.tokens_per_second,
            "prompts": [_sample_json(sample) for sample in self.samples],
            "smoke": smoke
            and {"verdict": smoke.verdict, "acceptance_length": smoke.acceptance_length},
            **{key: getattr(smoke, key, None) for key in ("drafter", "target", "config")},
            **super().to_json(),
        }


def _sample_json(sample: Sample) -> dict[str, Any]:
    return {
        "label": sample.prompt.label,
        "kind": sample.prompt.kind,
        "text": sample.text,
        "new_tokens": sample.tokens,
        **figures_json(sample.counts),
        "other_traffic": sample.shared,
    }
