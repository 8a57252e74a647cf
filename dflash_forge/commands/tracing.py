"""From any source of text to the target's states on it, for every command that runs a model."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from dflash_forge.checkpoint.table import Checkpoint
from dflash_forge.commands.replies import ServerTexts, known_texts
from dflash_forge.commands.text_source import TextSource
from dflash_forge.core.findings import Finding, ForgeError, info
from dflash_forge.core.progress import Progress, announce
from dflash_forge.core.writing import Output, exit_on_termination
from dflash_forge.measure.estimate import Estimate
from dflash_forge.measure.greedy import Choosing
from dflash_forge.measure.recording import Layout, Recording, recording
from dflash_forge.measure.rollouts import Authorship, Rollout
from dflash_forge.measure.target_run import TargetRun
from dflash_forge.measure.trace import Trace, TraceInfo, open_trace, trace_output
from dflash_forge.measure.written import TakeTexts
from dflash_forge.targets.chat import Chat
from dflash_forge.targets.devices import Placement, Request
from dflash_forge.targets.stream_plan import TargetSize
from dflash_forge.targets.target_files import TargetFiles, place


class Tracer:
    """Good for one `trace`, `record` or `stream`. Its attributes then tell how that went."""

    def __init__(
        self,
        source: TextSource,
        files: TargetFiles,
        request: Request,
        progress: Progress,
        *,
        stops: Callable[[Collection[int]], Collection[int]] = lambda ids: ids,
        stored_dtype: str | None = None,
    ) -> None:
        """`stops` may wrap the stop tokens, to end the target's replies early."""
        self.source, self.files, self.request, self.progress = source, files, request, progress
        self.stops, self.stored_dtype = stops, stored_dtype
        self.saved = open_trace(source.trace) if source.trace else None
        self.findings: list[Finding] = []
        self.passes = 0
        self.device: str | None = None  # where the target ran, if it did
        self.estimate: Estimate | None = None
        self._held: dict[str, int] = {}  # bytes by device, while the target wrote the replies
        self.authorship = Authorship("target", 1.0)

    @cached_property
    def chat(self) -> Chat:
        thinking = self.saved.info.thinking if self.saved else self.source.thinking
        return Chat(self.files, thinking=thinking)

    def placement_for(self, drafters: Sequence[Checkpoint]) -> Placement:
        """Where drafters replay the trace, and in what type."""
        request, notes = self.request, []
        try:
            placement = place(request, self.files.facts, drafters, target=False)
        except ForgeError as failure:
            # A GPU that is too full for a drafter may still have room for one layer of the target.
            if failure.finding.code != "gpu-memory-short" or self.saved:
                raise
            request = replace(request, gpus=None, device="cpu")
            placement = place(request, self.files.facts, drafters, target=False)
            notes.append(info("gpus-full", "The drafter does not fit there, so it ran on the CPU."))
        is_widened = placement.home.type == "cpu" and not request.dtype
        if is_widened and not TargetSize.of(self.files.weights).is_small:
            request = replace(request, dtype="bfloat16")  # the head alone is 5 GB in float32
            placement = place(request, self.files.facts, drafters, target=False)
        return replace(placement, findings=(*placement.findings, *notes))

    def planned_memory(self, replay: Placement) -> dict[str, int]:
        """The target is freed before the replay, so on each device the larger plan counts."""
        plans = self._held, replay.planned
        return {at: max(plan.get(at, 0) for plan in plans) for at in self._held | replay.planned}

    @contextmanager
    def trace(self, layers: Sequence[int], save: Output | None = None) -> Iterator[Trace]:
        """The saved trace, or a new one. Unless it is to be saved, that lasts for the block."""
        if self.saved:
            yield self._checked(self.saved, layers)
        elif save:
            yield self.record(layers, save)
        else:
            with (
                exit_on_termination(),
                tempfile.TemporaryDirectory(prefix="dflash-forge-") as folder,
            ):
                yield self.record(layers, trace_output(Path(folder, "trace.safetensors")))

    def record(self, layers: Sequence[int], output: Output) -> Trace:
        source, run = self.source, self._run
        info = TraceInfo(
            self.files.facts.name,
            self.files.fingerprint,
            tuple(layers),
            source.prompts,
            source.new_tokens,
            source.thinking,
            source.kind,
            source.sampling,
        )
        layout = Layout(info, self.files.facts.hidden_size, run.kept_dtype(self.stored_dtype))
        self._announce(run.estimate(layout.size(sum(text.capacity for text in run.texts))))
        with recording(output, layout, run.texts) as started:
            if source.kind == "target":
                run.answer(self._choosing, started)
            else:
                run.reader.record(self._written(started), started)
        trace = open_trace(output.path)
        self.findings += output.findings
        self._finish(trace.rollouts)
        return trace

    def stream(self, layers: Sequence[int], take: TakeTexts) -> Sequence[Rollout]:
        """Hand `take` each layer's states of the texts, and write nothing."""
        if self.saved:
            trace = self._checked(self.saved, layers)
            for layer in layers:
                states = [trace.hidden(index, layer) for index in range(len(trace.rollouts))]
                take(layer, trace.rollouts, states)
            return trace.rollouts
        run = self._run
        self._announce(run.estimate(0, read_again=run.generates))
        texts = run.answer(self._choosing) if run.generates else self._written()
        judged = run.reader.read(texts, layers, take)
        self._finish(judged)
        return judged

    @property
    def _choosing(self) -> Choosing:
        return Choosing(self.stops(self.chat.stop_ids), self.source.sampling)

    @cached_property
    def _run(self) -> TargetRun:
        texts = known_texts(self.source, self.chat)
        if self.source.server:
            self.source.server.connect(self.files.facts.name)
        generates = self.source.kind == "target"
        return TargetRun(self.files, self.request, self.chat, texts, generates, self.progress)

    def _written(self, started: Recording | None = None) -> Sequence[Rollout]:
        """A server is not asked again for the replies that an interrupted run has noted."""
        if not self.source.server:
            return self._run.texts
        server = ServerTexts(self.source, self.chat, self.progress)
        texts = started.noted_texts() if started else []
        for index in range(len(texts), len(self._run.texts)):
            texts.append(server.answer(index, self._run.texts[index]))
            if started:
                started.note_texts(texts)
        self.findings += server.findings
        return texts

    def _announce(self, estimate: Estimate) -> None:
        self.estimate, self.device = estimate, self._run.device
        self._held = self._run.held.planned if self._run.held else {}
        announce(self.progress, f"On {self.device}, {estimate.sentence}")

    def _checked(self, trace: Trace, layers: Sequence[int]) -> Trace:
        trace.require_target(self.files)
        trace.require_layers(layers)
        self.authorship = trace.authorship
        self.findings += self.authorship.findings
        return trace

    def _finish(self, texts: Sequence[Rollout]) -> None:
        self.passes = self._run.passes
        self.authorship = Authorship.of(self.source.kind, self.source.sampling, texts)
        self.findings += [*self.chat.findings, *self._run.findings, *self.authorship.findings]
