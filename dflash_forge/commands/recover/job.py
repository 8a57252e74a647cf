"""Finding, by measurement, the values that neither the shapes nor the target fix."""

from __future__ import annotations

import math
from collections.abc import Sequence

from dflash_forge.commands.recover.inputs import Inputs
from dflash_forge.commands.recover.report import RecoverReport
from dflash_forge.commands.text_source import Conversations, TextSource
from dflash_forge.core import files
from dflash_forge.core.findings import ForgeError
from dflash_forge.core.progress import Progress, silent
from dflash_forge.core.run_extra import require_run_extra
from dflash_forge.search.clock import Clock

NEW_TOKENS = 96


def recover(
    drafter: files.PathLike,
    target: files.PathLike | None = None,
    *,
    config: files.PathLike | None = None,
    only: str | None = None,
    prompts: files.PathLike | Sequence[str] | None = None,
    text: Conversations | None = None,
    server: str | None = None,
    max_new_tokens: int | None = None,
    budget: float | None = None,
    thinking: bool = False,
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
    source = TextSource.parse(
        prompts=prompts,
        text=text,
        server=server,
        trace=trace,
        max_new_tokens=max_new_tokens,
        thinking=thinking,
        default_new_tokens=NEW_TOKENS,
    )
    if trace is not None:
        source.refuse(save_trace=save_trace is not None)
    clock = Clock(budget)
    shown = clock.counting_down(progress)
    inputs = Inputs(drafter, target, config, shown)

    shown("Starting torch", 0, 1)
    from dflash_forge.targets.devices import Request, out_of_memory_advice

    request = Request.parse(gpus=gpus, device=device, dtype=dtype, max_memory=max_memory)

    from dflash_forge.commands.recover.only_taps import TapsRun
    from dflash_forge.commands.recover.run import FullRun
    from dflash_forge.measure.trace import trace_output
    from dflash_forge.targets.threads import spare_threads

    save = None if save_trace is None else trace_output(save_trace, force=force)
    writes = write or output is not None
    with out_of_memory_advice(), spare_threads() as threads:

        def step(stage: str, done: int, total: int) -> None:
            threads.adjust()
            shown(stage, done, total)

        if only:
            taps = TapsRun(inputs, clock, step)
            if writes and taps.initial:
                inputs.write_to(output, force=force)
            return taps.run(source, request)
        full = FullRun(inputs, clock, step)
        if writes:
            inputs.write_to(output, force=force)
        return full.run(source, request, save)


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
    raise ForgeError("option-invalid", f"Cannot use {what}.", fix)
