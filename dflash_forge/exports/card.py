"""A model card for an exported drafter. It names nothing on this machine."""

from __future__ import annotations

import json
import shlex
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData

from dflash_forge.config.model import ResolvedConfig
from dflash_forge.config.provenance import UNNAMED_TARGET, note_if_readable
from dflash_forge.core import hub
from dflash_forge.core.advice import forge_command
from dflash_forge.core.blocks import (
    Block,
    Heading,
    Paragraph,
    RawMarkdown,
    ShellCommand,
    Table,
    to_markdown,
)
from dflash_forge.core.findings import Finding, ForgeError, spelled, warning
from dflash_forge.drafters.registry import variant_named
from dflash_forge.engines.engine import all_engines
from dflash_forge.engines.release import Release
from dflash_forge.exports.config import refuse_errors
from dflash_forge.exports.folder import GGUF_NAME
from dflash_forge.exports.plan import TARGET_PLACEHOLDER, Plan, require_exportable
from dflash_forge.exports.safetensors import changes_needed
from dflash_forge.measure.prompts import BUILT_IN_PROMPTS
from dflash_forge.measure.reports import (
    Length,
    ProbeSettings,
    SmokeResult,
    StoredReport,
    read_report,
)
from dflash_forge.measure.suites import ALTERED, suite_of
from dflash_forge.rules.case import Case
from dflash_forge.rules.subject import HUB_ID, SAME_PAIR, Use, check_report, subject_of
from dflash_forge.targets.facts import TargetFacts

_SHOWN = ("num_hidden_layers", "target_layer_ids", "mask_token_id", "block_size")
_MEANING = (
    "Acceptance length is the mean number of tokens committed per verify step, the target's own "
    "included, so 1.0 is no gain. It is pooled over all steps, as engines log it; a mean over "
    "prompts, as z-lab's benchmark gives it, is usually higher."
)
_AS_FIGURES = Use(
    SAME_PAIR,
    (),
    "Save a report of this drafter and target with `smoke --json` or `tune --json`.",
    "card-figures-unusable",
)
_UNCHECKED = "It could not be confirmed that these were measured on these very weights and target."


@dataclass(frozen=True)
class _TunedCount:
    drafts: int
    acceptance_length: float
    timed: bool
    speedup: float | None
    by_kind: dict[str, float] = field(default_factory=dict)
    mean_acceptance_length: Length | None = None


class _Smoked(SmokeResult, frozen=True):
    mean_acceptance_length: Length | None = None


class _Tuned(StoredReport, frozen=True):
    counts: list[_TunedCount]
    recommended_drafts: int | None = None


def model_card(
    case: Case, plan: Plan, reports: Sequence[Path | dict[str, Any]]
) -> tuple[str, list[Finding]]:
    """`reports` are those of smoke or tune. Their paths and texts stay out."""
    target, config = plan.target, plan.reading.config
    variant, base = variant_named(plan.anatomy.variant), _hub_id(target)
    name = base or UNNAMED_TARGET
    launches = {each.engine.name: _launch(each, name, to) for each, to in _plans(case, plan)}
    tags = ["speculative-decoding", "draft-model", "dflash", variant.name, *launches]
    data = ModelCardData(base_model=base, pipeline_tag="text-generation", tags=tags)
    link = f"[{base}](https://huggingface.co/{base})" if base else name
    blocks: list[Block] = [
        RawMarkdown(f"---\n{data.to_yaml()}\n---"),
        Heading(f"Drafter for {name}", 1),
        RawMarkdown(
            f"This is {variant.title} for {link}. It proposes up to {config.drafts_per_step} "
            "tokens at a time for that model to verify, and does not generate text by itself."
        ),
        *_values(config),
        Heading("Serving"),
        Paragraph("Download this repository, and run the commands in its folder."),
        *chain.from_iterable(launches.values()),
    ]
    findings: list[Finding] = []
    if reports:
        blocks.append(Heading("Measurements"))
        case = case.with_config(case.config_used)
        exported = subject_of(case, reading=plan.reading)
        for given in reports:
            origin = given if isinstance(given, Path) else "<report>"
            report = _read_figures(given, origin, config)
            findings += (doubts := check_report(report, origin, case, exported, _AS_FIGURES))
            blocks += _of_tune(report) if isinstance(report, _Tuned) else _of_smoke(report)
            blocks += [Paragraph(_UNCHECKED)] if doubts else []
    if not base:
        message = f"{target.name} has no known hub id, so the card says {name} for it."
        fix = "Pass the target's hub id as --target, or fill it in before you publish."
        findings.append(warning("card-target-unnamed", message, fix))
    return to_markdown(blocks), findings


