"""recover: finding, by measurement, the values that neither the shapes nor the target fix."""

from __future__ import annotations

import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from dflash_forge.checkpoint.memory import Source
from dflash_forge.commands.report import Report
from dflash_forge.config.provenance import Sourced
from dflash_forge.core import files, hub, jsontext
from dflash_forge.core.advice import RECOVERED_NAME, NextSteps, shell_path
from dflash_forge.core.extra import require_run_extra, versions
from dflash_forge.core.findings import Finding, ForgeError, error, info, warning
from dflash_forge.core.options import called_with, cannot_use
from dflash_forge.core.progress import Progress, announce, silent
from dflash_forge.core.typed_json import HIDDEN, INLINE, json_property
from dflash_forge.core.writing import Output
from dflash_forge.drafters.drafter import CONFIG_NAME, drafter_in, open_drafter
from dflash_forge.drafters.new_config import (
    assumed_names,
    build_config,
    config_output,
    config_path,
    loading_advice,
    without_disproved,
)
from dflash_forge.measure.intervals import PairedDifference
from dflash_forge.measure.prompt_files import Conversations
from dflash_forge.measure.prompts import built_in_questions
from dflash_forge.measure.reports import Subject
from dflash_forge.measure.score import Acceptance
from dflash_forge.measure.texts import TextOptions
from dflash_forge.rules.case import Case
from dflash_forge.rules.subject import subject_of
from dflash_forge.search.budget import Budget
from dflash_forge.search.rivals import Correction, Rival, starting_point
from dflash_forge.search.taps import Slot, TapsOutcome, obstacle_to_a_config, start_for_taps

if TYPE_CHECKING:
    from dflash_forge.measure.runner import Runner
    from dflash_forge.search.fingerprint import Fingerprint
    from dflash_forge.search.outcome import Outcome

NEW_TOKENS = 96
ENOUGH_PROMPTS = 40  # of the user's own; fewer are topped up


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
    changes: tuple[Correction, ...]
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
    block_range: tuple[int, int] | None = None  # the trained block size seems to lie within it
    subject: Subject | None = None  # what the figures are of

    @property
    def acceptance_length(self) -> float | None:
        return self.acceptance.length if self.acceptance else None

    @json_property
    def _start(self) -> _Start | None:
        return _Start(self.start, self.start_acceptance) if self.start_acceptance else None

    @json_property
    def assumed(self) -> tuple[str, ...]:
        return assumed_names(self.fields)


