"""Recording the target's hidden states, with no drafter."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from dflash_forge.commands.inputs import require_target
from dflash_forge.commands.text_source import Conversations, Prompts, TextSource
from dflash_forge.commands.trace.report import TraceReport
from dflash_forge.core import files
from dflash_forge.core.findings import ForgeError
from dflash_forge.core.progress import Progress, silent
from dflash_forge.core.run_extra import require_run_extra


def trace(
    target: files.PathLike,
    output: files.PathLike,
    *,
    prompts: Prompts | None = None,
    text: Conversations | None = None,
    server: str | None = None,
    states: files.PathLike | None = None,
    layers: str | Sequence[int] | None = None,
    max_new_tokens: int | None = None,
    thinking: bool = False,
    temperature: float = 0.0,
    top_p: float = 1.0,
    top_k: int = 0,
    seed: int = 0,
    force: bool = False,
    gpus: str | Sequence[int] | None = None,
    device: str | None = None,
    dtype: str | None = None,
    max_memory: str | None = None,
    progress: Progress = silent,
) -> TraceReport:
    """Record a trace for other commands. Needs the `run` extra; raises ForgeError on bad input.

    The replies come from `text`, from `server`, or else from the target. With `states`, a folder,
    vLLM computes the states. `layers` defaults to all. An interrupted call resumes when repeated.
    """
    require_run_extra()
    # With --states the server runs the target on text that is already written, too.
    reads = server if states is not None and text is not None else None
    source = TextSource.parse(
        prompts=prompts,
        text=text,
        server=None if reads else server,
        max_new_tokens=max_new_tokens,
        thinking=thinking,
        temperature=temperature,
        top_p=top_p,
        top_k=top_k,
        seed=seed,
    )
    facts = require_target(target, None)
    chosen = None if layers is None else _parse_layers(layers, facts.num_hidden_layers)

    progress("Starting torch", 0, 1)
    from dflash_forge.targets.devices import Request, out_of_memory_advice, parse_gpus

    ours = gpus if states is None else None
    request = Request.parse(gpus=ours, device=device, dtype=dtype, max_memory=max_memory)
    if states is not None and gpus is not None:
        request = replace(request, gpus=parse_gpus(gpus))  # vLLM's: this torch need not see them

    from dflash_forge.commands.trace.run import Run
    from dflash_forge.measure.trace import trace_output

    save = trace_output(output, force=force)
    save.require_writable()
    with out_of_memory_advice():
        run = Run(facts, source, chosen, save, request, progress)
        if states is None:
            return run.on_target()
        return run.through_vllm(files.as_path(states), server)


def _parse_layers(layers: str | Sequence[int], depth: int) -> tuple[int, ...]:
    """As a config lists them, too: [1, 16, 31]."""
    given = layers if isinstance(layers, str) else ",".join(map(str, layers))
    words = given.strip("[] ").replace(",", " ").split()
    if not words or not all(re.fullmatch("[0-9]{1,6}", w) and int(w) < depth for w in words):
        raise ForgeError(
            "option-invalid",
            f"Cannot use --layers {given!r}.",
            f"Give layers from 0 to {depth - 1} with commas between, as in target_layer_ids.",
        )
    return tuple(sorted(set(map(int, words))))