def _hub_id(target: TargetFacts) -> str | None:
    """Where it is certain."""
    place = hub.locate(target.name)
    if target.is_gguf or target.adapter:
        name = target.base_model if target.is_gguf else None
    else:
        name = place.id if isinstance(place, hub.Repo) else target.hub_id
    return name if name and HUB_ID.fullmatch(name) else None


def _values(config: ResolvedConfig) -> Iterator[Block]:
    rows = [f"| `{name}` | {json.dumps(config.get(name))} |" for name in _SHOWN]
    yield RawMarkdown("\n".join(["| Field | Value |", "|---|---|", *rows]))
    note = note_if_readable(config.extras)
    has_taps = "target_layer_ids" in (note.preferred or {})
    if note.weights == "published" and not (note.measured or has_taps):
        yield Paragraph("The taps and the mask are a published drafter's, matched by shape alone.")
    if names := [f"`{name}`" for name in config.values if name in note.assumed]:
        yield RawMarkdown(f"These values are assumed, not measured: {', '.join(names)}.")


def _plans(case: Case, own: Plan) -> Iterator[tuple[Plan, Path]]:
    """For each engine that can serve the drafter: this folder, or one to export it to first."""
    yield own, Path()
    layout, checkpoint = own.engine.serving.layout, own.reading.checkpoint
    case = case.with_config(case.config_used.raw)  # so that none is inferred again
    for engine in all_engines():
        if own.is_gguf or engine is own.engine:
            continue
        other = replace(case, release=Release(engine, engine.version), launch=None)
        try:
            require_exportable(checkpoint, own.anatomy, engine)
            plan = Plan(other, own.reading, Path())
            refuse_errors(plan.findings)
        except ForgeError:
            continue
        reads_names = any(changes_needed(own)) or all(  # rewritten weights have the usual ones
            engine.serving.reads_name(tensor.stored_name, name)
            for name, tensor in checkpoint.tensors.items()
        )
        is_ready = (
            engine.serving.layout == layout and plan.config_json == own.config_json and reads_names
        )
        yield plan, Path("" if is_ready else f"for-{engine.name}")


def _launch(plan: Plan, target: str, folder: Path) -> list[Block]:
    engine, is_gguf = plan.engine, plan.is_gguf
    drafter = folder / GGUF_NAME if is_gguf else folder
    public = replace(
        plan.deployment,
        drafter=f"./{drafter}" if drafter.name else "./",
        target=TARGET_PLACEHOLDER if is_gguf else target,
    )
    commands = [shlex.join(engine.serving.command(public))]
    if folder.name:
        words = ["export", ".", "--target", target, "--for", engine.name, "-o", folder.name]
        commands.insert(0, forge_command(*words))
    notes = [f"Needs {engine.title} {plan.minimum_version}."]
    if is_gguf:
        notes.append(f"`{TARGET_PLACEHOLDER}` stands for the target's own GGUF file.")
    # The findings' own words may hold paths.
    cautions = {f.code for f in plan.engine_findings() if f.severity == "warning"}
    if cautions:
        check = forge_command("validate", ".", "--target", target, "--engine", engine.name)
        notes.append(f"**Caution:** `{check}` warns of {', '.join(sorted(cautions))}.")
    return [
        Heading(engine.title, 3),
        RawMarkdown(" ".join(notes)),
        ShellCommand("\n".join(commands)),
    ]


