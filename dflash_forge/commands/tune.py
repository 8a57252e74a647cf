"""`tune`: the draft count to serve with, the speed to expect, and the memory that it takes."""

from __future__ import annotations

import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from dflash_forge import __version__
from dflash_forge.checkpoint.memory import Source, several
from dflash_forge.commands.report import Report
from dflash_forge.core import files, hub
from dflash_forge.core.advice import flag_words, forge_command, free_folder, shell_path
from dflash_forge.core.extra import require_run_extra, versions
from dflash_forge.core.findings import Finding, ForgeError, info, warning
from dflash_forge.core.options import called_with, cannot_use, flag_of
from dflash_forge.core.progress import Progress, silent, standing_at
from dflash_forge.drafters.drafter import CONFIG_NAME
from dflash_forge.drafters.memory import Memory, drafter_memory
from dflash_forge.drafters.reading import Reading
from dflash_forge.drafters.registry import dissect, require_supported
from dflash_forge.engines.client import Client
from dflash_forge.engines.release import Release
from dflash_forge.engines.serving import Schedule, require_parallel_size
from dflash_forge.exports.plan import Plan
from dflash_forge.measure.prompt_files import Conversations, Prompts
from dflash_forge.measure.prompts import Prompt
from dflash_forge.measure.reports import MeasuredServer, ProbeSettings, Subject
from dflash_forge.measure.score import Depth, Score, TextPart
from dflash_forge.measure.texts import TextOptions
from dflash_forge.rules.case import Case
from dflash_forge.rules.check import remarks
from dflash_forge.rules.replies import degenerate_replies, slow_parts
from dflash_forge.rules.subject import subject_of
from dflash_forge.search.draft_count import (
    MOST_CONCURRENCY,
    DraftCount,
    Load,
    loads_of,
    on_the_choice,
    schedule_of,
)
from dflash_forge.search.timings import TRANSFORMERS, Timing, Timings

if TYPE_CHECKING:
    from dflash_forge.measure.runner import Runner

USUAL_CONTEXT = 32_768
# Without these nothing can be measured, but the headers still tell the memory.
_CANNOT_MEASURE = ("run-extra-missing", "target-weights-missing", *hub.ACCESS_FAILURES)
_ASKING = ("suite", "limit", "seed", "thinking", "reasoning_effort", "prompts", "text")


@dataclass(frozen=True)
class TuneReport(Report):
    format: str = field(default="dflash-forge-tune", init=False)
    version: int = field(default=1, init=False)
    drafter: str
    target: str
    counts: tuple[DraftCount, ...]  # empty if acceptance was not measured
    by_depth: tuple[Depth, ...]  # with the whole block
    recommended_drafts: int | None  # 0 is "do not speculate"; None without timings at two counts
    recommended_by_kind: dict[str, int]
    timings: tuple[Timing, ...]
    memory: Memory
    engine: str
    export_command: str | None  # None if the answer is not to speculate, or with `time_only`
    command: str | None  # the launch line, for the folder that the export writes
    target_passes: int
    versions: dict[str, str]
    subject: Subject | None = None  # its server is the one that was timed
    concurrency: int = 1  # the load that `counts` and the recommendations are for
    loads: tuple[Load, ...] = ()  # each that was timed
    schedule: Schedule = ()  # as in the launch line; empty if that has one count
    breakdown: tuple[TextPart, ...] = ()  # the whole block's steps, split in several ways
    timed_prompts: tuple[Prompt, ...] = ()  # sent to the next server too; empty if built in
    load_prompts: tuple[Prompt, ...] = ()  # with them, to fill a larger batch


