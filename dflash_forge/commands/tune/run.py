"""The part of tune that needs torch: acceptance at every count, and timing on this machine."""

from __future__ import annotations

from dataclasses import dataclass

from dflash_forge.commands.replaying import Replayer
from dflash_forge.commands.runnable import Runnable
from dflash_forge.commands.text_source import TextSource
from dflash_forge.commands.tracing import Tracer
from dflash_forge.commands.tune.cost import Timing
from dflash_forge.core.findings import Finding, ForgeError, info
from dflash_forge.core.progress import Progress
from dflash_forge.measure.breakdown import Replayed
from dflash_forge.measure.step_timing import step_seconds
from dflash_forge.targets.devices import Request, out_of_memory_advice
from dflash_forge.targets.facts import TargetFacts
from dflash_forge.targets.model import loaded_target
from dflash_forge.targets.target_files import TargetFiles, place


@dataclass(frozen=True)
class Measured:
    replays: dict[int, list[Replayed]]  # by draft count
    timings: list[Timing]
    target_passes: int
    findings: list[Finding]


def measure(
    drafter: Runnable,
    target: TargetFacts,
    source: TextSource,
    request: Request,
    *,
    time_here: bool,
    raw_last_tap: bool,
    progress: Progress,
) -> Measured:
    with out_of_memory_advice():
        placement = place(request, target, [drafter.checkpoint]) if time_here else None
        if placement and (placement.offloads or placement.packed):
            message = f"{target.name} does not fit here in full, so timing it would mean nothing."
            raise ForgeError(
                "option-invalid", message, "Use --server or --timings, not --time-here."
            )
        files = TargetFiles.fetch(target, progress)
        tracer = Tracer(source, files, request, progress)
        replayer, spec, replays = Replayer(tracer, [drafter], raw_last_tap), drafter.spec, {}
        with replayer.tracing(None):
            whole = replayer.load(drafter)
            # An engine shortens the block itself, which changes what each draft attends to.
            anchor_slots = spec.block_size - spec.drafts_per_step
            counts = range(1, spec.drafts_per_step + 1)
            models = {
                n: whole.with_config(spec.replace(block_size=n + anchor_slots)) for n in counts
            }
            for count, model in models.items():
                progress("Replaying each count", count - 1, len(models))
                replays[count] = replayer.chains(model, drafter)
        findings = [*replayer.findings, *replayer.drafter_findings()]
        if placement is None:
            return Measured(replays, [], tracer.passes, findings)
        with loaded_target(files, placement, progress) as loaded:
            width, text = (
                len(spec.target_layer_ids) * target.hidden_size,
                replayer.trace.rollouts[0].tokens,
            )
            seconds = step_seconds(loaded, models, width, text, progress)
            passes = tracer.passes + loaded.passes
    where = f"transformers on {placement.description}"
    message = f"Steps were timed with {where}. An engine's costs differ, most of all under load."
    findings.append(info("timed-here", message, "Use --server or --timings for the engine's own."))
    return Measured(
        replays, [Timing(n, each, 1, where) for n, each in seconds.items()], passes, findings
    )
