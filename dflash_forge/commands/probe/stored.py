"""Reading back the JSON that smoke or probe printed."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from dflash_forge.core import jsontext, limits
from dflash_forge.core.findings import ForgeError, too_new
from dflash_forge.engines.client.measure import ProbeSettings
from dflash_forge.measure.prompts import Prompt
from dflash_forge.rules.verdict import Name

_NEWEST_VERSION = 1
Share = Annotated[float, Meta(ge=0, le=1)]
Length = Annotated[float, Meta(ge=1, le=10_000)]
Count = Annotated[int, Meta(ge=0, le=2**53)]


@dataclass(frozen=True)
class _Message:
    role: str
    content: str


@dataclass(frozen=True)
class _Settings:
    """None is what the report does not say."""

    max_new_tokens: Annotated[int, Meta(ge=1, le=2**31)] | None = None
    thinking: bool | None = None
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_p: Share | None = None
    top_k: Annotated[int, Meta(ge=-1, le=2**31)] | None = None
    min_p: Share | None = None
    seed: int | None = None


@dataclass(frozen=True)
class StoredPrompt:
    messages: tuple[_Message, ...] = ()  # probe 0.1.0 kept only the label
    label: str = ""
    kind: str = "custom"
    text: str | None = None
    new_tokens: Count = 0
    seconds: Annotated[float, Meta(ge=1e-9, le=1e9)] | None = None
    acceptance_length: Length | None = None
    per_position: tuple[Share, ...] = ()
    steps: Count = 0
    other_traffic: bool = False

    @property
    def prompt(self) -> Prompt:
        return Prompt(tuple(dict(vars(message)) for message in self.messages), self.kind)


@dataclass(frozen=True)
class StoredRun:
    verdict: Name
    acceptance_length: Length | None
    acceptance_interval: tuple[Length, Length] | None = None
    per_position: tuple[Share, ...] = ()
    tokens_per_second: Annotated[float, Meta(ge=0, le=1e12)] | None = None
    watched_seconds: float | None = None
    prompts: Annotated[tuple[StoredPrompt, ...], Meta(max_length=limits.PROMPTS)] = ()
    settings: _Settings = field(default_factory=_Settings)
    drafter: str | None = None
    target: str | None = None
    config: dict[str, Any] | None = None
    config_source: str | None = None
    model: str | None = None

    def settings_or(self, max_new_tokens: int) -> ProbeSettings:
        stated = {name: value for name, value in vars(self.settings).items() if value is not None}
        return ProbeSettings(**{"max_new_tokens": max_new_tokens, **stated})


def read_run(path: Path, command: str) -> StoredRun:
    report = jsontext.read_json_object(path, limit=limits.LARGE_JSON_BYTES).value
    if type(version := report.get("version")) in (int, float) and version > _NEWEST_VERSION:
        raise too_new(path, "report", version, _NEWEST_VERSION)
    if report.get("format", "dflash-forge-smoke") != f"dflash-forge-{command}":
        raise not_a_report(path, command, "its format is another")
    report = {key: value for key, value in report.items() if key == "acceptance_length" or value}
    if isinstance(settings := report.get("settings", {}), dict):
        at_the_top = {each.name: report.get(each.name) for each in fields(_Settings)}
        report["settings"] = at_the_top | settings
    try:
        # Not strict, because tools that pass JSON on write 8 as 8.0.
        return msgspec.convert(report, StoredRun, strict=False)
    except (ValueError, OverflowError) as failure:
        raise not_a_report(path, command, str(failure)[:200]) from None


def not_a_report(path: Path, command: str, cause: str) -> ForgeError:
    return ForgeError(
        "smoke-report-invalid" if command == "smoke" else "probe-report-invalid",
        f"{path} is not a {command} report: {cause}.",
        f"Save what {command} prints with --json, and give that file.",
    )