def tune(
    drafter: Source = ".",
    target: files.PathLike | None = None,
    *,
    config: Source | None = None,
    server: str | None = None,
    concurrency: int | str | Sequence[int] = 1,
    timings: Sequence[files.PathLike] | None = None,
    time_here: bool = False,
    context: int | None = None,
    tensor_parallel: int = 1,
    engine: str | None = None,
    memory_only: bool = False,
    time_only: bool = False,
    prompts: Prompts | None = None,
    text: Conversations | None = None,
    trace: files.PathLike | None = None,
    max_new_tokens: int | None = None,
    suite: str | None = None,
    limit: int | None = None,
    by: str | None = None,
    thinking: bool | None = None,
    reasoning_effort: str | None = None,
    temperature: float | None = None,
    top_p: float = 1.0,
    top_k: int = 0,
    seed: int = 0,
    raw_last_tap: bool = False,
    gpus: str | Sequence[int] | None = None,
    device: str | None = None,
    dtype: str | None = None,
    max_memory: str | None = None,
    progress: Progress = silent,
) -> TuneReport:
    """Acceptance at every draft count, and the fastest count. Raises ForgeError on bad input.

    The cost of a step comes from `server`, from `timings` (reports of probe or tune), or from
    `time_here`. `server` also writes the replies, unless `text` or `trace` holds them. It is
    timed at each `concurrency`; with `time_only` that is all, and the report serves as timings.
    """
    given = dict(locals())
    concurrencies, timings = _concurrencies(concurrency), several(timings)
    if not server and (time_only or concurrencies != [1]):
        flag = "--time-only" if time_only else "--concurrency"
        raise ForgeError("option-invalid", f"{flag} is for timing a server.", "Add --server.")
    if time_here and (server or timings):
        message = "Timings from here and from a server cannot be mixed."
        raise ForgeError("option-invalid", message, "Leave out --time-here.")
    if context is not None and context < 1:
        raise cannot_use(f"--context {context}", "Give 1 or more.")
    replays, writer = not (memory_only or time_only), None if text or trace else server
    # Here `context` sizes the memory, and asks for no ladder.
    options = called_with(TextOptions.parse, given, server=writer, context=None)

    client = (options.server or Client(server)) if server and (replays or time_only) else None
    (case,) = Case.open_each(
        [drafter],
        target,
        config=config,
        engine=engine,
        server=client,
        download=replays,
        progress=progress,
    )
    facts, reading = case.require_target(), case.reading(raw_last_tap)
    require_supported(dissect(reading.checkpoint), case.drafter.name)
    require_parallel_size(tensor_parallel, reading.config, facts)
    subject = subject_of(case, reading=reading)
    costed = Timings(case, subject)
    for path in timings:
        costed.read(files.as_path(path))
    if client:
        costed.time(client, case.server or client.identify(), options, concurrencies, progress)

    replayed = _replay(case, reading, options, given) if replays else _Replayed({})
    scores, timed = replayed.scores, [*costed.taken, *replayed.timings]
    # A release's faults are those that remain in the line that is printed.
    findings = [*remarks(replace(case, release=None)), *options.findings, *costed.findings]
    findings += replayed.findings

    whole = reading.config.drafts_per_step
    measured = next((x.server for x in timed if x.server), None)
    can_choose = scores and not scores[whole].is_void  # a loop is too easy to draft
    loads = loads_of(timed if can_choose else (), scores)
    main = next((x for x in loads if x.recommended is not None), None)
    main = main or next(iter(loads), None) or Load.of(1, (), scores)
    if can_choose:
        stored = () if measured == TRANSFORMERS else timings
        to_time = partial(_to_time, _again(case, client, stored, given), bool(client))
        findings += on_the_choice(loads or [main], to_time)

    best = main.recommended
    chosen = [each.best_drafts for each in loads if each.best_drafts is not None]
    drafts = max(chosen) if len(chosen) > 1 else whole if best is None else best
    context = context or min(facts.max_position_embeddings or USUAL_CONTEXT, USUAL_CONTEXT)
    release = _release(case.release, measured)
    case, served, engine = replace(case, release=release), _Serving(), release.engine.name
    if drafts and not time_only:
        served = _serving(case, drafts, tensor_parallel, schedule_of(loads))
    memory = drafter_memory(reading, facts, context, tensor_parallel, drafts or whole, engine)
    return TuneReport(
        drafter=case.drafter.name,
        target=facts.name,
        counts=main.counts,
        by_depth=scores[whole].by_depth if scores else (),
        breakdown=scores[whole].breakdown if scores else (),
        recommended_drafts=best,
        recommended_by_kind=main.recommended_by_kind,
        timings=tuple(timed),
        memory=memory,
        engine=engine,
        export_command=served.export,
        command=served.command,
        target_passes=replayed.passes,
        subject=replace(subject, server=measured, settings=replayed.settings),
        versions=versions() if scores else {"dflash-forge": __version__},
        findings=tuple(dict.fromkeys([*findings, *served.findings])),
        concurrency=main.concurrency,
        loads=tuple(loads),
        schedule=served.schedule,
        timed_prompts=tuple(costed.prompts),
        load_prompts=tuple(costed.load_prompts),
    )


