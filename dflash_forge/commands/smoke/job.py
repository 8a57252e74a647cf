"""Real draft-verify decoding with the real target, and a verdict."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from dflash_forge.commands.smoke.report import SmokeReport
from dflash_forge.commands.text_source import Conversations, Prompts, TextSource
from dflash_forge.core import files
from dflash_forge.core.progress import Progress, silent
from dflash_forge.core.run_extra import require_run_extra
from dflash_forge.measure.minimum import below_minimum, check_minimum


def smoke(
    drafter: files.PathLike = ".",
    target: files.PathLike | None = None,
    *,
    config: files.PathLike | None = None,
    against: files.PathLike | None = None,
    prompts: Prompts | None = None,
    text: Conversations | None = None,
    server: str | None = None,
    max_new_tokens: int | None = None,
    temperature: float = 0.0,
    top_p: float = 1.0,
    top_k: int = 0,
    seed: int = 0,
    thinking: bool = False,
    raw_last_tap: bool = False,
    min_acceptance: float | None = None,
    trace: files.PathLike | None = None,
    save_trace: files.PathLike | None = None,
    force: bool = False,
    gpus: str | Sequence[int] | None = None,
    device: str | None = None,
    dtype: str | None = None,
    max_memory: str | None = None,
    progress: Progress = silent,
) -> SmokeReport:
    """Measure a drafter's acceptance. Needs the `run` extra; raises ForgeError on bad input.

    `target` defaults to the one that the config records. `prompts` is a file, or a list of texts.
    The replies come from `text` (conversations), `server` or `trace`, or else from the target.
    `against` is another config or drafter.
    """
    require_run_extra()
    check_minimum(min_acceptance)
    source = TextSource.parse(
        prompts=prompts,
        text=text,
        server=server,
        trace=trace,
        max_new_tokens=max_new_tokens,
        thinking=thinking,
        temperature=temperature,
        top_p=top_p,
        top_k=top_k,
        seed=seed,
    )
    if source.trace:
        source.refuse(save_trace=save_trace is not None)

    progress("Starting torch", 0, 1)
    from dflash_forge.targets.devices import Request, out_of_memory_advice

    request = Request.parse(gpus=gpus, device=device, dtype=dtype, max_memory=max_memory)

    from dflash_forge.commands.smoke.run import Run
    from dflash_forge.measure.trace import trace_output

    save = None if save_trace is None else trace_output(save_trace, force=force)
    with out_of_memory_advice():
        run = Run(drafter, target, config, against, raw_last_tap, progress)
        report = run.measure(source, request, save)
    too_low = below_minimum(report.drafter, report.acceptance_length, min_acceptance)
    return replace(report, findings=(*report.findings, *too_low))
