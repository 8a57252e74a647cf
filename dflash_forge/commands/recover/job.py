"""Finding, by measurement, the values that neither the shapes nor the target fix."""

from __future__ import annotations

import math
from collections.abc import Sequence

from dflash_forge.acceptance.prompts import prompts_from
from dflash_forge.commands.recover.report import RecoverReport
from dflash_forge.commands.recover.search.clock import Clock
from dflash_forge.commands.running import refuse_beside_trace
from dflash_forge.findings import ForgeError
from dflash_forge.io import files
from dflash_forge.progress import Progress, silent
from dflash_forge.runtime.extra import require_run_extra


def recover(
    drafter: files.PathLike,
    target: files.PathLike | None = None,
    *,
    config: files.PathLike | None = None,
    prompts: files.PathLike | Sequence[str] | None = None,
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
    the first Ctrl-C, the best config so far is returned.
    """
    require_run_extra()
    if budget is not None and not 0 < budget < math.inf:
        raise ForgeError(
            "option-invalid", f"Cannot use --budget {budget}.", "Give seconds above 0."
        )
    if trace is not None:
        refuse_beside_trace(
            prompts=prompts is not None, thinking=thinking, save_trace=save_trace is not None
        )
    clock = Clock(budget)
    own = () if prompts is None else prompts_from(prompts)

    progress("Starting torch", 0, 1)
    from dflash_forge.runtime.devices import Request, out_of_memory_advice

    request = Request.parse(gpus=gpus, device=device, dtype=dtype, max_memory=max_memory)

    from dflash_forge.commands.recover.run import Run
    from dflash_forge.runtime.trace import trace_output

    save = None if save_trace is None else trace_output(save_trace, force=force)
    with out_of_memory_advice():
        run = Run(drafter, target, config, clock, progress)
        if write or output is not None:
            run.write_to(output, force=force)
        if trace is not None:
            return run.from_trace(request, files.as_path(trace))
        return run.from_target(request, own, thinking, save)
