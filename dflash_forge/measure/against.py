"""A server's run beside a stored one, in acceptance and in speed."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from math import exp

from dflash_forge.core.findings import Finding, error, warning
from dflash_forge.core.typed_json import HIDDEN
from dflash_forge.engines.server import Counts
from dflash_forge.measure.intervals import (
    Interval,
    Outcome,
    PairedDifference,
    half_width,
    pooled,
    ratio_errors,
)
from dflash_forge.measure.prober import Exchange, Probed
from dflash_forge.measure.reports import Count, StoredPrompt, StoredRun
from dflash_forge.measure.score import PromptScore, Score

_WIDEST_BLOCK = 16  # taken where a report does not give the number of drafts


class ProbeResult(StoredRun, frozen=True):
    drafts_per_step: Count | None = None

    def score_of(self, each: StoredPrompt, key: Hashable) -> PromptScore:
        """Without a step where its counts hold more than its reply, and so other requests too."""
        drafts, steps = self.drafts_per_step or _WIDEST_BLOCK, each.steps
        accepted = round(((each.acceptance_length or 1) - 1) * steps)
        if each.other_traffic and steps + accepted > each.new_tokens + drafts:
            steps = accepted = 0
        counts = Counts(steps, accepted, steps * drafts)
        score = PromptScore(counts, each.kind, key=key, conversation=each.conversation)
        return replace(score, is_degenerate=each.is_degenerate)


Pair = tuple[Exchange, StoredPrompt]


@dataclass(frozen=True)
class Against:
    name: str
    acceptance_length: float | None  # the earlier run's, as is tokens_per_second
    tokens_per_second: float | None
    paired_prompts: int  # answered in both runs
    difference: float | None  # in acceptance length: this run minus the earlier one
    difference_interval: Interval | None
    outcome: Outcome
    speed_ratio: float | None  # this run over the earlier one, on the paired prompts
    speed_interval: Interval | None
    speed_outcome: Outcome
    gap: PairedDifference | None = field(default=None, metadata=HIDDEN)

    @classmethod
    def of(cls, probed: Probed, earlier: ProbeResult, name: str) -> Against:
        pairs = list(_pairs(probed.exchanges, earlier))
        gap = _gap(probed, earlier)
        sound = [(new, old) for new, old in pairs if not (new.degenerate or old.is_degenerate)]
        ratio, ratio_interval = _speeds(sound, earlier)
        is_void = probed.is_failing or 2 * len(sound) < len(pairs)
        return cls(
            name=name,
            acceptance_length=earlier.acceptance_length,
            tokens_per_second=earlier.tokens_per_second or None,
            paired_prompts=len(pairs),
            difference=gap.value if gap else None,
            difference_interval=gap.interval if gap else None,
            outcome=gap.outcome if gap else "cannot tell apart",
            speed_ratio=ratio,
            speed_interval=ratio_interval,
            speed_outcome=_speed_outcome(None if is_void else ratio_interval),
            gap=gap,
        )

    def caveats(self, probed: Probed, earlier: ProbeResult, is_gated: bool) -> Iterator[Finding]:
        was_busy = any(each.other_traffic for each in earlier.results)
        pairs = _pairs(probed.exchanges, earlier)
        if other := sum(new.prompt.sampling != old.prompt.sampling for new, old in pairs):
            yield (error if is_gated else warning)(
                "settings-differ",
                f"{other} prompt(s) had other sampling settings of their own in {self.name}.",
                "Run both with the same prompts and the same sampling options.",
            )
        if not self.paired_prompts:
            # Two watches are of one kind of traffic. Easier prompts could pass any gate.
            is_unfair = is_gated and bool(probed.exchanges or earlier.results)
            yield (error if is_unfair else warning)(
                "runs-not-paired",
                f"This run and {self.name} have no prompt in common, so their text differs as "
                "well as their servers, and their speeds are not compared.",
                "For a fair comparison, run both with the same prompts and without --watch.",
            )
        elif was_busy or any(each.shared for each in probed.exchanges):
            message = "A server had other traffic, which slows it, so the speeds may not compare."
            yield warning("other-traffic", message, "Probe idle servers.")


def _pairs(done: Sequence[Exchange], earlier: ProbeResult) -> Iterator[Pair]:
    waiting: dict[object, list[StoredPrompt]] = {}
    for each in earlier.results:
        waiting.setdefault(each.prompt.key if each.messages else each.label, []).append(each)
    for sent in done:
        if same := waiting.get(sent.prompt.key) or waiting.get(sent.prompt.label):
            yield sent, same.pop(0)


def _gap(probed: Probed, earlier: ProbeResult) -> PairedDifference | None:
    ours, length = probed.score, earlier.acceptance_length
    if not ours.steps or length is None:
        return None
    if earlier.results:
        by_label = {each.prompt.label: each.prompt.key for each in probed.exchanges}
        theirs = (
            earlier.score_of(x, x.prompt.key if x.messages else by_label.get(x.label, x.label))
            for x in earlier.results
        )
        gap = ours.against(Score(tuple(theirs)))
    else:  # it was watched, and its report keeps only the total
        low, high = earlier.acceptance_interval or (1.0, max(length, _WIDEST_BLOCK))
        count = ours.observations
        gap = PairedDifference.unpaired(ours.length, ours.interval, length, (low, high), count)
    return replace(gap, is_void=gap.is_void or probed.is_void)


def _speeds(pairs: Sequence[Pair], earlier: ProbeResult) -> tuple[float | None, Interval | None]:
    """A conversation's turns are alike, and so are one observation."""
    talks = (sent.prompt.conversation for sent, _ in pairs)
    keyed = [((at,) if talk is None else talk, *pairs[at]) for at, talk in enumerate(talks)]
    ours = pooled((key, (x.tokens, x.seconds)) for key, x, _ in keyed).values()
    theirs = pooled((key, (x.new_tokens, x.seconds)) for key, _, x in keyed if x.seconds).values()
    if not any(tokens for tokens, _ in ours):
        return None, None
    new, new_errors = ratio_errors(ours)
    if len(theirs) < len(ours):  # 0.1.0 kept no time for each prompt
        overall = earlier.tokens_per_second if len(pairs) == len(earlier.results) else None
        return (new / overall if overall else None), None
    old, old_errors = ratio_errors(theirs)
    if not old or len(ours) < 2:
        return (new / old if old else None), None
    half = half_width([a / new - b / old for a, b in zip(new_errors, old_errors, strict=True)])
    return new / old, (new / old * exp(-half), new / old * exp(half))


def _speed_outcome(ratio: Interval | None) -> Outcome:
    if ratio is None or ratio[0] <= 1 <= ratio[1]:
        return "cannot tell apart"
    return "better" if ratio[0] > 1 else "worse"
