"""From each drafter's steps on the same texts to a ranking, and what there is to say about it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from math import hypot

from dflash_forge.commands.compare.report import Ranked, TargetCost, TreeResult
from dflash_forge.commands.runnable import Runnable
from dflash_forge.core.findings import Finding, error, info, listed
from dflash_forge.measure.breakdown import Replayed, by_depth, by_kind, pooled
from dflash_forge.measure.minimum import below_minimum
from dflash_forge.measure.statistics import Acceptance, PairedDifference, paired_difference

# Each look at the leaders is another chance to err, so stopping early takes a wider margin.
EARLY_STOP_MARGIN = 1.3


@dataclass
class Score:
    """One entry's steps so far."""

    name: str
    drafter: Runnable
    texts: list[Replayed] = field(default_factory=list)
    trees: dict[int, list[Replayed]] = field(default_factory=dict)  # by node budget

    @property
    def acceptance(self) -> Acceptance:
        return pooled(self.texts, self.drafter.spec.drafts_per_step)

    def against(self, other: Score) -> PairedDifference:
        return paired_difference(*([text.steps for text in each.texts] for each in (self, other)))


def best_first(scores: Sequence[Score]) -> list[Score]:
    return sorted(scores, key=lambda score: -score.acceptance.length)


def leaders_have_parted(scores: Sequence[Score]) -> bool:
    """Entries that took the very same steps are copies, which no more text will part."""
    best, *others = best_first(scores)
    gaps = (best.against(other) for other in others if other.texts != best.texts)
    return all(gap.value > EARLY_STOP_MARGIN * (gap.value - gap.interval[0]) for gap in gaps)


def ranking(scores: Sequence[Score]) -> tuple[Ranked, ...]:
    ordered = best_first(scores)
    return tuple(_ranked(score, ordered[0], scores[0]) for score in ordered)


def _ranked(score: Score, best: Score, first: Score) -> Ranked:
    drafts, behind = score.drafter.spec.drafts_per_step, score.against(best)
    return Ranked(
        name=score.name,
        variant=score.drafter.spec.variant_keys.name,
        config_source=score.drafter.origin or "inferred",
        drafts_per_step=drafts,
        acceptance=score.acceptance,
        against_best=behind,
        tied_with_best=not behind.is_clear,
        against_first=score.against(first),
        by_kind=by_kind(score.texts, drafts),
        by_depth=by_depth(score.texts, drafts),
        trees=tuple(
            TreeResult(n, pooled(texts, drafts).length) for n, texts in score.trees.items()
        ),
    )


def target_cost(score: Score, reference: Score, target: str) -> TargetCost:
    ours, theirs = score.acceptance, reference.acceptance
    half = hypot(*((each.interval[1] - each.interval[0]) / 2 for each in (ours, theirs)))
    gap = ours.length - theirs.length
    return TargetCost(
        score.name, target, ours.length, PairedDifference(gap, (gap - half, gap + half))
    )


def remarks(ranked: Sequence[Ranked], more_text: str) -> Iterator[Finding]:
    if len(tied := [each.name for each in ranked if each.tied_with_best]) > 1:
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


def failures(
    ranked: Sequence[Ranked], first: str, least: float | None, fail_on_loss: bool
) -> Iterator[Finding]:
    for each in ranked:
        yield from below_minimum(each.name, each.acceptance_length, least)
        if fail_on_loss and each.against_first.interval[1] < 0:
            low, high = each.against_first.interval
            gap = f"{-each.against_first.value:.2f} (95%: {-high:.2f} to {-low:.2f})"
            message = f"{each.name} is behind {first} by {gap}."
            yield error("loses-to-first", message, f"Keep {first}.")
