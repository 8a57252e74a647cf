"""A full recover: from its inputs, through the trace and the search, to its report."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dflash_forge.commands.recover import fields as recover_fields
from dflash_forge.commands.recover import findings as recover_findings
from dflash_forge.commands.recover.answer import config_or_training
from dflash_forge.commands.recover.inputs import Inputs
from dflash_forge.commands.recover.report import Change, RecoverReport, RecoverSettings
from dflash_forge.commands.recover.start import starting_point
from dflash_forge.commands.running import versions
from dflash_forge.commands.text_source import TextSource
from dflash_forge.commands.tracing import Tracer
from dflash_forge.core.progress import Progress
from dflash_forge.core.writing import Output, exit_on_termination
from dflash_forge.drafters.layers.widening import widened_products
from dflash_forge.drafters.loader import check_drafter, load_drafter
from dflash_forge.measure.trace import Trace, trace_output
from dflash_forge.search.clock import Clock
from dflash_forge.search.outcome import Outcome, search
from dflash_forge.search.sample import Effort, split
from dflash_forge.search.taps.bases import Bases, every_layer
from dflash_forge.search.taps.peaks import read_peaks
from dflash_forge.search.taps.slots import read_slots
from dflash_forge.search.tracing import StopsInTime, text_to_trace
from dflash_forge.targets.devices import Placement, Request, peak_memory
from dflash_forge.targets.quiet import quiet_transformers
from dflash_forge.targets.target_files import TargetFiles


class FullRun:
    def __init__(self, inputs: Inputs, clock: Clock, progress: Progress) -> None:
        self.inputs, self.clock, self.progress = inputs, clock, progress
        self.initial = starting_point(inputs.checkpoint, inputs.given, inputs.facts)
        inputs.findings += self.initial.findings
        # A drafter that cannot load should fail before the target is traced, not after.
        check_drafter(inputs.checkpoint, self.initial.start.candidate.spec)

    def run(self, source: TextSource, request: Request, save: Output | None) -> RecoverReport:
        inputs, clock = self.inputs, self.clock
        traced = text_to_trace(source, clock.budget)
        inputs.findings += recover_findings.on_prompts(source, traced)
        target = TargetFiles.fetch(inputs.facts, self.progress)
        tracer = Tracer(
            traced,
            target,
            request,
            self.progress,
            stops=lambda ids: StopsInTime(ids, clock, len(traced.prompts)),
            stored_dtype="float16" if request.dtype == "float16" else "bfloat16",
        )
        placement = tracer.placement_for([inputs.checkpoint])
        with self._trace(tracer, save) as trace:
            inputs.findings += dict.fromkeys([*placement.findings, *tracer.findings])
            outcome, tap_tokens = self._search(trace, target, placement)
        is_kept = save or source.trace or clock.interrupted
        settings = RecoverSettings(
            budget=clock.budget,
            device=placement.description,
            dtype=str(placement.drafter_dtype).removeprefix("torch."),
            trace=str(trace.path) if is_kept else None,
            search_prompts=len(outcome.searched.prompts),
            held_out_prompts=len(outcome.held_out.prompts),
            longest_text=outcome.length,
            tap_tokens=tap_tokens,
        )
        return self._report(outcome, settings, placement, tracer)

    @contextmanager
    def _trace(self, tracer: Tracer, save: Output | None) -> Iterator[Trace]:
        """After Ctrl-C even a temporary trace is kept, to go on from."""
        layers, folder = every_layer(self.inputs.facts.num_hidden_layers), None
        if not (save or tracer.saved):
            folder = Path(tempfile.mkdtemp(prefix="dflash-forge-"))
            save = trace_output(folder / "trace.safetensors")
        try:
            with (
                exit_on_termination(),
                self.clock.catching_interrupt(),
                tracer.trace(layers, save) as trace,
            ):
                yield trace
        except KeyboardInterrupt:
            if save and save.path.exists():
                self.clock.interrupted = True
                self.progress(f"The trace is kept in {save.path}", 1, 1)
            raise
        finally:
            if folder and not (self.clock.interrupted and save and save.path.exists()):
                shutil.rmtree(folder, ignore_errors=True)

    def _search(
        self, trace: Trace, target: TargetFiles, placement: Placement
    ) -> tuple[Outcome, int]:
        """With the number of tokens that the taps were read on."""
        checkpoint, start = self.inputs.checkpoint, self.initial.start
        home, dtype = placement.home, placement.drafter_dtype
        samples = split(trace, Effort.of(self.clock.budget, on_cpu=home.type == "cpu"))
        bases = Bases.of_trace(target, trace, self.progress)
        peaks = read_peaks(read_slots(checkpoint, target.facts), bases, self.progress)
        self.progress("Loading the drafter", 0, 1)
        # transformers logs remarks on rival RoPE settings, which are not the user's.
        with quiet_transformers(), widened_products(home, dtype):
            drafter = load_drafter(checkpoint, start.candidate.spec, target.vocabulary, home, dtype)
            outcome = search(
                drafter, trace, target.facts, start, peaks, samples, self.clock, self.progress
            )
        return outcome, bases.tokens

    def _report(
        self, outcome: Outcome, settings: RecoverSettings, placement: Placement, tracer: Tracer
    ) -> RecoverReport:
        inputs = self.inputs
        fields, config, output = {}, None, None
        if outcome.is_alive:
            fields = recover_fields.sourced_fields(self.initial.fields, outcome)
            inputs.findings += recover_findings.remarks(outcome, self.initial, inputs.facts)
            config, output = inputs.publish(outcome.best.spec, fields)
        elif outcome.is_complete:
            inputs.findings.append(recover_findings.dead(outcome, inputs.facts))
        if not outcome.is_complete:
            stopped = recover_findings.stopped(outcome, self.clock, settings.trace, output)
            inputs.findings.append(stopped)
        return RecoverReport(
            drafter=inputs.name,
            target=inputs.facts.name,
            complete=outcome.is_complete,
            config=config,
            fields=fields,
            output=output,
            last_tap=outcome.last_tap,
            acceptance=outcome.acceptance,
            start=self.initial.origin,
            start_acceptance=outcome.start_acceptance,
            gain=outcome.gain,
            runners_up=recover_fields.runners_up(outcome, fields),
            taps=recover_fields.slots(outcome) if outcome.is_alive else (),
            changes=self._changes(outcome),
            settings=settings,
            versions=versions(),
            seconds=self.clock.elapsed,
            passes=outcome.passes,
            answer=config_or_training(outcome, self.initial, inputs.facts),
            target_passes=tracer.passes,
            peak_memory=peak_memory(placement),
            planned_memory=tracer.planned_memory(placement),
            findings=tuple(inputs.findings),
        )

    def _changes(self, outcome: Outcome) -> tuple[Change, ...]:
        given, found = self.initial.start.candidate, outcome.best
        return tuple(
            Change(
                {name: given.stated(name) for name in cost.fields},
                {name: found.stated(name) for name in cost.fields},
                cost.acceptance,
                cost.margin.nats,
                cost.is_clear,
            )
            for cost in outcome.costs
        )
