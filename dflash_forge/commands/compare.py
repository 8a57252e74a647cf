"""`compare`: any number of drafters, configs or checkpoints, ranked on the same tokens."""

from __future__ import annotations

import math
import os
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import TYPE_CHECKING

from dflash_forge.commands.report import Report
from dflash_forge.core import files
from dflash_forge.core.extra import require_run_extra, versions
from dflash_forge.core.findings import Finding, ForgeError, info, listed
from dflash_forge.core.progress import Progress, silent, standing_at
from dflash_forge.core.sampling import Sampling
from dflash_forge.core.typed_json import INLINE
from dflash_forge.drafters.reading import Reading
from dflash_forge.measure.prompt_files import Conversations, Prompts
from dflash_forge.measure.prompts import built_in_questions
from dflash_forge.measure.score import Acceptance, Depth, PairedDifference, Score
from dflash_forge.measure.texts import TextOptions
from dflash_forge.rules.case import Case
from dflash_forge.rules.verdict import below_minimum, check_minimum, loss_against
from dflash_forge.targets.load import load_target

if TYPE_CHECKING:
    from dflash_forge.measure.evaluator import Evaluator
USUAL_BUDGET = 60.0
MOST_TREE_NODES = 4096
GROWTH = 3  # each further round takes this many times the prompts so far
# Each look at the leaders is another chance to err, so stopping early takes a wider margin.
EARLY_STOP_MARGIN = 1.3


@dataclass(frozen=True)
class TreeResult:
    nodes: int
    acceptance_length: float


@dataclass(frozen=True)
class Ranked:
    name: str  # the argument as given
    variant: str
    config_source: str  # where its config was read, or "inferred"
    drafts_per_step: int
    acceptance: Acceptance = field(metadata=INLINE)
    against_best: PairedDifference  # this length less the best one's, on the same tokens
    tied_with_best: bool  # the text is too short to tell them apart; true of the best itself
    against_first: PairedDifference  # the same against the first argument
    by_kind: dict[str, float]  # acceptance length by kind of prompt
    by_depth: tuple[Depth, ...]
    trees: tuple[TreeResult, ...]  # under --tree, for a drafter that can fill a tree

    @property
    def acceptance_length(self) -> float:
        return self.acceptance.length


@dataclass(frozen=True)
class TargetCost:
    """What another copy of the target does to one drafter. Each writes its own text."""

    name: str
    target: str
    acceptance_length: float
    difference: PairedDifference  # this length less that on the first target; not paired


@dataclass(frozen=True)
class CompareSettings:
    source: str  # what gave the replies: "target", "server", "text" or "trace"
    prompts: int
    max_new_tokens: int
    temperature: float
    thinking: bool
    device: str
    dtype: str


@dataclass(frozen=True)
class CompareReport(Report):
    format: str = field(default="dflash-forge-compare", init=False)
    version: int = field(default=1, init=False)
    target: str
    ranking: tuple[Ranked, ...]  # best first
    other_targets: tuple[TargetCost, ...]
    target_passes: int
    settings: CompareSettings
    versions: dict[str, str]


@dataclass
class _Entry:
    """One drafter on one target, and its steps so far."""

    case: Case
    reading: Reading
    score: Score = field(default_factory=Score)
    trees: dict[int, Score] = field(default_factory=dict)  # by node budget

    @property
    def name(self) -> str:
        return self.case.drafter.name

    @property
    def findings(self) -> Iterator[Finding]:
        """Of those on a config, only the ones that change what its figure means."""
        for found in (
            *self.score.findings,
            *self.case.reading_findings,
            *self.case.drafter.notices,
        ):
            is_named = self.name in found.message
            yield found if is_named else replace(found, message=f"{self.name}: {found.message}")

    def replay(self, evaluator: Evaluator, budgets: Sequence[int], progress: Progress) -> None:
        self.score += evaluator.score(self.reading, progress=progress)
        for nodes, score in evaluator.score_trees(self.reading, budgets).items():
            self.trees[nodes] = self.trees.get(nodes, Score()) + score

    def ranked(self, best: _Entry, first: _Entry) -> Ranked:
        behind = self.score.against(best.score)
        return Ranked(
            name=self.name,
            variant=self.reading.config.variant_keys.name,
            config_source=self.case.config_source,
            drafts_per_step=self.reading.config.drafts_per_step,
            acceptance=self.score.acceptance,
            against_best=behind,
            tied_with_best=not behind.is_clear,
            against_first=self.score.against(first.score),
            by_kind=self.score.by_kind,
            by_depth=self.score.by_depth,
            trees=tuple(TreeResult(nodes, each.length) for nodes, each in self.trees.items()),
        )


