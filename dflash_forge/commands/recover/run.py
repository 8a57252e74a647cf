"""The part of recover that needs torch: from its inputs, through the search, to its report."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from dflash_forge.acceptance.prompts import Prompt
from dflash_forge.commands.inputs import CONFIG_NAME, find_config, require_config, require_target
from dflash_forge.commands.new_config import (
    build_config,
    config_output,
    config_path,
    loading_advice,
)
from dflash_forge.commands.recover import fields as recover_fields
from dflash_forge.commands.recover import findings as recover_findings
from dflash_forge.commands.recover.report import Change, RecoverReport, RecoverSettings
from dflash_forge.commands.recover.search.clock import Clock
from dflash_forge.commands.recover.search.outcome import Outcome, search
from dflash_forge.commands.recover.search.sample import Effort
from dflash_forge.commands.recover.search.tracing import (
    every_layer,
    prompts_to_trace,
    record_every_layer,
)
from dflash_forge.commands.recover.start import starting_point
from dflash_forge.commands.running import open_local, versions
from dflash_forge.findings import ForgeError
from dflash_forge.io import files, hub, jsontext
from dflash_forge.io.writing import Output
from dflash_forge.progress import Progress
from dflash_forge.runtime.chat import Chat
from dflash_forge.runtime.devices import Placement, Request
from dflash_forge.runtime.quiet import quiet_transformers
from dflash_forge.runtime.target_files import TargetFiles, place
from dflash_forge.runtime.trace import Trace, open_trace, trace_output
from dflash_forge.runtime.weights import check_drafter, load_drafter

BESIDE_A_CONFIG = "config.recovered.json"


class Run:
    def __init__(
        self,
        drafter: files.PathLike,
        target: files.PathLike | None,
        config: files.PathLike | None,
        clock: Clock,
        progress: Progress,
    ) -> None:
        self.name, self.clock, self.progress = os.fspath(drafter), clock, progress
        file = None if config is None else require_config(config)
        self.checkpoint = open_local(drafter, progress)
        self.facts = require_target(target, file or (None if target else find_config(drafter)))
        self.initial = starting_point(self.checkpoint, file, self.facts)
        self.findings = [*self.facts.findings, *self.initial.findings]
        self.output: Output | None = None

    def write_to(self, output: files.PathLike | None, *, force: bool) -> None:
        """Checked now, so that minutes of search are not lost to an unwritable path."""
        if output is None and not isinstance(hub.locate(self.name), Path):
            path = Path(CONFIG_NAME)  # the weights are in the hub's cache, which is not ours
        else:
            path = config_path(output, self.checkpoint)
        if output is None and files.occupied(path):
            path = path.with_name(BESIDE_A_CONFIG)
        self.output = config_output(path, self.checkpoint, self.facts, force=force)
        self.output.require_writable()

    def from_trace(self, request: Request, path: Path) -> RecoverReport:
        trace = open_trace(path)
        placement, target, effort = self._prepare(request, with_target=False)
        trace.require_target(target)
        trace.require_layers(every_layer(self.facts.num_hidden_layers))
        return self._search(trace, target, placement, effort, is_kept=True)

    def from_target(
        self,
        request: Request,
        own: Sequence[Prompt],
        thinking: bool,
        save: Output | None,
    ) -> RecoverReport:
        placement, target, effort = self._prepare(request, with_target=True)
        # A drafter that cannot load should fail before the target is traced, not after.
        check_drafter(self.checkpoint, self.initial.start.candidate.spec)
        chat = Chat(target, thinking=thinking)
        prompts = prompts_to_trace(own, effort.prompts)
        self.findings += [*chat.findings, *recover_findings.on_prompts(own, prompts)]
        with self._trace_output(save) as output:
            trace = record_every_layer(
                target,
                placement,
                chat,
                prompts,
                output,
                clock=self.clock,
                progress=self.progress,
            )
            self.findings += output.findings
            return self._search(trace, target, placement, effort, is_kept=save is not None)

    def _prepare(
        self, request: Request, *, with_target: bool
    ) -> tuple[Placement, TargetFiles, Effort]:
        placement = place(request, self.facts, [self.checkpoint], target=with_target)
        self.progress(f"Running on {placement.description}", 0, 1)
        self.findings += placement.findings
        effort = Effort.of(self.clock.budget, on_cpu=placement.home.type == "cpu")
        return placement, TargetFiles.fetch(self.facts, self.progress), effort

    @contextmanager
    def _trace_output(self, save: Output | None) -> Iterator[Output]:
        if save:
            yield save
            return
        path = Path(tempfile.mkdtemp(prefix="dflash-forge-"), "trace.safetensors")
        try:
            yield trace_output(path)
        except KeyboardInterrupt:
            if path.exists():
                self.clock.interrupted = True
                self.progress(f"The trace is kept in {path}", 1, 1)
            raise
        finally:
            if not (self.clock.interrupted and path.exists()):
                shutil.rmtree(path.parent, ignore_errors=True)

    def _search(
        self,
        trace: Trace,
        target: TargetFiles,
        placement: Placement,
        effort: Effort,
        *,
        is_kept: bool,
    ) -> RecoverReport:
        start = self.initial.start
        # transformers logs remarks on rival RoPE settings, which are not the user's.
        with self.clock.catching_interrupt(), quiet_transformers():
            self.progress("Loading the drafter", 0, 1)
            drafter = load_drafter(
                self.checkpoint,
                start.candidate.spec,
                target.vocabulary,
                placement.home,
                placement.dtype,
            )
            outcome = search(drafter, trace, self.facts, start, effort, self.clock, self.progress)
        settings = RecoverSettings(
            budget=self.clock.budget,
            device=placement.description,
            dtype=str(placement.dtype).removeprefix("torch."),
            trace=str(trace.path) if is_kept or self.clock.interrupted else None,
            search_prompts=len(outcome.searched.prompts),
            held_out_prompts=len(outcome.held_out.prompts),
            longest_text=outcome.length,
        )
        return self._report(outcome, settings)

    def _report(self, outcome: Outcome, settings: RecoverSettings) -> RecoverReport:
        fields, config, output = {}, None, None
        if outcome.is_alive:
            fields = recover_fields.sourced_fields(self.initial.fields, outcome)
            config = build_config(
                outcome.best.spec.as_stated(), fields, self.checkpoint, self.facts
            )
            output = self._write(jsontext.dump_json(config))
            self.findings += recover_findings.remarks(outcome, self.initial, self.facts)
            self.findings += loading_advice(self.checkpoint, output)
        elif outcome.is_complete:
            self.findings.append(recover_findings.dead(outcome, self.name, self.facts))
        if not outcome.is_complete:
            self.findings.append(
                recover_findings.stopped(outcome, self.clock, settings.trace, output)
            )
        return RecoverReport(
            drafter=self.name,
            target=self.facts.name,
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
            findings=tuple(self.findings),
        )

    def _write(self, text: str) -> Path | None:
        """A failure here must not cost the result, which the report holds too."""
        if self.output is None:
            return None
        try:
            self.output.write_text(text)
        except ForgeError as failure:
            self.findings.append(failure.finding)
            return None
        self.findings += self.output.findings
        return self.output.path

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