def recover(
    drafter: Source,
    target: files.PathLike | None = None,
    *,
    config: Source | None = None,
    only: str | None = None,
    prompts: files.PathLike | Sequence[str] | None = None,
    text: Conversations | None = None,
    server: str | None = None,
    max_new_tokens: int | None = None,
    budget: float | None = None,
    limit: int | None = None,
    seed: int = 0,
    thinking: bool | None = None,
    reasoning_effort: str | None = None,
    temperature: float | None = None,
    trace: files.PathLike | None = None,
    save_trace: files.PathLike | None = None,
    write: bool = False,
    output: files.PathLike | None = None,
    force: bool = False,
    gpus: str | Sequence[int] | None = None,
    device: str | None = None,
    dtype: str | None = None,
    max_memory: str | None = None,
    progress: Progress = silent,
) -> RecoverReport:
    """Search for a drafter's true config. Needs the `run` extra; raises ForgeError on bad input.

    `config` is one to start from and to compare with. Nothing is written unless `output` names a
    place, or `write` asks for the usual one: beside the weights. After `budget` seconds, or on
    the first Ctrl-C, the best config so far is returned. `only="taps"` reads the taps from the
    weights, and stops there.
    """
    require_run_extra()
    _check_options(only, budget, has_save=save_trace is not None)
    clock = Budget(budget)
    progress = clock.counting_down(progress)
    if text is None:  # close values are told apart best on greedy replies
        temperature = temperature or 0
    texts = called_with(TextOptions.parse, locals(), default_new_tokens=NEW_TOKENS)
    texts, adjusted = (texts, []) if only else _to_search_on(texts, clock.prompts)
    # A full search starts only from a config that was named. Any other may still name the target.
    drafter = drafter_in(drafter)
    opened = open_drafter(drafter, config=config, read_config=bool(only) or target is None)
    checkpoint = opened.checkpoint or opened.require_weights()[0]
    case = Case.open(opened, target)
    facts = case.require_target()
    if config is None and not only:
        opened = replace(opened, config=None, notices=())

    progress("Starting torch", 0, 1)
    from dflash_forge.measure.runner import Runner
    from dflash_forge.search.fingerprint import read_taps
    from dflash_forge.targets.machine import PlacementOptions

    placement = PlacementOptions.parse(gpus=gpus, device=device, dtype=dtype, max_memory=max_memory)
    with Runner(facts, texts, placement, progress) as runner:
        case = replace(case, drafter=opened if checkpoint.files else opened.downloaded(progress))
        writes = (write or output is not None) and not (only and obstacle_to_a_config(case))
        destination = _destination(case, output, force=force) if writes else None
        outcome: Outcome | TapsOutcome
        if only:
            start = start_for_taps(case)
            read = read_taps(case.drafter.checkpoint or checkpoint, runner)
            outcome = TapsOutcome(case, start, read.peaks)
        else:
            read, outcome = _search(case, runner, clock)
        report = _report(case, runner, clock, read, outcome)

    findings = [
        *facts.findings,
        *case.drafter.findings,
        *texts.findings,
        *adjusted,
        *report.findings,
    ]
    if outcome.reading:
        found = outcome.reading
        values, searched = found.config.as_stated(), report.complete and not only
        fields = without_disproved(report.fields, found.checkpoint, facts)
        raw = build_config(values, fields, found.checkpoint, facts, searched=searched)
        path, notices = _write(raw, destination)
        findings += [*notices, *loading_advice(found.checkpoint, path)]
        report = replace(report, config=raw, fields=fields, output=path)
        if path:
            steps = NextSteps(found.checkpoint.source, facts.name, path)
            findings = [_with_export(each, steps) for each in findings]
    if not report.complete:
        findings.append(_stopped(report, clock))
    return replace(report, findings=tuple(dict.fromkeys(findings)))


def _check_options(only: str | None, budget: float | None, *, has_save: bool) -> None:
    if budget is not None and not 0 < budget < math.inf:
        what, fix = f"--budget {budget}", "Give seconds above 0."
    elif only not in (None, "taps"):
        what, fix = f"--only {only}", "Use --only taps, or leave it out to find every value."
    elif only and has_save:
        what = "--save-trace with --only taps, which keeps no states"
        fix = "Record them with `dflash-forge trace`, and pass that file as --trace."
    elif only and budget is not None:
        what = "--budget with --only taps, whose one pass cannot be cut short"
        fix = "Leave out one or the other."
    else:
        return
    raise cannot_use(what, fix)


def _to_search_on(texts: TextOptions, count: int) -> tuple[TextOptions, list[Finding]]:
    """No more prompts than are searched, and no fewer where the replies are yet to be written."""
    prompts = own = texts.prompts if texts.has_own_prompts else ()
    if texts.source != "text":
        extra = built_in_questions() if len(own) < ENOUGH_PROMPTS else ()
        prompts = tuple({each.key: each for each in (*own, *extra)}.values())
    texts = replace(texts, prompts=prompts[:count])
    used = sum(prompt in own for prompt in texts.prompts)
    if own and (added := len(texts.prompts) - used):
        message = (
            f"{used} prompt(s) are too few to tell close values apart, "
            f"so {added} built-in ones were traced with them."
        )
    elif len(own) > used:
        message = f"The first {used} prompts of {len(own)} were traced."
    else:
        return texts, []
    return texts, [info("prompts-adjusted", message)]


def _destination(case: Case, named: files.PathLike | None, *, force: bool) -> Output:
    """Checked now, so that minutes of work are not lost to an unwritable path."""
    drafter = case.drafter
    checkpoint, _ = drafter.require_weights()
    path = config_path(named, checkpoint)
    if named is None:
        if not isinstance(hub.locate(drafter.name), Path):
            path = Path(CONFIG_NAME)  # the weights are in the hub's cache, which is not ours
        if files.occupied(path):
            path = path.with_name(RECOVERED_NAME)
    output = config_output(path, checkpoint, case.require_target(), force=force)
    output.require_writable()
    return output