def compare(
    drafters: Sequence[files.PathLike],
    target: files.PathLike | Sequence[files.PathLike] | None = None,
    *,
    prompts: Prompts | None = None,
    text: Conversations | None = None,
    server: str | None = None,
    trace: files.PathLike | None = None,
    max_new_tokens: int | None = None,
    thinking: bool = False,
    temperature: float = 0.0,
    top_p: float = 1.0,
    top_k: int = 0,
    seed: int = 0,
    tree: str | Sequence[int] | None = None,
    budget: float = USUAL_BUDGET,
    min_acceptance: float | None = None,
    fail_on_loss: bool = False,
    max_loss: float | None = None,
    raw_last_tap: bool = False,
    save_trace: files.PathLike | None = None,
    force: bool = False,
    gpus: str | Sequence[int] | None = None,
    device: str | None = None,
    dtype: str | None = None,
    max_memory: str | None = None,
    progress: Progress = silent,
) -> CompareReport:
    """Rank drafters by acceptance length. Needs the `run` extra; raises ForgeError on bad input.

    An entry is a drafter, a config for the weights before it, or "mtp" for the target's own head.
    Targets after the first show what another copy costs. Within `budget` seconds, more built-in
    prompts are taken until the best is clear.
    """
    require_run_extra()
    names, targets = _several(drafters), _several(target)
    if not names:
        raise ForgeError("option-invalid", "There is nothing to compare.", "Name the drafters.")
    if not 0 <= budget < math.inf:
        raise ForgeError("option-invalid", f"Cannot use --budget {budget}.", "Give seconds, or 0.")
    check_minimum(min_acceptance)
    sampling, budgets = Sampling.parse(temperature, top_p, top_k, seed), _tree_budgets(tree)
    options = TextOptions.parse(
        prompts, text, server, trace, max_new_tokens, thinking, sampling, save_trace, force
    )
    if len(targets) > 1 and (options.server or options.trace or options.save):
        message = "--server, --trace and --save-trace belong to one target, and several were given."
        raise ForgeError("option-invalid", message, "Use --prompts or --text, or one --target.")
    progress("Starting torch", 0, 1)
    from dflash_forge.measure.evaluator import Evaluator
    from dflash_forge.targets.machine import PlacementOptions

    placement = PlacementOptions.parse(gpus=gpus, device=device, dtype=dtype, max_memory=max_memory)
    cases = Case.open_each(
        names,
        targets[0] if targets else None,
        server=options.server,
        download=True,
        progress=progress,
    )
    facts = [cases[0].require_target(), *map(load_target, targets[1:])]
    on_each = [[replace(case, target=each) for case in cases] for each in facts]
    table = [[_Entry(case, case.reading(raw_last_tap)) for case in row] for row in on_each]
    entries, findings, passes = table[0], [found for each in facts for found in each.findings], 0
    is_extensible = not (options.has_own_prompts or options.trace or options.save)
    unused, began = built_in_questions() if is_extensible else [], time.monotonic()
    while True:
        for row, each in zip(table, facts, strict=True):
            with Evaluator(each, options, placement, progress) as evaluator:
                evaluator.prepare([entry.reading for entry in row])
                for done, entry in enumerate(row):
                    shown = standing_at(
                        evaluator.progress, "Replaying each drafter", done, len(row)
                    )
                    entry.replay(evaluator, budgets, shown)
            findings += evaluator.findings
            passes += evaluator.passes
        done, spent = len(entries[0].score.prompts), time.monotonic() - began
        count = min(GROWTH * done, int((budget - spent) / spent * done))
        # Fewer prompts than so far would not change the picture.
        if not unused or count < done or _leaders_have_parted([each.score for each in entries]):
            break
        options, unused = replace(options, prompts=tuple(unused[:count])), unused[count:]
    ordered = sorted(entries, key=lambda entry: -entry.score.length)
    ranking = tuple(entry.ranked(ordered[0], entries[0]) for entry in ordered)
    findings[:0] = _gates(ranking, entries[0].name, min_acceptance, fail_on_loss)
    findings += _remarks(ranking, is_extensible, budgets)
    findings += (found for entry in chain(*table) for found in entry.findings)
    texts = evaluator.trace.texts
    return CompareReport(
        target=facts[0].name,
        ranking=ranking,
        other_targets=tuple(
            TargetCost(entry.name, each.name, entry.score.length, entry.score.less(first.score))
            for row, each in zip(table[1:], facts[1:], strict=True)
            for entry, first in zip(row, entries, strict=True)
        ),
        target_passes=passes,
        settings=CompareSettings(
            source=texts.source,
            prompts=done,
            max_new_tokens=texts.new_tokens,
            temperature=texts.sampling.temperature,
            thinking=texts.thinking,
            device=evaluator.placement.description,
            dtype=str(evaluator.placement.drafter_dtype).removeprefix("torch."),
        ),
        versions=versions(),
        findings=tuple(dict.fromkeys(findings)),
    )


