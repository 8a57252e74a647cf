"""The part of compare that needs torch: one run of each target, then each drafter's replay."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace

from dflash_forge.commands.compare import ranking
from dflash_forge.commands.compare.ranking import Score
from dflash_forge.commands.compare.report import CompareReport, CompareSettings
from dflash_forge.commands.entries import CHANGE_THE_MEANING, open_entries
from dflash_forge.commands.inputs import require_target
from dflash_forge.commands.replaying import Replayer
from dflash_forge.commands.running import versions
from dflash_forge.commands.text_source import TextSource
from dflash_forge.commands.tracing import Tracer
from dflash_forge.core import files
from dflash_forge.core.findings import Finding, info
from dflash_forge.core.progress import Progress
from dflash_forge.core.writing import Output
from dflash_forge.measure.questions import built_in_questions
from dflash_forge.targets.devices import Request
from dflash_forge.targets.facts import TargetFacts
from dflash_forge.targets.target_files import TargetFiles

GROWTH = 3  # each further round takes this many times the prompts so far


class Comparison:
    def __init__(
        self,
        drafters: Sequence[files.PathLike],
        targets: Sequence[files.PathLike],
        request: Request,
        tree_budgets: Sequence[int],
        raw_last_tap: bool,
        progress: Progress,
    ) -> None:
        self.request, self.tree_budgets, self.raw_last_tap = request, tree_budgets, raw_last_tap
        self.progress, self.passes = progress, 0
        entries = open_entries(drafters, progress)
        configs = [each.config for each in entries if each.config]
        recorded = next((each for each in configs if each.recorded_target), None)
        self.targets = [require_target(each, recorded) for each in targets] or [
            require_target(None, recorded)
        ]
        self.scores = [
            [Score(entry.name, entry.for_target(target, progress)) for entry in entries]
            for target in self.targets
        ]
        self.findings: list[Finding] = [each for target in self.targets for each in target.findings]

    def measure(self, source: TextSource, save: Output | None, budget: float) -> None:
        began = time.monotonic()
        self._round(source, save)
        self.is_extensible = source.kind in ("target", "server") and not (
            source.has_own_prompts or save
        )
        unused = built_in_questions() if self.is_extensible else []
        while unused and not ranking.leaders_have_parted(self.scores[0]):
            done, spent = self.settings.prompts, time.monotonic() - began
            count = min(GROWTH * done, int((budget - spent) / spent * done))
            if count < done:  # too few to change the picture
                break
            self._round(source.with_prompts(unused[:count]), None)
            unused = unused[count:]

    def _round(self, source: TextSource, save: Output | None) -> None:
        for target, scores in zip(self.targets, self.scores, strict=True):
            self._replay(target, scores, source, save)

    def _replay(
        self, target: TargetFacts, scores: list[Score], source: TextSource, save: Output | None
    ) -> None:
        if source.server:
            source.server.connect(target.name)  # a wrong address should not cost a download
        tracer = Tracer(
            source, TargetFiles.fetch(target, self.progress), self.request, self.progress
        )
        replayer = Replayer(tracer, [score.drafter for score in scores], self.raw_last_tap)
        with replayer.tracing(save):
            for done, score in enumerate(scores):
                self.progress("Replaying each drafter", done, len(scores))
                model = replayer.load(score.drafter)
                score.texts += replayer.chains(model, score.drafter)
                for nodes, texts in replayer.trees(model, score.drafter, self.tree_budgets).items():
                    score.trees.setdefault(nodes, []).extend(texts)
                del model  # before the next is loaded
                self.findings += [_about(score, each) for each in replayer.drafter_findings()]
        self.passes += tracer.passes
        self.findings += replayer.findings
        self.settings = CompareSettings(
            source=tracer.authorship.source,
            prompts=len(scores[0].texts),
            max_new_tokens=replayer.trace.new_tokens,
            temperature=replayer.trace.info.sampling.temperature,
            thinking=tracer.chat.thinking,
            device=replayer.placement.description,
            dtype=str(replayer.placement.drafter_dtype).removeprefix("torch."),
        )

    def report(self, min_acceptance: float | None, fail_on_loss: bool) -> CompareReport:
        scores, *others = self.scores
        ranked = ranking.ranking(scores)
        more = "A larger --budget takes more prompts." if self.is_extensible else "Use more text."
        findings = [
            *ranking.failures(ranked, scores[0].name, min_acceptance, fail_on_loss),
            *ranking.remarks(ranked, more),
            *self.findings,
            *(
                _about(score, each)
                for score in scores
                for each in score.drafter.findings
                if each.code in CHANGE_THE_MEANING
            ),
        ]
        if self.tree_budgets and (without := [score.name for score in scores if not score.trees]):
            message = f"Only DFlash 1 drafters fill a tree, and not {', '.join(without)}."
            findings.append(info("tree-unsupported", message))
        return CompareReport(
            target=self.targets[0].name,
            ranking=ranked,
            other_targets=tuple(
                ranking.target_cost(score, reference, target.name)
                for target, theirs in zip(self.targets[1:], others, strict=True)
                for score, reference in zip(theirs, scores, strict=True)
            ),
            target_passes=self.passes,
            settings=self.settings,
            versions=versions(),
            findings=tuple(dict.fromkeys(findings)),
        )


def _about(score: Score, finding: Finding) -> Finding:
    return (
        finding
        if score.name in finding.message
        else replace(finding, message=f"{score.name}: {finding.message}")
    )