class _Replayed(NamedTuple):
    scores: dict[int, Score]  # by draft count
    findings: Sequence[Finding] = ()
    timings: Sequence[Timing] = ()  # with `time_here`
    settings: ProbeSettings | None = None
    passes: int = 0


def _replay(case: Case, reading: Reading, options: TextOptions, given: dict[str, Any]) -> _Replayed:
    try:
        require_run_extra()
        case.progress("Starting torch", 0, 1)
        from dflash_forge.measure.runner import Runner
        from dflash_forge.targets.machine import PlacementOptions

        placement = called_with(PlacementOptions.parse, given)
        with Runner(case.require_target(), options, placement, case.progress) as runner:
            scores, timings = _measure(runner, reading, given["time_here"])
    except ForgeError as failure:
        if failure.finding.code not in _CANNOT_MEASURE:
            raise
        message = f"Nothing was measured, so only memory is given. {failure.finding.message}"
        return _Replayed({}, [warning("acceptance-not-measured", message, failure.finding.fix)])
    whole = scores[max(scores)]
    findings = [*runner.findings, *whole.findings, *degenerate_replies(whole), *slow_parts(whole)]
    return _Replayed(scores, findings, timings, ProbeSettings.of(runner.trace.texts), runner.passes)


def _measure(
    runner: Runner, reading: Reading, time_here: bool
) -> tuple[dict[int, Score], list[Timing]]:
    placement = runner.planner.live([reading.checkpoint]) if time_here else None
    if placement and (placement.offloads or placement.packed):
        name = runner.target.facts.name
        message = f"{name} does not fit here in full, so timing it would mean nothing."
        raise ForgeError("option-invalid", message, "Use --server or --timings, not --time-here.")
    runner.prepare([reading])
    # An engine shortens the block itself, which changes what each draft attends to.
    block, most = reading.config.block_size, reading.config.drafts_per_step
    readings = {n: reading.changed(block_size=block - most + n) for n in range(1, most + 1)}
    scores = {}
    for count, each in readings.items():
        shown = standing_at(runner.progress, "Replaying each count", count - 1, most)
        scores[count] = runner.score(each, progress=shown)
    scores[most] = runner.labelled(scores[most])
    if placement is None:
        return scores, []
    where = f"transformers on {placement.description}"
    message = f"Steps were timed with {where}. An engine's costs differ, most of all under load."
    fix = "Use --server or --timings for the engine's own."
    runner.findings.append(info("timed-here", message, fix))
    seconds = runner.step_seconds(readings, placement)
    return scores, [Timing(count, each, 1, where, TRANSFORMERS) for count, each in seconds.items()]


def _release(named: Release | None, timed: MeasuredServer | None) -> Release:
    """The one that was timed, unless the user named a release, or another engine."""
    if timed is None or timed == TRANSFORMERS:
        return named or Release.parse("vllm")
    is_overruled = named and (named.is_named or named.engine.name != timed.engine)
    return named if named and is_overruled else Release.of_server(timed.engine, timed.version)


