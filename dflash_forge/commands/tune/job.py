"""The draft count to serve with, the speed to expect, and the memory that it takes."""

from __future__ import annotations

import os
from collections.abc import Sequence

from dflash_forge import __version__
from dflash_forge.commands.entries import open_entries
from dflash_forge.commands.inputs import require_target
from dflash_forge.commands.running import versions
from dflash_forge.commands.text_source import Conversations, Prompts, TextSource
from dflash_forge.commands.tune import choice
from dflash_forge.commands.tune.cost import StepCosts, read_timings
from dflash_forge.commands.tune.launch import serving_commands
from dflash_forge.commands.tune.memory import drafter_memory
from dflash_forge.commands.tune.report import TuneReport
from dflash_forge.core import files, hub
from dflash_forge.core.findings import ForgeError, warning
from dflash_forge.core.progress import Progress, silent
from dflash_forge.core.run_extra import require_run_extra
from dflash_forge.drafters.registry import dissect, require_supported
from dflash_forge.engines.registry import parse_engine
from dflash_forge.export.parallel import require_parallel_size
from dflash_forge.measure.breakdown import by_depth
from dflash_forge.measure.prompts import BUILT_IN_PROMPTS

USUAL_CONTEXT = 32_768
MOST_CONCURRENCY = 512
# Without these nothing can be measured, but the headers still tell the memory.
_CANNOT_MEASURE = ("run-extra-missing", "target-weights-missing", *hub.ACCESS_FAILURES)


def tune(
    drafter: files.PathLike = ".",
    target: files.PathLike | None = None,
    *,
    config: files.PathLike | None = None,
    server: str | None = None,
    concurrency: int = 1,
    timings: Sequence[files.PathLike] | None = None,
    time_here: bool = False,
    context: int | None = None,
    tensor_parallel: int = 1,
    engine: str | None = None,
    memory_only: bool = False,
    prompts: Prompts | None = None,
    text: Conversations | None = None,
    trace: files.PathLike | None = None,
    max_new_tokens: int | None = None,
    thinking: bool = False,
    temperature: float = 0.0,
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
    `time_here`. `server` also writes the replies, unless `text` or `trace` holds them.
    """
    _check_options(server, concurrency, bool(timings), time_here, context)
    source = TextSource.parse(
        prompts=prompts, text=text, server=None if text or trace else server, trace=trace,
        max_new_tokens=max_new_tokens, thinking=thinking, temperature=temperature, top_p=top_p,
        top_k=top_k, seed=seed,
    )  # fmt: skip
    timed = [each for path in timings or () for each in read_timings(files.as_path(path))]
    release = parse_engine(engine or "vllm")
    (entry,) = open_entries([drafter], progress, config, headers_only=memory_only)
    facts = require_target(target, entry.config)
    ready = entry.for_target(facts, progress)
    require_supported(dissect(ready.checkpoint), entry.name)
    require_parallel_size(tensor_parallel, ready.spec, facts)
    findings, replays, passes = [*facts.findings, *ready.findings], {}, 0

    if server and not memory_only:
        from dflash_forge.commands.tune.server_timing import time_server

        timing, name = time_server(
            server, source.prompts or BUILT_IN_PROMPTS, concurrency, thinking, progress
        )
        timed, release = [*timed, timing], parse_engine(engine or name)
    StepCosts(timed)  # refuses timings that do not go together, before minutes of measuring
    try:
        if not memory_only:
            require_run_extra()
            progress("Starting torch", 0, 1)
            from dflash_forge.commands.tune.run import measure
            from dflash_forge.targets.devices import Request

            request = Request.parse(gpus=gpus, device=device, dtype=dtype, max_memory=max_memory)
            measured = measure(
                ready,
                facts,
                source,
                request,
                time_here=time_here,
                raw_last_tap=raw_last_tap,
                progress=progress,
            )
            replays, passes, timed = (
                measured.replays,
                measured.target_passes,
                timed + measured.timings,
            )
            findings += measured.findings
    except ForgeError as failure:
        if failure.finding.code not in _CANNOT_MEASURE:
            raise
        message = f"Nothing was measured, so only memory is given. {failure.finding.message}"
        findings.append(warning("acceptance-not-measured", message, failure.finding.fix))

    costs = StepCosts(timed)
    counts = choice.counts_of(replays, costs)
    best, whole = choice.recommended(counts, costs), ready.spec.drafts_per_step
    kinds = counts[0].by_kind if best is not None else {}
    context = context or min(facts.max_position_embeddings or USUAL_CONTEXT, USUAL_CONTEXT)
    memory = drafter_memory(
        ready.checkpoint,
        ready.spec,
        facts,
        context=context,
        tensor_parallel=tensor_parallel,
        drafts=best or whole,
    )
    export = command = None
    if best != 0:
        export, command = serving_commands(
            release, entry, ready, facts, best or whole, tensor_parallel
        )
    return TuneReport(
        drafter=os.fspath(drafter),
        target=facts.name,
        counts=counts,
        by_depth=by_depth(replays.get(whole, ()), whole),
        recommended_drafts=best,
        recommended_by_kind={kind: choice.recommended(counts, costs, kind) or 0 for kind in kinds},
        timings=tuple(timed),
        memory=memory,
        engine=release.engine.name,
        export_command=export,
        command=command,
        target_passes=passes,
        versions=versions() if replays else {"dflash-forge": __version__},
        findings=(*findings, *(choice.remarks(counts, costs, best) if counts else ())),
    )


def _check_options(
    server: str | None, concurrency: int, has_timings: bool, time_here: bool, context: int | None
) -> None:
    for holds, message, fix in (
        (
            0 < concurrency <= MOST_CONCURRENCY,
            f"Cannot use --concurrency {concurrency}.",
            f"Give 1 to {MOST_CONCURRENCY}.",
        ),
        (
            server or concurrency == 1,
            "--concurrency is the load under which a server is timed.",
            "Add --server.",
        ),
        (
            not (time_here and (server or has_timings)),
            "Timings from here and from a server cannot be mixed.",
            "Leave out --time-here.",
        ),
        (
            context is None or context > 0,
            f"Cannot use --context {context}.",
            "Give a number of tokens.",
        ),
    ):
        if not holds:
            raise ForgeError("option-invalid", message, fix)
