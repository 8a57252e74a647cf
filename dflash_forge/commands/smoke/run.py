"""The part of smoke that needs torch: from its inputs, through the measurements, to its report."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import chain

from dflash_forge.checkpoint.table import Checkpoint
from dflash_forge.commands.entries import CHANGE_THE_MEANING, open_entries
from dflash_forge.commands.inputs import require_target
from dflash_forge.commands.recovered import unused_recovered
from dflash_forge.commands.runnable import is_config
from dflash_forge.commands.running import versions
from dflash_forge.commands.smoke.report import Comparison, PromptResult, SmokeReport, SmokeSettings
from dflash_forge.commands.text_source import TextSource
from dflash_forge.commands.tracing import Tracer
from dflash_forge.core import files
from dflash_forge.core.advice import NextSteps, shell_path
from dflash_forge.core.findings import Finding, ForgeError, info, warning
from dflash_forge.core.progress import Progress
from dflash_forge.core.writing import Output
from dflash_forge.drafters.layers.widening import widened_products
from dflash_forge.drafters.loader import check_drafter
from dflash_forge.measure.live import Live, Measured, SmokeSetup, Steps
from dflash_forge.measure.prompts import BUILT_IN_PROMPTS, Prompt
from dflash_forge.measure.sampler import Sampling
from dflash_forge.measure.statistics import Acceptance, paired_difference
from dflash_forge.measure.verdict import CHANCE, MISCONFIGURED, Verdict, judge
from dflash_forge.targets.chat import Chat
from dflash_forge.targets.devices import Placement, Request, peak_memory
from dflash_forge.targets.model import NORMED
from dflash_forge.targets.target_files import TargetFiles, place


class Run:
    def __init__(
        self,
        drafter: files.PathLike,
        target: files.PathLike | None,
        config: files.PathLike | None,
        against: files.PathLike | None,
        raw_last_tap: bool,
        progress: Progress,
    ) -> None:
        self.name, self.raw_last_tap, self.progress = os.fspath(drafter), raw_last_tap, progress
        self.against = None if against is None else os.fspath(against)
        entries = open_entries([drafter, *filter(None, [against])], progress, config)
        file, checkpoint = entries[0].config, entries[0].checkpoint
        self.facts = require_target(target, file)
        self.drafters = [entry.for_target(self.facts, progress) for entry in entries]
        if raw_last_tap and not all(each.is_dflash for each in self.drafters):
            message = "--raw-last-tap is for DFlash drafters only."
            raise ForgeError("option-invalid", message, "Leave it out, or use compare.")
        weights = checkpoint.source if checkpoint and is_config(drafter) else self.name
        words = [shell_path(weights), "--target", self.facts.name]
        self.unused = (
            unused_recovered(file, checkpoint, ["smoke", *words, "--config"]) if checkpoint else []
        )
        steps = NextSteps(weights, self.facts.name, config)
        self.recover, self.export = steps.recover(), steps.export("vllm")

    def measure(self, source: TextSource, request: Request, save: Output | None) -> SmokeReport:
        """Live where the target writes the replies and fits. Only that can sample the drafts."""
        generates = source.kind == "target"
        placement = place(request, self.facts, self._checkpoints) if generates else None
        if source.server:
            source.server.connect(self.facts.name)  # a wrong address should not cost a download
        for each in self.drafters:
            check_drafter(each.checkpoint, each.spec)
        fetched = TargetFiles.fetch(self.facts, self.progress)
        if placement and (source.sampling.temperature or not placement.offloads):
            return self._live(self._setup(fetched, placement), source, save)
        return self._replayed(Tracer(source, fetched, request, self.progress), save)

    def _replayed(self, tracer: Tracer, save: Output | None) -> SmokeReport:
        setup = self._setup(tracer.files, tracer.placement_for(self._checkpoints))
        tapped = sorted({layer for layers in setup.layers for layer in layers})
        layers = [*range(self.facts.num_hidden_layers), NORMED] if save else tapped
        with (
            tracer.trace(layers, save) as trace,
            widened_products(setup.placement.home, setup.placement.drafter_dtype),
        ):
            measured = setup.replay(trace)
        prompts, saved = trace.info.prompts, tracer.source.trace
        verdict = self._judge(setup, prompts, measured.steps)
        alive = _pooled(setup, measured.steps).length > CHANCE
        if not tracer.authorship.is_own:
            verdict = _FOREIGN
        elif verdict.name == "broken" and alive and prompts != BUILT_IN_PROMPTS:
            verdict = _DEAD_OR_FOREIGN
        skipped = [_NOT_LIVE] if tracer.source.kind == "target" else []
        measured = replace(measured, findings=(*tracer.findings, *skipped, *measured.findings))
        path = str(saved) if saved else None
        settings = self._settings(setup, tracer.chat, trace.new_tokens, trace.info.sampling, path)
        return replace(
            self._report(setup, tracer.chat, prompts, settings, measured, verdict),
            target_passes=tracer.passes,
            source=tracer.authorship.source,
            own_share=tracer.authorship.own_share,
            estimate=tracer.estimate,
            planned_memory=tracer.planned_memory(setup.placement),
        )

    def _live(self, setup: SmokeSetup, source: TextSource, save: Output | None) -> SmokeReport:
        prompts, new_tokens, sampling = source.prompts, source.new_tokens, source.sampling
        chat = Chat(setup.files, thinking=source.thinking)
        ids = chat.encode(prompts, new_tokens)
        with setup.live(chat, new_tokens, sampling) as live:
            measured = live.measure(prompts, ids, save)
            acceptance = _pooled(setup, measured.steps)
            verdict = self._judge(setup, prompts, measured.steps)
            if verdict.name == "broken" and acceptance.accepted and prompts != BUILT_IN_PROMPTS:
                verdict = _second_opinion(live, acceptance) or verdict
            passes, loading = live.target.passes, live.target.findings
        if measured.lossless is False:
            message = "The output is not the target's own, so its acceptance proves nothing."
            fix = "Settle the not-lossless error first."
            verdict = Verdict("inconclusive", warning("verdict-inconclusive", message, fix))
        sampled = [_SAMPLED] if sampling.temperature else []
        measured = replace(
            measured, findings=(*loading, *chat.findings, *measured.findings, *sampled)
        )
        settings = self._settings(setup, chat, new_tokens, sampling, None)
        report = self._report(setup, chat, prompts, settings, measured, verdict)
        return replace(report, target_passes=passes)

    def _judge(self, setup: SmokeSetup, prompts: Sequence[Prompt], steps: Steps) -> Verdict:
        code = [each for prompt, each in zip(prompts, steps, strict=True) if prompt.kind == "code"]
        pooled, on_code = _pooled(setup, steps), _pooled(setup, code)
        verdict = judge(pooled, code=on_code, recover=self.recover, export=self.export)
        if self.drafters[0].is_dflash:
            return verdict
        fix = "The verdict's thresholds come from DFlash drafters, which draft more in a step."
        return replace(verdict, finding=replace(verdict.finding, fix=fix))

    @property
    def _checkpoints(self) -> list[Checkpoint]:
        return [each.checkpoint for each in self.drafters]

    def _setup(self, fetched: TargetFiles, placement: Placement) -> SmokeSetup:
        self.progress(f"Running on {placement.description}", 0, 1)
        drafters = [(each.checkpoint, each.spec) for each in self.drafters]
        return SmokeSetup(
            fetched, placement, drafters, self.progress, raw_last_tap=self.raw_last_tap
        )

    def _settings(
        self, setup: SmokeSetup, chat: Chat, new_tokens: int, sampling: Sampling, trace: str | None
    ) -> SmokeSettings:
        return SmokeSettings(
            max_new_tokens=new_tokens,
            **asdict(sampling),
            thinking=chat.thinking,
            raw_last_tap=self.raw_last_tap,
            device=setup.placement.description,
            dtype=str(setup.placement.dtype).removeprefix("torch."),
            trace=trace,
        )

    def _report(
        self,
        setup: SmokeSetup,
        chat: Chat,
        prompts: Sequence[Prompt],
        settings: SmokeSettings,
        measured: Measured,
        verdict: Verdict,
    ) -> SmokeReport:
        tested = self.drafters[0]
        findings = (
            *self.facts.findings,
            *self._config_findings(),
            *setup.placement.findings,
            *measured.findings,
            verdict.finding,
        )
        return SmokeReport(
            drafter=self.name,
            target=self.facts.name,
            config=tested.config,
            config_source=tested.origin or "inferred",
            block_size=tested.spec.block_size,
            versions=versions(),
            settings=settings,
            verdict=verdict.name,
            acceptance=_pooled(setup, measured.steps),
            lossless=measured.lossless,
            tokens_per_second=measured.tokens_per_second,
            baseline_tokens_per_second=measured.baseline_tokens_per_second,
            speedup=measured.speedup.value if measured.speedup else None,
            speedup_interval=measured.speedup.interval if measured.speedup else None,
            planned_memory=setup.placement.planned,
            peak_memory=peak_memory(setup.placement),
            prompts=tuple(
                PromptResult(prompt, chat.decode(reply), len(reply), _pooled(setup, [steps]))
                for prompt, reply, steps in zip(
                    prompts, measured.replies, measured.steps, strict=True
                )
            ),
            against=self._comparison(measured),
            findings=findings,
        )

    def _config_findings(self) -> list[Finding]:
        tested, *others = self.drafters
        findings = [*tested.findings, *self.unused]
        # Of the other side, only what changes the meaning of the comparison.
        findings += [
            finding
            for other in others
            for finding in other.findings
            if finding.code in CHANGE_THE_MEANING
        ]
        last = self.facts.num_hidden_layers - 1
        if any(each.is_dflash and last in each.spec.target_layer_ids for each in self.drafters):
            how = "raw" if self.raw_last_tap else "after the final norm, as z-lab's loop reads it"
            fix = f"Run {'without' if self.raw_last_tap else 'with'} --raw-last-tap to compare."
            findings.append(info("last-tap-read", f"Layer {last}, the last, was read {how}.", fix))
        return findings

    def _comparison(self, measured: Measured) -> Comparison | None:
        if self.against is None:
            return None
        ours, theirs = measured.paired
        acceptance = Acceptance.of(chain(*theirs), self.drafters[1].spec.drafts_per_step)
        difference = paired_difference(ours, theirs)
        return Comparison(self.against, self.drafters[1].config, acceptance, difference)


_DEAD_OR_FOREIGN = Verdict(
    "inconclusive",
    warning(
        "verdict-inconclusive",
        "Hardly a draft is accepted on this text. A broken drafter does that, "
        "and so does a sound one on text far from its training.",
        "Run it on the built-in prompts, which include code.",
    ),
)
_FOREIGN = Verdict(
    "inconclusive",
    warning(
        "verdict-inconclusive",
        "No verdict is given on text that is not shown to be the target's own.",
        "Let the target write the replies, with --prompts or --server.",
    ),
)
_NOT_LIVE = info(
    "live-loop-skipped",
    "The steps were replayed from the target's own replies, which gives the same acceptance. "
    "The live loop was left out, so neither speed nor losslessness was measured.",
)
_SAMPLED = info(
    "sampled",
    "Sampled text cannot be compared with plain decoding, and the verdict's thresholds come from "
    "greedy runs, which usually accept more.",
    "Leave out --temperature to judge the config.",
)


def _pooled(setup: SmokeSetup, steps: Steps) -> Acceptance:
    return Acceptance.of(chain(*steps), setup.drafters[0][1].drafts_per_step)


def _second_opinion(live: Live, acceptance: Acceptance) -> Verdict | None:
    """A sound drafter can look dead on text far from its training, so code gets the last word."""
    code = [prompt for prompt in BUILT_IN_PROMPTS if prompt.kind == "code"]
    control = _pooled(live.setup, live.speculate(live.chat.encode(code, 0)))
    if control.interval[0] <= MISCONFIGURED[0]:
        return None
    message = (
        f"Acceptance length is only {acceptance.length:.2f} on these prompts, but "
        f"{control.length:.2f} on the built-in code prompts: the drafter is not dead, "
        "though it will not speed up text like this."
    )
    fix = "Run without --prompts to judge the config; only training helps with such text."
    return Verdict("weak", warning("verdict-weak", message, fix))
