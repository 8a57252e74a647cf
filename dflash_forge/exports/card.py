"""A model card for an exported drafter. It names nothing on this machine."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from huggingface_hub import ModelCardData

from dflash_forge.config.dialects import read_stated
from dflash_forge.config.model import ResolvedConfig, same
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
from dflash_forge.core.findings import Finding, ForgeError, warning
from dflash_forge.drafters.registry import TABLE, variant_named
from dflash_forge.engines.engine import all_engines
from dflash_forge.engines.release import Release
from dflash_forge.exports.config import refuse_errors
from dflash_forge.exports.folder import GGUF_NAME
from dflash_forge.exports.plan import TARGET_PLACEHOLDER, Plan, require_exportable
from dflash_forge.measure.reports import SmokeResult, read_report
from dflash_forge.rules.case import Case
from dflash_forge.targets.facts import TargetFacts, goes_by

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_SHOWN = ("num_hidden_layers", "target_layer_ids", "mask_token_id", "block_size")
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
_UNUSABLE = "card-figures-unusable"


@dataclass(frozen=True)
class _TunedCount:
    drafts: int
    acceptance_length: float
    timed: bool
    speedup: float | None


@dataclass(frozen=True)
class _Tuned:
    target: str
    counts: list[_TunedCount]
    recommended_drafts: int | None = None


def model_card(case: Case, plan: Plan, reports: Sequence[Path]) -> tuple[str, list[Finding]]:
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
    if reports:
        blocks.append(Heading("Measurements"))
        blocks += chain.from_iterable(_figures(path, config, target) for path in reports)
    message = f"{target.name} has no known hub id, so the card says {name} for it."
    fix = "Pass the target's hub id as --target, or fill it in before you publish."
    return to_markdown(blocks), [] if base else [warning("card-target-unnamed", message, fix)]


def _hub_id(target: TargetFacts) -> str | None:
    """Where it is certain."""
    place = hub.locate(target.name)
    if target.is_gguf or target.adapter:
        name = target.base_model if target.is_gguf else None
    else:
        name = place.id if isinstance(place, hub.Repo) else target.hub_id
    return name if name and _HUB_ID.fullmatch(name) else None


def _values(config: ResolvedConfig) -> Iterator[Block]:
    rows = [f"| `{name}` | {json.dumps(config.get(name))} |" for name in _SHOWN]
    yield RawMarkdown("\n".join(["| Field | Value |", "|---|---|", *rows]))
    note = note_if_readable(config.extras)
    if note.weights == "published" and not note.measured:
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
        reads_names = all(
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
    notes = [f"Needs {engine.title} {plan.minimum_version.version} or later."]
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


def _figures(path: Path, config: ResolvedConfig, target: TargetFacts) -> Iterator[Block]:
    """Refuses a report that shows itself to be about another model or config."""

    def unusable(cause: str) -> ForgeError:
        fix = "Save a report of this drafter and target with `smoke --json` or `tune --json`."
        return ForgeError(_UNUSABLE, f"{path} {cause}.", fix)

    shapes: dict[str, type[SmokeResult | _Tuned]] = {"smoke": SmokeResult, "tune": _Tuned}
    report = read_report(path, _UNUSABLE, **shapes)
    if not (report.target and goes_by(target, report.target)):
        raise unusable(f"was measured on {report.target or 'some target'}, not on {target.name}")
    if isinstance(report, _Tuned):
        if not report.counts:
            raise unusable("holds no acceptance figures")
        yield from _tune_figures(report)
    else:
        if report.config is None or not (report.block_size and report.stated):
            raise unusable("does not say how it was measured")
        measured = read_stated(report.config, str(path), TABLE)
        for name in _MUST_AGREE:
            if measured.get(name) is not None and not same(measured.get(name), config.get(name)):
                raise unusable(f"was measured with another {name} than the exported one")
        yield from _smoke_figures(report)
    if report.target not in (target.name, target.hub_id):
        yield Paragraph("The target was another copy, perhaps a quantized one.")


def _smoke_figures(report: SmokeResult) -> Iterator[Block]:
    yield RawMarkdown(
        f"Measured by `dflash-forge smoke` over {report.steps} steps on {len(report.results)} "
        f"prompts, with blocks of {report.block_size}, temperature {report.settings.temperature:g} "
        f"and up to {report.settings.max_new_tokens} new tokens. {_MEANING}"
    )
    rows = [
        ("Acceptance length", f"{report.acceptance_length:.2f}"),
        ("Accepted, by position", ", ".join(f"{rate:.0%}" for rate in report.per_position)),
        ("Verdict", report.verdict),
    ]
    yield Table(("Figure", "Value"), rows)


def _tune_figures(report: _Tuned) -> Iterator[Block]:
    yield RawMarkdown(
        f"Measured by `dflash-forge tune`. {_MEANING} Speedups hold for the timed machine alone."
    )
    rows = []
    for count in report.counts:
        speedup = "not timed" if count.speedup is None else f"{count.speedup:.2f}x"
        speedup += " (estimated)" if count.speedup and not count.timed else ""
        mark = " (recommended)" if count.drafts == report.recommended_drafts else ""
        rows.append((f"{count.drafts}{mark}", f"{count.acceptance_length:.2f}", speedup))
    yield Table(("Drafts", "Acceptance length", "Speedup"), rows)
    if report.recommended_drafts == 0:
        yield Paragraph("On that machine, plain decoding was faster.")