def _search(case: Case, runner: Runner, clock: Budget) -> tuple[Fingerprint, Outcome]:
    """Trace every layer, read the taps from that, and go on by passes of the drafter."""
    from dflash_forge.measure.trace import every_layer
    from dflash_forge.search.climb import Climb
    from dflash_forge.search.fingerprint import read_taps

    start, progress = starting_point(case), runner.progress
    is_float16 = runner.placement_options.dtype == "float16"
    try:
        with clock.catching_interrupt():
            runner.prepare(
                [start.reading],
                every_layer(case.require_target().num_hidden_layers),
                stop_early=clock.ending_replies(len(runner.options.prompts)),
                stored_dtype="float16" if is_float16 else "bfloat16",
            )
            read = read_taps(start.reading.checkpoint, runner, runner.trace)
            return read, Climb(runner, start, read.peaks, clock).run()
    except KeyboardInterrupt:
        if path := runner.keep_trace():
            announce(progress, f"The trace is kept in {path}")
        raise


def _report(
    case: Case,
    runner: Runner,
    clock: Budget,
    read: Fingerprint,
    outcome: Outcome | TapsOutcome,
) -> RecoverReport:
    """All but the config, and where that was written."""
    search = None if isinstance(outcome, TapsOutcome) else outcome
    texts, device, dtype = runner.options, runner.device or "cpu", read.dtype
    if search:
        device = runner.placement.description
        dtype = str(runner.placement.drafter_dtype).removeprefix("torch.")
    # After Ctrl-C even a temporary trace is kept, to go on from.
    is_kept = texts.save or texts.trace or clock.interrupted
    # Whose text it is makes no difference to the taps.
    notices = [each for each in runner.findings if search or each.code != "text-foreign"]
    return RecoverReport(
        drafter=case.drafter.name,
        target=outcome.target.name,
        complete=search.is_complete if search else True,
        config=None,
        fields=outcome.fields,
        output=None,
        last_tap=outcome.last_tap,
        acceptance=search.score.acceptance if search else None,
        start=(outcome.start and outcome.start.origin) or "inferred",
        start_acceptance=search.start_score.acceptance if search else None,
        gain=search.gain if search else None,
        runners_up=search.runners_up if search else {},
        taps=outcome.slots,
        changes=search.changes if search else (),
        settings=RecoverSettings(
            budget=clock.seconds,
            device=device,
            dtype=dtype,
            trace=str(runner.keep_trace()) if is_kept else None,
            search_prompts=len(search.searched.prompts) if search else 0,
            held_out_prompts=len(search.held_out.prompts) if search else 0,
            longest_text=search.length if search else read.longest_text,
            tap_tokens=read.tokens,
        ),
        versions=versions(),
        seconds=clock.elapsed,
        passes=search.passes if search else 0,
        only=None if search else "taps",
        answer=outcome.answer,
        target_passes=runner.passes,
        peak_memory=runner.peak_memory if search else {},
        planned_memory=runner.planned_memory if search else {},
        block_range=(sizes[0], sizes[-1]) if search and (sizes := search.block_range) else None,
        subject=subject_of(case, runner.trace.texts, search.best) if search else None,
        findings=(*notices, *outcome.findings()),
    )


def _write(config: dict[str, Any], output: Output | None) -> tuple[Path | None, list[Finding]]:
    """A failure must not cost the result, which the report holds too."""
    if not output:
        return None, []
    try:
        output.write_text(jsontext.dump_json(config))
    except ForgeError as failure:
        return None, [failure.finding]
    return output.path, output.findings


def _with_export(finding: Finding, steps: NextSteps) -> Finding:
    """Where no config does better, measuring again leads nowhere."""
    if finding.code not in ("gap-is-training", "given-config-kept"):
        return finding
    return replace(finding, fix=f"{finding.fix} To serve it as it is: `{steps.export('vllm')}`")


def _stopped(report: RecoverReport, clock: Budget) -> Finding:
    cause = "Interrupted" if clock.interrupted else f"The budget of {clock.seconds:g} s ran out"
    resume = ["--trace", shell_path(report.settings.trace)] if report.settings.trace else []
    resume += ["--config", shell_path(report.output), "--force"] if report.output else []
    fix = "Run it again" + ("" if clock.interrupted else " with a larger --budget")
    fix += f", going on from here with: {shlex.join(resume)}" if resume else "."
    if report.config:
        return warning("search-stopped", f"{cause}; this is the best config so far.", fix)
    message = f"{cause} before any config was seen to work, so none was written."
    return error("search-stopped", message, fix)
