"""`compare`: any number of drafters, configs or checkpoints, ranked on the same tokens."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import TYPE_CHECKING, Any

from dflash_forge.checkpoint.memory import Source, several
from dflash_forge.commands.report import Report
from dflash_forge.core import files
from dflash_forge.core.extra import require_run_extra, versions
from dflash_forge.core.findings import Finding, ForgeError, info, listed
from dflash_forge.core.options import called_with, cannot_use
from dflash_forge.core.progress import Progress, silent, standing_at
from dflash_forge.core.typed_json import INLINE
from dflash_forge.drafters.reading import Reading
from dflash_forge.measure.intervals import PairedDifference
from dflash_forge.measure.prompt_files import Conversations, Prompts
from dflash_forge.measure.prompts import BUILT_IN_PROMPTS, built_in_questions
from dflash_forge.measure.reports import Subject
from dflash_forge.measure.score import Acceptance, Depth, Score, TextPart
from dflash_forge.measure.texts import TextOptions, Texts
from dflash_forge.rules.case import Case
from dflash_forge.rules.causes import Explanation
from dflash_forge.rules.context import LongContext
from dflash_forge.rules.gates import EARLY_STOP_MARGIN, Gates
from dflash_forge.rules.replies import degenerate_replies, slow_parts
from dflash_forge.rules.subject import subject_of
from dflash_forge.targets.facts import TargetFacts
from dflash_forge.targets.load import load_target

if TYPE_CHECKING:
    from dflash_forge.measure.runner import Runner
    from dflash_forge.search.why import Inquiry
USUAL_BUDGET = 60.0
MOST_TREE_NODES = 4096
GROWTH = 3  # each further round takes this many times the prompts so far
WHY_PROMPTS = 64  # built-in ones, and replies of the training set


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
    mean_acceptance_length: float  # the mean of the prompts' own lengths, as model cards give it
    against_best: PairedDifference  # this length less the best one's, on the same tokens
    tied_with_best: bool  # the text is too short to tell them apart; true of the best itself
    against_first: PairedDifference  # the same against the first argument
    by_kind: dict[str, float]  # acceptance length by kind of prompt
    by_depth: tuple[Depth, ...]
    trees: tuple[TreeResult, ...]  # under --tree, for a drafter that can fill a tree
    subject: Subject  # what was measured
    breakdown: tuple[TextPart, ...] = ()  # the steps, split in several ways
    long_context: LongContext | None = None  # with `context`: the same questions at each length

    @property
    def acceptance_length(self) -> float:
        return self.acceptance.length


@dataclass(frozen=True)
class TargetCost:
    """What another copy of the target does to one drafter. Each writes its own text."""

    name: str
    target: str
    acceptance_length: float
    difference: PairedDifference  # this length less that on the first target, prompt by prompt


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
    why: tuple[Explanation, ...] = ()  # with `why`: for each drafter or run but the best


@dataclass
class _Entry:
    """One drafter on one target, and its steps so far."""

    case: Case
    reading: Reading
    place: str  # " on TARGET" where there are several
    score: Score = field(default_factory=Score)
    trees: dict[int, Score] = field(default_factory=dict)  # by node budget
    ladder: LongContext | None = None

    @property
    def name(self) -> str:
        return self.case.drafter.name

    @property
    def label(self) -> str:
        return self.name + self.place

    @property
    def findings(self) -> Iterator[Finding]:
        """Of those on a config, only the ones that change what its figure means."""
        for found in (*slow_parts(self.score), *(self.ladder.findings if self.ladder else ())):
            yield replace(found, message=f"{self.label}: {found.message}")
        for found in (
            *self.score.findings,
            *self.case.reading_findings,
            *self.case.drafter.notices,
        ):
            is_named = self.name in found.message
            yield found if is_named else replace(found, message=f"{self.name}: {found.message}")

    def replay(self, runner: Runner, budgets: Sequence[int], progress: Progress) -> None:
        self.score += runner.labelled(runner.score(self.reading, progress=progress))
        for nodes, score in runner.score_trees(self.reading, budgets).items():
            self.trees[nodes] = self.trees.get(nodes, Score()) + score

    def ranked(self, best: _Entry, first: _Entry, texts: Texts) -> Ranked:
        behind = self.score.against(best.score)
        return Ranked(
            name=self.name,
            variant=self.reading.config.variant_keys.name,
            config_source=self.case.config_source,
            drafts_per_step=self.reading.config.drafts_per_step,
            acceptance=self.score.acceptance,
            mean_acceptance_length=self.score.mean_length,
            against_best=behind,
            tied_with_best=behind.outcome == "cannot tell apart",
            against_first=self.score.against(first.score),
            by_kind=self.score.by_kind,
            by_depth=self.score.by_depth,
            trees=tuple(TreeResult(nodes, each.length) for nodes, each in self.trees.items()),
            subject=subject_of(self.case, texts, self.reading),
            breakdown=self.score.breakdown,
            long_context=self.ladder,
        )


_Table = Sequence[Sequence[_Entry]]  # a row for each target


def compare(
    drafters: Sequence[Source],
    target: files.PathLike | Sequence[files.PathLike] | None = None,
    *,
    prompts: Prompts | None = None,
    text: Conversations | None = None,
    server: str | None = None,
    trace: files.PathLike | None = None,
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
    why: bool = False,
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
    prompts are taken until the best is clear and the gates are decided. `why` looks for the causes
    of each gap, and then `text` is the training set.
    """
    require_run_extra()
    names, targets = several(drafters), several(target)
    if not names:
        raise ForgeError("option-invalid", "There is nothing to compare.", "Name the drafters.")
    if not 0 <= budget < math.inf:
        raise cannot_use(f"--budget {budget}", "Give seconds, or 0.")
    gates = Gates(min_acceptance, fail_on_loss, max_loss)
    fix = "Name the drafter that you serve first, and then the new one."
    gates.require_other_side(len(names) > 1 or len(targets) > 1, fix)
    budgets = _tree_budgets(tree)
    training = None
    if why and text is not None:
        how: dict[str, Any] = {"thinking": thinking, "reasoning_effort": reasoning_effort}
        training = TextOptions.parse(text=text, limit=WHY_PROMPTS, seed=seed, **how)
        if by and not (prompts or suite or trace):  # the built-in prompts have no fields
            prompts = text
        text = None
    options = called_with(TextOptions.parse, locals())
    if len(targets) > 1 and (options.server or options.trace or options.save):
        message = "--server, --trace and --save-trace belong to one target, and several were given."
        raise ForgeError("option-invalid", message, "Use --prompts or --text, or one --target.")
    progress("Starting torch", 0, 1)
    from dflash_forge.measure.runner import Runner
    from dflash_forge.search.context import measure_context
    from dflash_forge.search.series import Entrant
    from dflash_forge.search.why import inquiries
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
    table = [_row(cases, each, raw_last_tap, is_alone=len(facts) == 1) for each in facts]
    entries, findings, passes = table[0], [found for each in facts for found in each.findings], 0
    ladders = measure_context([(x.case, x.reading) for x in entries], options, placement, progress)
    for entry, ladder in zip(entries, ladders, strict=True):
        entry.ladder = ladder
    is_built_in = not (options.has_own_prompts or options.trace)
    if why and is_built_in:  # in one round, since the causes are sought in one trace
        more = (*BUILT_IN_PROMPTS, *built_in_questions())
        options = replace(options, prompts=more[: limit or WHY_PROMPTS])
    is_extensible = is_built_in and not (why or limit or context or options.save)
    unused, began = built_in_questions() if is_extensible else [], time.monotonic()
    opened: list[Inquiry] = []
    while True:
        for row, each in zip(table, facts, strict=True):
            with Runner(each, options, placement, progress) as runner:
                readings = [x.reading for x in row] + [x.reading for x in opened]
                runner.keeps_excerpt = why and row is entries and any(x.is_dflash for x in readings)
                runner.prepare(readings)
                for done, entry in enumerate(row):
                    shown = standing_at(runner.progress, "Replaying each drafter", done, len(row))
                    entry.replay(runner, budgets, shown)
                for inquiry in opened:
                    inquiry.on_target(runner)
                if why and row is entries:
                    first_texts = runner.trace.texts
                    opened = inquiries([Entrant(x.case, x.reading, x.score) for x in row], runner)
            findings += runner.findings
            passes += runner.passes
        done, spent = len(entries[0].score.prompts), time.monotonic() - began
        count = min(GROWTH * done, int((budget - spent) / spent * done))
        # Fewer prompts than so far would not change the picture.
        if not unused or count < done or _is_decided(table, gates):
            break
        options, unused = replace(options, prompts=tuple(unused[:count])), unused[count:]
    texts = runner.trace.texts
    if waiting := [each for each in opened if each.is_open]:
        readings = [x.reading for x in entries] + [x.reading for x in waiting]
        for each in facts[1:]:  # its own replies may be harder, so it reads the first one's too
            with Runner(each, options, placement, progress) as reader:
                reader.answered = first_texts
                reader.prepare(readings)
                for inquiry in waiting:
                    inquiry.on_target(reader)
            passes += reader.passes
        if training:  # cut as the other replies are, since a reply's opening is its easiest part
            training = replace(training, new_tokens=texts.new_tokens, is_limited=True)
            with Runner(facts[0], training, placement, progress) as reader:
                reader.prepare(readings)
                for inquiry in waiting:
                    inquiry.on_training_text(reader)
            findings += (
                x for x in (*training.findings, *reader.chat.findings) if x.severity != "info"
            )
            passes += reader.passes
    explained = tuple(each.explanation() for each in opened)
    ordered = sorted(entries, key=lambda entry: -entry.score.length)
    ranking = tuple(entry.ranked(ordered[0], entries[0], texts) for entry in ordered)
    causes = (found for each in explained for found in each.findings)
    findings[:0] = [*_gate_findings(table, gates), *causes, *options.findings]
    findings += (
        replace(found, message=f"{each.name}: {found.message}")
        for row, each in zip(table, facts, strict=True)
        for found in degenerate_replies(row[0].score)
    )
    findings += _remarks(ranking, bool(unused), budgets)
    findings += (found for entry in chain(*table) for found in entry.findings)
    if why and len(entries) > 1:  # a part on which every drafter is slow would pass for a cause
        findings = [found for found in findings if found.code != "slow-part"]
    return CompareReport(
        target=facts[0].name,
        ranking=ranking,
        other_targets=tuple(
            TargetCost(entry.name, each.name, entry.score.length, entry.score.against(first.score))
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
            device=runner.placement.description,
            dtype=str(runner.placement.drafter_dtype).removeprefix("torch."),
        ),
        versions=versions(),
        why=explained,
        findings=tuple(dict.fromkeys(findings)),
    )


