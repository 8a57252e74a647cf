"""`trace`: record the target's hidden states, with no drafter."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from dflash_forge.commands.report import Report
from dflash_forge.core import files
from dflash_forge.core.advice import forge_command, shell_path
from dflash_forge.core.extra import require_run_extra
from dflash_forge.core.findings import ForgeError, info
from dflash_forge.core.options import called_with, cannot_use
from dflash_forge.core.progress import Progress, silent
from dflash_forge.core.writing import Output
from dflash_forge.engines.client import Client
from dflash_forge.measure.prompt_files import Conversations, Prompts
from dflash_forge.measure.texts import Estimate, TextOptions, trace_output
from dflash_forge.targets.facts import NORMED
from dflash_forge.targets.load import load_target

if TYPE_CHECKING:
    from dflash_forge.measure.vllm_states import StatesFolder

VLLM_ADDRESS = "http://127.0.0.1:8000"  # where the printed launch line listens


@dataclass(frozen=True)
class TraceReport(Report):
    target: str
    output: str | None  # None while --states waits for vLLM's files
    source: str  # of the replies: "target", "server" or "text"
    layers: tuple[int, ...]  # zero-based; -1 is the last layer after the final norm
    conversations: int
    commands: tuple[str, ...]  # what to run next, in this order
    tokens: int = 0  # in prompts and replies
    reply_tokens: int = 0
    own_share: float | None = None  # of the reply tokens that are the target's greedy choice
    size: int = 0  # of the output, in bytes
    target_passes: int = 0
    device: str | None = None  # where the target ran; None if vLLM ran it
    estimate: Estimate | None = None  # as it was stated before the run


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
    suite: str | None = None,
    limit: int | None = None,
    by: str | None = None,
    context: int | None = None,
    thinking: bool | None = None,
    reasoning_effort: str | None = None,
    temperature: float | None = None,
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
    # With --states the server runs the target, on text that is already written too.
    options = called_with(TextOptions.parse, locals(), server=server if states is None else None)
    if text is not None and context is not None:
        fix = "Pass the same file as --prompts."
        raise cannot_use("--context with --text: a trace's replies have one writer", fix)
    if states is not None and server is not None:
        options = replace(options, server=Client(server))
    facts = load_target(target)
    depth = facts.num_hidden_layers
    chosen = None if layers is None else _parse_layers(layers, depth)
    progress("Starting torch", 0, 1)
    from dflash_forge.measure.tracer import Tracer
    from dflash_forge.measure.vllm_states import StatesFolder
    from dflash_forge.targets.machine import PlacementOptions, parse_gpus

    ours = gpus if states is None else None  # vLLM's need not be visible to this torch
    placement = PlacementOptions.parse(gpus=ours, device=device, dtype=dtype, max_memory=max_memory)
    save = trace_output(output, force=force)
    save.require_writable()
    with Tracer(facts, options, placement, progress) as tracer:
        ladder = tracer.ladder()
        tracer.options = replace(tracer.options, prompts=options.prompts + ladder)
        if states is None:
            raw = chosen or tuple(range(depth))
            recorded = tracer.record((*raw, NORMED) if depth - 1 in raw else raw, save)
        else:
            theirs = None if gpus is None else parse_gpus(gpus)
            folder = StatesFolder(files.as_path(states), tracer, chosen)
            if options.server:
                folder.request_missing(options.server)
            if folder.missing():
                return _awaiting(folder, save, theirs)
            recorded = folder.to_trace(save)
    return TraceReport(
        target=facts.name,
        output=str(recorded.path),
        source=recorded.texts.source,
        layers=recorded.layers,
        conversations=len(recorded.texts),
        commands=(),
        tokens=sum(len(text.tokens) for text in recorded.texts),
        reply_tokens=sum(len(text.reply) for text in recorded.texts),
        own_share=recorded.texts.own_share,
        size=recorded.path.stat().st_size,
        target_passes=tracer.passes,
        device=tracer.device,
        estimate=tracer.estimate,
        findings=(*facts.findings, *options.findings, *tracer.findings),
    )


def _awaiting(folder: StatesFolder, save: Output, gpus: Sequence[int] | None) -> TraceReport:
    """The commands that fill the folder."""
    missing, texts, target = folder.missing(), folder.manifest.texts, folder.facts.name
    words = ["trace", "--target", target, "--states", shell_path(folder.folder)]
    words += ["--server", VLLM_ADDRESS, "-o", shell_path(save.path)]
    again = forge_command(*words, *(["--force"] if save.force else []))
    if len(missing) < len(texts):
        raise ForgeError(
            "states-missing",
            f"{folder.folder} holds no states for {len(missing)} of {len(texts)} replies, "
            f'such as that to "{texts[missing[0]].prompt.label}".',
            f"With vLLM running as before, request them: {again}",
        )
    message = f"{folder.folder} holds its manifest, and no states yet, so no trace was written."
    fix = "Start vLLM with the first command. Once it is up, run the second."
    return TraceReport(
        target=target,
        output=None,
        source=texts.source,
        layers=folder.manifest.layers,
        conversations=len(texts),
        commands=(folder.launch_line(gpus), again),
        findings=(
            *folder.tracer.options.findings,
            info("states-awaited", message, fix),
        ),
    )


def _parse_layers(layers: str | Sequence[int], depth: int) -> tuple[int, ...]:
    """As a config lists them, too: [1, 16, 31]."""
    given = layers if isinstance(layers, str) else ",".join(map(str, layers))
    words = given.strip("[] ").replace(",", " ").split()
    if not words or not all(re.fullmatch("[0-9]{1,6}", w) and int(w) < depth for w in words):
        fix = f"Give layers from 0 to {depth - 1} with commas between, as in target_layer_ids."
        raise cannot_use(f"--layers {given!r}", fix)
    return tuple(sorted(set(map(int, words))))
