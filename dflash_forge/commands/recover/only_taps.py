"""`recover --only taps`: one pass of the target, and none of the drafter."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from dflash_forge.commands.inputs import ConfigFile
from dflash_forge.commands.recover import tap_findings
from dflash_forge.commands.recover.inputs import Inputs
from dflash_forge.commands.recover.peak import Peak, corrected_taps, likeliest_taps
from dflash_forge.commands.recover.report import RecoverReport, RecoverSettings, Slot
from dflash_forge.commands.recover.start import StartingPoint, starting_point
from dflash_forge.commands.running import versions
from dflash_forge.commands.text_source import TextSource
from dflash_forge.commands.tracing import Tracer
from dflash_forge.config.provenance import Sourced
from dflash_forge.config.zlab import write_zlab
from dflash_forge.core.findings import ForgeError, error
from dflash_forge.core.progress import Progress
from dflash_forge.drafters.registry import dissect, variant_named
from dflash_forge.measure.target_run import TargetRun
from dflash_forge.search.candidate import TAPS
from dflash_forge.search.clock import Clock
from dflash_forge.search.taps.bases import Bases, every_layer
from dflash_forge.search.taps.passages import passages_for
from dflash_forge.search.taps.peaks import read_peaks
from dflash_forge.search.taps.slots import read_slots
from dflash_forge.targets.chat import Chat
from dflash_forge.targets.devices import Request
from dflash_forge.targets.target_files import TargetFiles


class TapsRun:
    def __init__(self, inputs: Inputs, clock: Clock, progress: Progress) -> None:
        self.inputs, self.clock, self.progress = inputs, clock, progress
        self.slots = read_slots(inputs.checkpoint, inputs.facts)
        self.initial: StartingPoint | None = None
        self.stated: tuple[int, ...] | None = None
        self.obstacle = _obstacle_to_a_config(inputs)
        if not self.obstacle:
            self.initial = self._start(inputs.config_in_use())

    def _start(self, file: ConfigFile | None) -> StartingPoint:
        """A config keeps its other values, however wrong its taps are."""
        inputs = self.inputs
        inferred = starting_point(inputs.checkpoint, None, inputs.facts)
        if file is None:
            return inferred
        self.stated = file.spec.target_layer_ids
        spec = file.spec.replace(target_layer_ids=inferred.start.candidate.taps)
        return starting_point(inputs.checkpoint, replace(file, raw=write_zlab(spec)), inputs.facts)

    def run(self, source: TextSource, request: Request) -> RecoverReport:
        target = TargetFiles.fetch(self.inputs.facts, self.progress)
        bases, layers = Bases(target), every_layer(target.facts.num_hidden_layers)
        if source.kind == "target" and not source.has_own_prompts:
            chat = Chat(target)
            texts = passages_for(chat)
            run = TargetRun(target, request, chat, texts, False, self.progress)
            run.reader.read(texts, layers, bases.take)
            findings, passes, device = run.findings, run.passes, run.device
        else:
            tracer = Tracer(source, target, request, self.progress)
            texts = tracer.stream(layers, bases.take)
            findings, passes, device = tracer.findings, tracer.passes, tracer.device or "cpu"
        # Whose text it is makes no difference to the taps.
        self.inputs.findings += [each for each in findings if each.code != "text-foreign"]
        settings = RecoverSettings(
            budget=None,
            device=device,
            dtype=bases.dtype,
            trace=str(source.trace) if source.trace else None,
            search_prompts=0,
            held_out_prompts=0,
            longest_text=max(len(text.tokens) for text in texts),
            tap_tokens=bases.tokens,
        )
        return self._report(read_peaks(self.slots, bases, self.progress), settings, passes)

    def _report(
        self, peaks: Sequence[Peak], settings: RecoverSettings, passes: int
    ) -> RecoverReport:
        inputs, initial, taps = self.inputs, self.initial, likeliest_taps(peaks)
        fields, config, output = {}, None, None
        last = next((p for p in peaks if p.stands_out and p.tap == len(p.scores) - 1), None)
        if not any(peak.stands_out for peak in peaks):
            answer = f"No tap can be read: {tap_findings.why_no_peak(peaks, inputs.facts)}."
            fix = "Check --target and the checkpoint. A full recover judges by drafter passes."
            inputs.findings.append(error("weights-not-for-target", answer, fix))
        else:
            fields = {**(initial.fields if initial else {}), TAPS: self._field(peaks)}
            taps = fields[TAPS].value
            inputs.findings += tap_findings.on_peaks(peaks, inputs.facts)
            if last:
                found = tap_findings.last_tap(last.last, inputs.facts, is_settled=last.is_clear)
                inputs.findings.append(found)
            if initial:
                inputs.findings += initial.findings
                inputs.findings += tap_findings.taps_differ(self.stated, peaks, initial.origin)
                spec = initial.start.candidate.spec.replace(target_layer_ids=taps)
                config, output = inputs.publish(spec, fields)
            else:
                inputs.findings.append(tap_findings.without_config(self.obstacle, taps))
            count = sum(peak.is_clear for peak in peaks)
            answer = f"Taps {list(taps)}: {count} of {len(taps)} are measured."
        return RecoverReport(
            drafter=inputs.name,
            target=inputs.facts.name,
            complete=True,
            config=config,
            fields=fields,
            output=output,
            last_tap=last.last if last else None,
            acceptance=None,
            start=initial.origin if initial else "inferred",
            start_acceptance=None,
            gain=None,
            runners_up={},
            taps=tuple(
                Slot("normed" if peak.last == "normed" else tap, peak.is_clear, (), peak)
                for tap, peak in zip(taps, peaks, strict=True)
            ),
            changes=(),
            settings=settings,
            versions=versions(),
            seconds=self.clock.elapsed,
            passes=0,
            only="taps",
            answer=answer,
            target_passes=passes,
            findings=tuple(inputs.findings),
        )

    def _field(self, peaks: Sequence[Peak]) -> Sourced:
        field, stated = tap_findings.taps_field(peaks), self.stated or ()
        layers = range(self.inputs.facts.num_hidden_layers)
        if len(stated) != len(peaks) or not all(tap in layers for tap in stated):
            return field
        if (taps := corrected_taps(stated, peaks)) == field.value:
            return field
        reason = f"as given where in doubt; fc suggests {list(field.value)}, but {field.reason}"
        return Sourced(taps, "assumed", reason, (field.value,))


def _obstacle_to_a_config(inputs: Inputs) -> str:
    """Empty if there is none. The taps need only fc, whatever is amiss with the other tensors."""
    try:
        variant = variant_named(dissect(inputs.checkpoint).variant)
    except ForgeError as failure:
        return failure.finding.message
    return "" if variant.is_supported else f"This is {variant.title}."
