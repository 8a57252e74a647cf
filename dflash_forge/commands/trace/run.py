"""The part of trace that needs torch."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from dflash_forge.commands.text_source import TextSource
from dflash_forge.commands.trace.extraction import Extraction
from dflash_forge.commands.trace.report import TraceReport
from dflash_forge.commands.tracing import Tracer
from dflash_forge.core.advice import forge_command, shell_path
from dflash_forge.core.findings import Finding, ForgeError, info
from dflash_forge.core.progress import Progress
from dflash_forge.core.writing import Output
from dflash_forge.measure.trace import Trace
from dflash_forge.targets.devices import Request
from dflash_forge.targets.facts import TargetFacts
from dflash_forge.targets.model import NORMED
from dflash_forge.targets.target_files import TargetFiles

VLLM_ADDRESS = "http://127.0.0.1:8000"  # where the printed launch line listens


class Run:
    def __init__(
        self,
        facts: TargetFacts,
        source: TextSource,
        layers: tuple[int, ...] | None,
        output: Output,
        request: Request,
        progress: Progress,
    ) -> None:
        self.source, self.layers, self.output = source, layers, output
        self.request, self.progress = request, progress
        if source.server:
            source.server.connect(facts.name)  # a wrong address should not cost a download
        self.files = TargetFiles.fetch(facts, progress)

    def on_target(self) -> TraceReport:
        depth = self.files.facts.num_hidden_layers
        layers = self.layers or tuple(range(depth))
        if depth - 1 in layers:
            layers += (NORMED,)
        tracer = Tracer(self.source, self.files, self.request, self.progress)
        report = self._report(tracer.record(layers, self.output), tracer.findings)
        return replace(
            report, target_passes=tracer.passes, device=tracer.device, estimate=tracer.estimate
        )

    def through_vllm(self, folder: Path, server: str | None) -> TraceReport:
        extraction = Extraction(folder, self.files, self.source, self.layers, self.progress)
        if server is not None:
            extraction.request_missing(server)
        missing, manifest = extraction.missing(), extraction.manifest
        if not missing:
            trace = extraction.to_trace(self.output, self.request)
            findings = [*extraction.findings, *trace.authorship.findings]
            return self._report(trace, [*findings, *self.output.findings])
        again = ["trace", "--target", self.files.facts.name]
        again += ["--states", shell_path(folder), "--server", VLLM_ADDRESS]
        again += ["-o", shell_path(self.output.path)]
        if self.output.force:
            again.append("--force")
        if len(missing) < len(manifest.texts):
            raise ForgeError(
                "states-missing",
                f"{folder} holds no states for {len(missing)} of {len(manifest.texts)} replies, "
                f'such as that to "{manifest.info.prompts[missing[0]].label}".',
                f"With vLLM running as before, request them: {forge_command(*again)}",
            )
        message = f"{folder} holds its manifest, and no states yet, so no trace was written."
        fix = "Start vLLM with the first command. Once it is up, run the second."
        return TraceReport(
            target=self.files.facts.name,
            output=None,
            source=manifest.info.source,
            layers=manifest.info.layers,
            conversations=len(manifest.texts),
            commands=(extraction.launch_line(self.request), forge_command(*again)),
            findings=(*extraction.findings, info("states-awaited", message, fix)),
        )

    def _report(self, trace: Trace, findings: list[Finding]) -> TraceReport:
        facts = self.files.facts
        return TraceReport(
            target=facts.name,
            output=str(trace.path),
            source=trace.info.source,
            layers=trace.info.layers,
            conversations=len(trace.rollouts),
            commands=(),
            tokens=sum(len(text.tokens) for text in trace.rollouts),
            reply_tokens=sum(len(text.reply) for text in trace.rollouts),
            own_share=trace.authorship.own_share,
            size=trace.path.stat().st_size,
            findings=(*facts.findings, *findings),
        )