def _leaders_have_parted(scores: Sequence[Score]) -> bool:
    """Entries that took the very same steps are copies, which no more text will part."""
    best, *others = sorted(scores, key=lambda score: -score.length)
    gaps = (best.against(other) for other in others if other.lengths != best.lengths)
    return all(gap.value > EARLY_STOP_MARGIN * (gap.value - gap.interval[0]) for gap in gaps)


def _gates(
    ranking: Sequence[Ranked], first: str, least: float | None, fail_on_loss: bool
) -> Iterator[Finding]:
    for each in ranking:
        yield from below_minimum(each.name, each.acceptance_length, least)
        if fail_on_loss:
            yield from loss_against(each.name, first, each.against_first)


def _remarks(
    ranked: Sequence[Ranked], is_extensible: bool, tree_budgets: Sequence[int]
) -> Iterator[Finding]:
    if len(tied := [each.name for each in ranked if each.tied_with_best]) > 1:
        more_text = "A larger --budget takes more prompts." if is_extensible else "Use more text."
        yield info(
            "leaders-tied", f"This text cannot tell these apart: {listed(tied, 10)}.", more_text
        )
    if len({(each.variant, each.drafts_per_step) for each in ranked}) > 1:
        yield info(
            "longer-is-not-faster",
            "These differ in kind or in drafts a step, so their steps cost different times: a "
            "longer acceptance need not be faster.",
            "Serve each, and compare them with `dflash-forge probe URL --against FILE`.",
        )
    if any(each.trees for each in ranked):
        yield info(
            "tree-not-served",
            "Tree figures are those of DDTree's research code. vLLM, SGLang and llama.cpp verify "
            "a DFlash block as a chain, so expect the chain's figure from them.",
        )
    if tree_budgets and (without := ", ".join(each.name for each in ranked if not each.trees)):
        yield info("tree-unsupported", f"Only DFlash 1 drafters fill a tree, and not {without}.")


def _several(given: files.PathLike | Sequence[files.PathLike] | None) -> list[files.PathLike]:
    return [given] if isinstance(given, str | os.PathLike) else list(given or ())


def _tree_budgets(tree: str | Sequence[int] | None) -> tuple[int, ...]:
    words = tree.replace(",", " ").split() if isinstance(tree, str) else list(map(str, tree or ()))
    if not all(
        re.fullmatch("[0-9]{1,4}", word) and 0 < int(word) <= MOST_TREE_NODES for word in words
    ):
        fix = f"Give node budgets from 1 to {MOST_TREE_NODES}, such as --tree 8,16,32."
        raise ForgeError("option-invalid", f"Cannot use --tree {tree}.", fix)
    return tuple(sorted(set(map(int, words))))