class _Serving(NamedTuple):
    export: str | None = None  # writes a folder for the engine
    command: str | None = None  # then serves that folder
    schedule: Schedule = ()
    findings: Sequence[Finding] = ()


def _serving(case: Case, drafts: int, gpus: int, schedule: Schedule) -> _Serving:
    assert case.release
    folder, serving = free_folder("served").absolute(), case.release.engine.serving
    gpus = gpus if serving.shards else 1
    plan_with = partial(Plan, case, case.reading(), folder, drafts, gpus, None)
    steady = plan_with(())
    plan, findings = plan_with(schedule) if schedule and serving.schedule else steady, []
    old = {each.message for each in steady.findings}
    refusals = [x.message for x in plan.findings if x.severity == "error" and x.message not in old]
    if refusals or (schedule and not serving.schedule):
        cause = f"{case.release} cannot choose a DFlash drafter's count by the batch size."
        message = f"{' '.join(refusals) or cause} The line has {drafts} drafts at every load."
        fix = "Give `export --drafts` the count that is best at your usual load."
        plan, schedule, findings = steady, (), [warning("draft-schedule", message, fix)]
    elif schedule:
        message = (
            f"Under a schedule, vLLM's V2 model runner still drafts {drafts} tokens and "
            "verifies fewer, so a smaller count costs somewhat more than it did when timed."
        )
        findings = [info("draft-schedule", message)]
    faults = (x for x in plan.engine_findings() if x.severity != "info")
    findings += [replace(x, severity="warning") if x.severity == "error" else x for x in faults]
    ranges = ",".join("{}-{}:{}".format(*each) for each in schedule)
    flags = {"--for": case.release.option, "--tp": gpus > 1 and gpus, "--drafts": drafts}
    words = flag_words({**flags, "--schedule": ranges, "-o": folder})
    export = forge_command("export", *_naming(case), *words)
    return _Serving(export, shlex.join(plan.arguments), schedule, findings)


def _naming(case: Case) -> list[str]:
    """The words that give another command this drafter, its target and its config."""
    assert case.target and case.checkpoint
    words = [shell_path(case.checkpoint.source), "--target", case.target.name]
    config, folder = case.next_steps.config, case.checkpoint.folder
    if config and config != (folder and folder / CONFIG_NAME):
        words += ["--config", shell_path(config)]
    return words


def _again(
    case: Case, client: Client | None, stored: Sequence[files.PathLike], given: dict[str, Any]
) -> list[str]:
    """The words of a run that asks as this one did. Prompts that came as a list have no flag."""
    asked = {name: given[name] for name in _ASKING} | {"no_thinking": given["thinking"] is False}
    typed = {flag_of(k): x for k, x in asked.items() if isinstance(x, str | int | os.PathLike)}
    words = ["tune", *_naming(case), "--server", client.url if client else "URL"]
    words += flag_words(typed)
    return words + [word for path in stored for word in ("--timings", shell_path(path))]


def _to_time(words: Sequence[str], has_server: bool, how: str, *loads: int) -> str:
    flags = "--concurrency", ",".join(map(str, loads)), "--time-only", "--json"
    first = "Save this run's --json, then restart" if has_server else "Restart"
    command = forge_command(*words, *flags)
    return f"{first} the server {how}, save `{command}`, and add it as --timings."


def _concurrencies(given: int | str | Sequence[int]) -> list[int]:
    text = ",".join(map(str, given)) if isinstance(given, list | tuple | range) else str(given)
    parts = {part.strip() for part in text.split(",")}
    if not parts <= {str(each) for each in range(1, MOST_CONCURRENCY + 1)}:
        fix = f"Give 1 to {MOST_CONCURRENCY}, or several such loads, as in 1,8,32."
        raise cannot_use(f"--concurrency {text}", fix)
    return sorted(map(int, parts))
