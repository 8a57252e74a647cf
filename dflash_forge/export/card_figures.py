"""The figures of a saved smoke or tune report, for a model card. Its paths and texts stay out."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Literal

import msgspec

from dflash_forge.config.compare import same
from dflash_forge.config.dialects import read_spec
from dflash_forge.config.model import ResolvedConfig
from dflash_forge.core import jsontext, limits
from dflash_forge.core.findings import ForgeError
from dflash_forge.drafters.registry import TABLE
from dflash_forge.targets.facts import TargetFacts
from dflash_forge.targets.names import goes_by

_MUST_AGREE = (
    "hidden_size",
    "num_hidden_layers",
    "target_layer_ids",
    "mask_token_id",
    "rope_theta",
)
_MEANING = (
    "Acceptance length is the mean number of tokens committed per verify step, the target's own "
    "included, so 1.0 is no gain."
)


class _Settings(msgspec.Struct):
    temperature: float
    max_new_tokens: int


class _Smoke(msgspec.Struct, tag_field="format", tag="dflash-forge-smoke"):
    version: Literal[1]
    target: str
    config: dict[str, Any]
    verdict: Literal["healthy", "weak", "broken", "inconclusive"]
    acceptance_length: float
    per_position: list[float]
    steps: int
    block_size: int
    settings: _Settings
    prompts: list[Any]


class _Count(msgspec.Struct):
    drafts: int
    acceptance_length: float
    speedup: float | None
    timed: bool


class _Tune(msgspec.Struct, tag_field="format", tag="dflash-forge-tune"):
    version: Literal[1]
    target: str
    counts: list[_Count]
    recommended_drafts: int | None


def figures(path: Path, spec: ResolvedConfig, target: TargetFacts) -> str:
    """As Markdown. Refuses a report that shows itself to be about another model or config."""
    try:
        saved = jsontext.read_json(path, limit=limits.LARGE_JSON_BYTES).value
        report: _Smoke | _Tune = msgspec.convert(saved, _Smoke | _Tune)
    except msgspec.ValidationError as failure:
        raise _unusable(path, f"is not a smoke or tune report of this release: {failure}") from None
    if not goes_by(target, report.target):
        raise _unusable(path, f"was measured on {report.target}, not on {target.name}")
    is_same_copy = report.target in (target.name, target.hub_id)
    caveat = "" if is_same_copy else "\n\nThe target was another copy, perhaps a quantized one."
    if isinstance(report, _Tune):
        if not report.counts:
            raise _unusable(path, "holds no acceptance figures")
        return _tune_figures(report) + caveat
    measured = read_spec(report.config, str(path), TABLE)
    for name in _MUST_AGREE:
        if measured.get(name) is not None and not same(measured.get(name), spec.get(name)):
            raise _unusable(path, f"was measured with another {name} than the exported one")
    return _smoke_figures(report) + caveat


def _smoke_figures(report: _Smoke) -> str:
    settings = report.settings
    rows = [
        f"| Acceptance length | {report.acceptance_length:.2f} |",
        f"| Accepted, by position | {', '.join(f'{rate:.0%}' for rate in report.per_position)} |",
        f"| Verdict | {report.verdict} |",
    ]
    method = (
        f"Measured by `dflash-forge smoke` over {report.steps} steps on {len(report.prompts)} "
        f"prompts, with blocks of {report.block_size}, temperature {settings.temperature:g} and "
        f"up to {settings.max_new_tokens} new tokens. {_MEANING}"
    )
    return "\n".join([method, "", "| Figure | Value |", "| --- | --- |", *rows])


def _tune_figures(report: _Tune) -> str:
    lines = [
        f"Measured by `dflash-forge tune`. {_MEANING} Speedups hold for the timed machine alone.",
        "",
        "| Drafts | Acceptance length | Speedup |",
        "| --- | --- | --- |",
    ]
    for count in report.counts:
        speedup = "not timed" if count.speedup is None else f"{count.speedup:.2f}x"
        speedup += " (estimated)" if count.speedup and not count.timed else ""
        mark = " (recommended)" if count.drafts == report.recommended_drafts else ""
        lines.append(f"| {count.drafts}{mark} | {count.acceptance_length:.2f} | {speedup} |")
    if report.recommended_drafts == 0:
        lines += ["", "On that machine, plain decoding was faster."]
    return "\n".join(lines)


def _unusable(path: Path, cause: str) -> ForgeError:
    fix = "Save a report of this drafter and target with `smoke --json` or `tune --json`."
    return ForgeError("card-figures-unusable", f"{path} {cause}.", fix)
