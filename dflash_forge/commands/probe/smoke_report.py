"""What probe needs from the JSON that `smoke --json` printed."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dflash_forge.acceptance.prompts import Prompt
from dflash_forge.findings import ForgeError, too_new
from dflash_forge.io import jsontext, limits
from dflash_forge.server.measure import ProbeSettings

_NEWEST_VERSION = 1
_VERDICTS = ("healthy", "weak", "broken", "inconclusive")
_LONGEST = 10_000  # far above any block size


@dataclass(frozen=True)
class SmokeResult:
    verdict: str
    acceptance_length: float
    per_position: tuple[float, ...]
    replies: dict[int, str]  # by the index of the prompt
    prompts: tuple[Prompt, ...]
    settings: ProbeSettings | None
    drafter: str | None
    target: str | None
    config: dict[str, Any] | None

    def length_with(self, drafts_per_step: int | None) -> float:
        """About what it would have measured with no more drafts in a step than that."""
        return self.acceptance_length - sum(self.per_position[drafts_per_step or _LONGEST :])


def read_smoke_report(path: Path) -> SmokeResult:
    report = jsontext.read_json_object(path, limit=limits.LARGE_JSON_BYTES).value
    if type(version := report.get("version")) is int and version > _NEWEST_VERSION:
        raise too_new(path, "report", version, _NEWEST_VERSION)
    length, rates = report.get("acceptance_length"), report.get("per_position") or []
    if (
        report.get("format", "dflash-forge-smoke") != "dflash-forge-smoke"
        or report.get("verdict") not in _VERDICTS
        or not _within(length, 1, _LONGEST)
        or not (isinstance(rates, list) and all(_within(rate, 0, 1) for rate in rates))
        or not isinstance(entries := report.get("prompts") or [], list)
    ):
        raise _invalid(path, "it has no verdict and acceptance figures from smoke")
    prompts = tuple(_prompt(entry, path) for entry in entries[: limits.PROMPTS])
    return SmokeResult(
        verdict=report["verdict"],
        acceptance_length=float(length),
        per_position=tuple(rates),
        replies={i: e["text"] for i, e in enumerate(entries) if isinstance(e.get("text"), str)},
        prompts=prompts,
        settings=_settings(report),
        drafter=_typed(report, "drafter", str),
        target=_typed(report, "target", str),
        config=_typed(report, "config", dict),
    )


def _prompt(entry: Any, path: Path) -> Prompt:
    match entry:
        case {"messages": [_, *_] as messages} if all(map(_is_message, messages)):
            return Prompt(tuple(messages), _typed(entry, "kind", str) or "custom")
    raise _invalid(path, "one of its prompts has no messages")


def _is_message(message: Any) -> bool:
    return isinstance(message, dict) and all(
        type(message.get(k)) is str for k in ("role", "content")
    )


def _settings(report: dict[str, Any]) -> ProbeSettings | None:
    stated = {**report, **(_typed(report, "settings", dict) or {})}
    if not _within(tokens := _typed(stated, "max_new_tokens", int), 1, 2**31):
        return None
    return ProbeSettings(
        max_new_tokens=tokens,
        thinking=stated.get("thinking") is True,
        temperature=stated["temperature"] if _within(stated.get("temperature"), 0, 100) else 0.0,
        top_p=stated["top_p"] if _within(stated.get("top_p"), 0, 1) else 1.0,
        top_k=max(_typed(stated, "top_k", int) or 0, 0),
    )


def _within(value: Any, low: float, high: float) -> bool:
    return type(value) in (int, float) and low <= value <= high


def _typed(holder: dict[str, Any], key: str, kind: type) -> Any:
    return holder[key] if type(holder.get(key)) is kind else None


def _invalid(path: Path, cause: str) -> ForgeError:
    return ForgeError(
        "smoke-report-invalid",
        f"{path} is not a smoke report: {cause}.",
        "Write one with `dflash-forge smoke --json > smoke.json`.",
    )
