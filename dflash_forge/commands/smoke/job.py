"""Real draft-verify decoding with the real target, and a verdict."""

from __future__ import annotations

import math
from collections.abc import Sequence

from dflash_forge.commands.smoke.report import SmokeReport
from dflash_forge.commands.text_source import NEW_TOKENS, Conversations, Prompts, TextSource
from dflash_forge.findings import ForgeError
from dflash_forge.io import files
from dflash_forge.progress import Progress, silent
from dflash_forge.runtime.extra import require_run_extra

__all__ = ["NEW_TOKENS", "smoke"]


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
    _check_sampling(temperature, top_p, top_k, seed)
    source = TextSource.parse(
        prompts=prompts,
        text=text,
        server=server,
        trace=trace,
        max_new_tokens=max_new_tokens,
        thinking=thinking,
    )
    if source.kind != "target":
        source.refuse(temperature=temperature > 0, save_trace=bool(source.trace and save_trace))

    progress("Starting torch", 0, 1)
    from dflash_forge.runtime.devices import Request, out_of_memory_advice

    request = Request.parse(gpus=gpus, device=device, dtype=dtype, max_memory=max_memory)

    from dflash_forge.commands.smoke.run import Run
    from dflash_forge.runtime.sampling import Sampling
    from dflash_forge.runtime.trace import trace_output

    save = None if save_trace is None else trace_output(save_trace, force=force)
    with out_of_memory_advice():
        run = Run(drafter, target, config, against, raw_last_tap, progress)
        return run.measure(source, request, Sampling(temperature, top_p, top_k, seed), save)


def _check_sampling(temperature: float, top_p: float, top_k: int, seed: int) -> None:
    for option, value, holds, wanted in (
        ("--temperature", temperature, 0 <= temperature < math.inf, "0 (greedy) or more"),
        ("--top-p", top_p, 0 < top_p <= 1, "more than 0, up to 1"),
        ("--top-k", top_k, top_k >= 0, "0 (off) or more"),
        ("--seed", seed, 0 <= seed < 2**63, "0 or more, below 2**63"),
    ):
        if not holds:
            raise ForgeError("option-invalid", f"Cannot use {option} {value}.", f"Give {wanted}.")