def _read_figures(
    given: Path | dict[str, Any], origin: object, config: ResolvedConfig
) -> _Smoked | _Tuned:
    def unusable(cause: str, fix: str = _AS_FIGURES.fix) -> ForgeError:
        return ForgeError(_AS_FIGURES.code, f"{origin} {cause}.", fix)

    shapes: dict[str, type[_Smoked | _Tuned]] = {"smoke": _Smoked, "tune": _Tuned}
    report = read_report(given, _AS_FIGURES.code, **shapes)
    if not report.target:
        raise unusable("does not say which target it measured")
    if isinstance(report, _Tuned):
        if not report.counts:
            raise unusable("holds no acceptance figures")
        if (most := max(each.drafts for each in report.counts)) > config.drafts_per_step:
            raise unusable(f"has figures for {most} drafts, more than this drafter makes")
    elif report.config is None or not (report.block_size and report.stated):
        raise unusable("does not say how it was measured")
    elif report.block_size != config.block_size:
        raise unusable(f"was measured with blocks of {report.block_size}, not {config.block_size}")
    elif report.verdict == "misconfigured":
        fix = "Mend the config as that report says, run smoke again, and export the mended one."
        raise unusable("found its config to be wrong, so its figures are not the drafter's", fix)
    return report


def _protocol(kinds: Collection[str], settings: ProbeSettings | None) -> str:
    """Of a report whose prompts have these kinds."""
    prompts = "the author's own"
    if suite := suite_of(kinds):
        prompts = f"{suite.name}, worded and sampled as in z-lab's benchmark"
        if any(kind.endswith(ALTERED) for kind in kinds):
            prompts = f"from a file that differs from z-lab's {suite.name}"
    elif not kinds:
        prompts = "not recorded"
    elif {*kinds} <= {each.kind for each in BUILT_IN_PROMPTS}:
        prompts = "short ones that are built into dflash-forge"
    if not settings:
        return f"Prompts: {prompts}. The settings were not recorded."
    rows = "" if suite or "custom" not in kinds else ", unless a prompt stated its own"
    return f"Prompts: {prompts}. Settings: {spelled(settings.deciding)}{rows}."


def _of_smoke(report: _Smoked) -> Iterator[Block]:
    kinds = {each.kind for each in report.results}
    yield RawMarkdown(
        f"Measured by `dflash-forge smoke` over {report.steps} steps on {len(report.results)} "
        f"prompts, with blocks of {report.block_size}. {_MEANING}"
    )
    yield Paragraph(_protocol(kinds, report.settings))
    rows = [
        ("Acceptance length", f"{report.acceptance_length:.2f}"),
        ("Accepted, by position", ", ".join(f"{rate:.0%}" for rate in report.per_position)),
        ("Verdict", report.verdict),
    ]
    if suite_of(kinds) and report.mean_acceptance_length:
        rows.insert(0, ("Mean over prompts", f"{report.mean_acceptance_length:.2f}"))
    yield Table(("Figure", "Value"), rows)


def _of_tune(report: _Tuned) -> Iterator[Block]:
    yield RawMarkdown(
        f"Measured by `dflash-forge tune`. {_MEANING} Speedups hold for the timed machine alone."
    )
    kinds = report.counts[0].by_kind
    yield Paragraph(_protocol(kinds, report.subject.settings if report.subject else None))
    has_means = suite_of(kinds) and all(each.mean_acceptance_length for each in report.counts)
    rows = []
    for count in report.counts:
        speedup = "not timed" if count.speedup is None else f"{count.speedup:.2f}x"
        speedup += " (estimated)" if count.speedup and not count.timed else ""
        mark = " (recommended)" if count.drafts == report.recommended_drafts else ""
        mean = [f"{count.mean_acceptance_length:.2f}"] if has_means else []
        rows.append((f"{count.drafts}{mark}", *mean, f"{count.acceptance_length:.2f}", speedup))
    means = ["Mean over prompts"] if has_means else []
    yield Table(("Drafts", *means, "Acceptance length", "Speedup"), rows)
    if report.recommended_drafts == 0:
        yield Paragraph("On that machine, plain decoding was faster.")