def _row(
    cases: Sequence[Case], target: TargetFacts, raw_last_tap: bool, is_alone: bool
) -> list[_Entry]:
    moved = [replace(case, target=target) for case in cases]
    place = "" if is_alone else f" on {target.name}"
    return [_Entry(case, case.reading(raw_last_tap), place) for case in moved]


def _gated_pairs(table: _Table) -> Iterator[tuple[_Entry, _Entry]]:
    """Each entry with the first on its target, and with itself on the first target."""
    for row in table:
        yield from ((entry, row[0]) for entry in row[1:])
    for row in table[1:]:
        yield from zip(row, table[0], strict=True)


def _gate_findings(table: _Table, gates: Gates) -> Iterator[Finding]:
    for entry in chain(*table):
        yield from gates.on_length(entry.label, entry.score)
        yield from entry.ladder.gated(gates, entry.label) if entry.ladder else ()
    for entry, other in _gated_pairs(table):
        yield from gates.on_loss(entry.label, other.label, entry.score.against(other.score))


def _is_decided(table: _Table, gates: Gates) -> bool:
    if any(gates.length_is_open(entry.score) for entry in chain(*table)):
        return False
    if any(gates.loss_is_open(a.score.against(b.score)) for a, b in _gated_pairs(table)):
        return False
    best, *others = sorted((entry.score for entry in table[0]), key=lambda score: -score.length)
    # No more text will part copies, which took the very same steps, or mend a target that loops.
    gaps = (best.against(other) for other in others if other.lengths != best.lengths)
    return all(gap.is_void or gap.widened(EARLY_STOP_MARGIN).is_clear for gap in gaps)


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


def _tree_budgets(tree: str | Sequence[int] | None) -> tuple[int, ...]:
    words = tree.replace(",", " ").split() if isinstance(tree, str) else list(map(str, tree or ()))
    if not all(
        re.fullmatch("[0-9]{1,4}", word) and 0 < int(word) <= MOST_TREE_NODES for word in words
    ):
        fix = f"Give node budgets from 1 to {MOST_TREE_NODES}, such as --tree 8,16,32."
        raise cannot_use(f"--tree {tree}", fix)
    return tuple(sorted(set(map(int, words))))
