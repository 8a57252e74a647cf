"""The search: broad moves on a few tokens until the drafter is alive, then close calls on many."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import inf

from dflash_forge.config.model import FULL
from dflash_forge.drafters.dflash.model import DFlashModel
from dflash_forge.drafters.reading import Reading
from dflash_forge.measure.runner import Runner
from dflash_forge.measure.score import Score
from dflash_forge.rules.verdict import DEAD
from dflash_forge.search.block_size import trained_size
from dflash_forge.search.budget import COSTING, SEARCHING, Budget, Stopped
from dflash_forge.search.masks import Masks
from dflash_forge.search.outcome import (
    BLOCK,
    ON_RECORD,
    PROOF,
    SMALLEST_MARGIN,
    Outcome,
    Trial,
    Trials,
    confirm,
)
from dflash_forge.search.rivals import (
    DRAFT_FIELDS,
    GROUPS,
    MASK,
    TAPS,
    USUAL_BLOCKS,
    Correction,
    Rivals,
    Start,
    differences,
    stated,
    taking,
    with_layout,
    with_tap,
)
from dflash_forge.search.smooth_score import (
    ANY,
    CONFLICT,
    SHORT_BLOCK,
    SOME,
    STRONG,
    SmoothScorer,
    race,
    reads_the_target,
    split,
)
from dflash_forge.search.taps import Peak, likeliest_taps, with_peaks
from dflash_forge.targets.weights import quiet_transformers

CUT_COST = 0.02  # nats that a drafter may lose by the short block
BROAD_ROUNDS = 4
SETTLED_GAIN = 0.15  # nats; a broad round that gains less is the last
MOST_MOVES = 6  # of one field
BROAD_BATCHES, BLOCK_BATCHES, GLANCE_BATCHES, COST_BATCHES = 4, 3, 2, 24
DRAFTING_PROMPTS = 12
WORTH_DRAFTING = 0.02  # the gain in acceptance length that pays for a longer or wider draft
STILL_DRAFTING = 0.1  # a block that gains this much on the estimated one discredits the estimate
REPLAYED_PROMPTS, HURRIED_PROMPTS = 64, 8  # for the last measurement; once time is up

Moves = Callable[[Rivals], list[Reading]]


class Climb:
    """`best` is valid at every moment, so the search can be stopped at any."""

    def __init__(self, runner: Runner, start: Start, peaks: Sequence[Peak], budget: Budget) -> None:
        """The runner's trace must hold every layer."""
        self.runner, self.start, self.peaks, self.budget = runner, start, peaks, budget
        on_cpu = runner.placement.home.type == "cpu"
        self.searched, self.held_out = split(runner.trace, budget.prompts, on_cpu=on_cpu)
        model = runner.load(start.reading)
        assert isinstance(model, DFlashModel)  # no other kind has a starting point
        prompts = self.searched.prompts + self.held_out.prompts
        self.scorer = SmoothScorer(model, runner.trace, prompts)
        self.masks = Masks(model, start.masks)
        self.best = self.first = with_peaks(start.reading, peaks)
        self.block = self.first.config.block_size  # `best` may be scored at a smaller one
        self.block_ties: tuple[int, ...] = ()
        self.block_range = range(0)  # the sizes that it may have been trained at
        self.open_slots = [slot for slot, peak in enumerate(peaks) if not peak.is_clear]
        self.trials = Trials()
        self._dense = self.searched.dense + self.held_out.dense
        self._replay = partial(runner.score, progress=lambda *_: self._announce())

    @quiet_transformers()  # it logs remarks on rival RoPE settings, which are not the user's
    def run(self) -> Outcome:
        is_complete = False
        self.scorer.must_stop = partial(self.budget.spent, SEARCHING)
        with suppress(Stopped):
            self._broadly()
            if reads_the_target(self.scorer, self.best, self.searched.batches[::-1]):
                self._closely()
                self._at_a_distance()
                self._draft_more()
                self._confirm()
            is_complete = True
        self.scorer.must_stop = lambda: False
        return self._outcome(is_complete)

    @property
    def found(self) -> Reading:
        return self.best.changed(block_size=self.block)

    @property
    def rivals(self) -> Rivals:
        return Rivals(self.best, self.runner.target.facts, self.scorer.length, self.first)

    def _broadly(self) -> None:
        scorer, every, block = self.scorer, self.searched.batches, min(self.block, SHORT_BLOCK)
        self.best = self.best.changed(block_size=block)
        starts = [self.first.changed(target_layer_ids=likeliest_taps(self.peaks))]
        starts += [with_peaks(other, self.peaks) for other in self.start.others]
        steps: list[tuple[Moves, float]] = [
            (lambda _: [start.changed(block_size=block) for start in starts], SOME),
            (Rivals.named, STRONG),
            (Rivals.embedding_scales, STRONG),
            (Rivals.thetas, SOME),
            (Rivals.rotations, STRONG),
            (Rivals.last_tap, SOME),
            *((partial(Rivals.taps, slot=slot), SOME) for slot in reversed(self.open_slots)),
            (Rivals.layouts, STRONG),
        ]
        for number in range(BROAD_ROUNDS):
            self._announce(f"Broad search, round {number + 1}")
            # Fresh batches each round, so that no luck of one sample is kept.
            at = number * BROAD_BATCHES % len(every)
            batches = [*every[at:], *every[:at]][:BROAD_BATCHES]
            scorer.calibrate(self.best, batches[:1])
            before = self.best
            # A second round means that the weights' mask did not bring the drafter to life.
            self.best = self.masks.choose(scorer, self.best, batches, descend=number > 0)
            if number == 0 and not self.open_slots:
                before = self.best  # the steps below already profit from the new mask
            for moves, bar in steps[1:] if number else steps:
                self._announce()
                self.best = race(scorer, self.best, moves(self.rivals), batches, bar=bar)
            if scorer.margin(self.best, before, batches).nats < SETTLED_GAIN:
                return

    def _closely(self) -> None:
        self._announce("Close calls")
        self.scorer.calibrate(self.best, self.searched.batches[:2])
        self._drop_needless_layout()
        self._walk(Rivals.layouts, STRONG)
        self._walk(Rivals.windows, SOME)
        self._choose_block()
        self._announce("Close calls")
        self.best = self.masks.choose(self.scorer, self.best, self.searched.batches, descend=True)
        self._walk(Rivals.last_tap, ANY)
        for slot in reversed(range(len(self.peaks))):
            bar, least = (ANY, 0.0) if slot in self.open_slots else (STRONG, CONFLICT)
            self._walk(partial(Rivals.taps, slot=slot, within=1), bar, least=least)
        for moves in (Rivals.named, Rivals.embedding_scales, Rivals.scalings, Rivals.epsilons):
            self._walk(moves, STRONG)
        self._drop_needless_layout()
        self._keep_what_ties()

    def _drop_needless_layout(self) -> None:
        """Drop causality or a window chosen while other fields were wrong, unless it still wins."""
        self._prefer(self.best.changed(is_causal=None), STRONG)
        for layer in range(self.best.config.num_hidden_layers):
            kinds = list(self.best.config.layer_types)
            kinds[layer] = FULL
            self._prefer(with_layout(self.best, kinds, self.best.config.sliding_window), STRONG)

    def _choose_block(self) -> None:
        """The most usual size at which the first drafts are as good as at any."""
        self._announce("Trying block sizes")
        scorer, batches = self.scorer, self.searched.batches[:BLOCK_BATCHES]
        sizes = self.rivals.blocks()
        scorer.score(sizes, batches)
        self.block_ties = tuple(
            size.config.block_size
            for size in sizes
            if not any(scorer.margin(other, size, batches).z > STRONG for other in sizes)
        )
        self.block = (*self.block_ties, self.block)[0]
        loss = scorer.margin(self.found, self.best, batches)
        if loss.nats > CUT_COST and loss.z > STRONG:
            self.best = self.found

    def _keep_what_ties(self) -> None:
        """A starting value stays unless the evidence is against it. The weights chose the mask."""
        self._announce("Comparing with the start")
        for names in GROUPS:
            if names not in ((TAPS,), (MASK,)):
                self._prefer(taking(self.best, names, self.first), 2 * SOME)
        for slot in self.open_slots:
            if self.first.config.target_layer_ids[slot] not in self.best.config.target_layer_ids:
                self._prefer(with_tap(self.best, slot, self.first.layers[slot]), SOME)

    def _at_a_distance(self) -> None:
        """Theta and the window change few predictions, so every position of every reply counts."""
        self._announce("Trying theta and windows")
        self._walk(Rivals.windows, SOME, dense=True)
        self._walk(partial(Rivals.near_thetas, rare=False), ANY, dense=True)
        self._walk(Rivals.near_thetas, STRONG, dense=True)
        self._walk(Rivals.near_windows, STRONG, dense=True)
        if self.start.origin:
            given, batches = taking(self.best, ["rope_theta"], self.first), self._dense
            self.best = race(self.scorer, given, [self.best], batches, bar=2 * SOME, by_hits=True)

    def _draft_more(self) -> None:
        self._announce("Trying longer drafts")
        score = partial(self._replay, prompts=self.searched.prompts[:DRAFTING_PROMPTS])
        sizes, rows = {*USUAL_BLOCKS, max(self.block_ties, default=0)}, len(self.scorer.model.head)
        self._estimate_block(score)
        sizes = set() if self.block_range else sizes
        found = drafting_more(self.found, score, sizes, self.first.config.block_size, rows)
        self.best, self.block = taking(found, ["block_size"], self.best), found.config.block_size

    def _estimate_block(self, score: Callable[[Reading], Score]) -> None:
        """Drafts past the trained size cost more time than they gain, so that size serves well."""
        prompts, start = self.searched.prompts + self.held_out.prompts, self.start.fields[BLOCK]
        if not (estimate := trained_size(self.scorer, self.best, prompts)):
            return
        sizes = estimate.within
        if start.value not in sizes and start.source in ON_RECORD:
            return
        block = start.value if start.value in sizes else estimate.likeliest
        trained, longest = (self.best.changed(block_size=n) for n in (block, max(2 * block, 16)))
        if score(longest).length < (1 + STILL_DRAFTING) * score(trained).length:
            self.block, self.block_range = block, sizes

    def _confirm(self) -> None:
        best, rivals, fold = self.best, self.rivals, self.held_out
        nearest = rivals.nearest(self.masks.rivals(best.config.mask_token_id), self.open_slots)
        # After a fine-tune the given tap can be the true one, however far it is from the peak.
        given = enumerate(self.start.reading.layers if self.start.origin else ())
        moved = [with_tap(best, slot, layer) for slot, layer in given if layer not in best.layers]
        nearest += [each for each in moved if each not in nearest]
        indistinct = [Trial(best, rival) for rival in rivals.indistinct()]
        self.trials = Trials([Trial(best, rival) for rival in nearest] + indistinct)
        for slot in set(range(len(self.peaks))) - set(self.open_slots):
            for trial in self.trials.on_slot(slot):
                trial.is_check = trial.rival.config[TAPS] != best.config[TAPS]
        glance = fold.batches[:GLANCE_BATCHES]
        for trial in indistinct:  # never raced, but the report gives each runner-up's margin
            trial.margin = self.scorer.margin(best, trial.rival, glance, by_prompt=True)
            trial.closed = True
        announce = partial(self._announce, "Confirming on other prompts")
        confirm(self.scorer, self.trials, fold, announce)

    def _walk(self, moves: Moves, bar: float, *, least: float = 0.0, dense: bool = False) -> None:
        """Follow one kind of move for as long as it wins."""
        batches, first = (self._dense, 8) if dense else (self.searched.batches, 2)
        contest = partial(race, self.scorer, bar=bar, least=least, first=first, by_hits=dense)
        for _ in range(MOST_MOVES):
            self._announce()
            before, self.best = self.best, contest(self.best, moves(self.rivals), batches)
            if self.best is before:
                return

    def _prefer(self, plainer: Reading, bar: float) -> None:
        self.best = race(self.scorer, plainer, [self.best], self.searched.batches, bar=bar, first=2)

    def _announce(self, stage: str | None = None) -> None:
        """The passes to expect are a fit to the runs in docs/figures.md."""
        self._stage: str = stage or self._stage
        raced, fold = len(self.open_slots) * len(self.peaks[0].scores), self.searched
        expected = 8 * raced + 5 * len(fold.dense) + 45 * len(fold.batches) ** 0.7
        done = self.scorer.passes
        self.runner.progress(self._stage, done, round(max(expected, 1.1 * done)))

    def _outcome(self, is_complete: bool) -> Outcome:
        self._announce("Measuring acceptance")
        prompts = self.held_out.prompts[: REPLAYED_PROMPTS if is_complete else HURRIED_PROMPTS]
        score = partial(self._replay, prompts=prompts)
        mask, *twins = self.masks.twins(self.best.config.mask_token_id)
        best = found = self.found.changed(mask_token_id=mask)
        # No config can say how the last layer is read, so the start is not blamed for that.
        is_raw = found.config.num_target_layers - 1 in found.layers
        before = self.start.reading.changed(raw_last_tap=is_raw)
        if self.start.origin:
            # It stays if it accepts more. Against clear peaks, its taps must do so clearly.
            block = {BLOCK: self.block} if self.block_range else {}  # a longer one always would
            given, mended = (
                before.changed(**block),
                self.first.changed(raw_last_tap=is_raw, **block),
            )
            gain = score(found).against(score(given))
            if gain.is_clear and gain.value < 0:
                best = given
            elif score(found).against(score(mended)).value < 0:
                best = mended
        is_own_text = self.runner.trace.texts.is_own
        accepts = score(best).length > DEAD or not is_own_text
        is_alive = accepts and reads_the_target(self.scorer, self.best, self.held_out.batches)
        outcome = Outcome(
            start=self.start,
            target=self.runner.target.facts,
            found=found,
            best=best,
            is_alive=is_alive,
            is_complete=is_complete,
            is_own_text=is_own_text,
            score=score(best),
            start_score=score(before),
            changes=(),
            peaks=self.peaks,
            trials=self.trials,
            mask_twins=tuple(sorted(twins)),
            mask_is_known=bool({mask, *twins} & set(self.masks.known)),
            block_ties=self.block_ties,
            block_range=self.block_range,
            length=self.scorer.length,
            searched=self.searched,
            held_out=self.held_out,
            passes=self.scorer.passes,
        )
        changes = self._changes(outcome, before, score) if self.start.origin and is_alive else ()
        return replace(outcome, changes=tuple(changes))

    def _changes(
        self, outcome: Outcome, given: Reading, score: Callable[[Reading], Score]
    ) -> Iterator[Correction]:
        """What each of the user's values costs, with every other field as found."""
        batches, best = self.held_out.batches[:COST_BATCHES], outcome.best
        changed = differences(given, best)
        for group in (*GROUPS, *((name,) for name in DRAFT_FIELDS)):
            if not set(group) & set(changed) or self.budget.spent(COSTING):
                continue
            names = [name for name in group if name in differences(self.found, given)]
            cost = score(self.found).against(score(taking(self.found, group, given)))
            ours = self.found if group == ("block_size",) else self.best
            margin = self.scorer.margin(ours, taking(ours, group, given), batches, by_prompt=True)
            by_score = margin.z >= PROOF and margin.nats >= SMALLEST_MARGIN
            old = {name: stated(given, name) for name in names}
            new = {name: stated(best, name) for name in names}
            wrong = outcome.is_wrong(old, costs=cost.outcome == "better", scores_worse=by_score)
            yield Correction(old, new, cost, margin.nats, wrong)


def drafting_more(
    best: Reading, score: Callable[[Reading], Score], sizes: set[int], start: int, rows: int
) -> Reading:
    """A short block scores well on the drafts that it makes; only acceptance shows the rest.

    Any gain is reason enough to go back toward the block size of the `start`.
    """
    steps = [{"block_size": size} for size in sorted(sizes) if size > best.config.block_size]
    if top_k := best.config.get("selector_top_k"):
        steps += [{"selector_top_k": k} for k in (16, 32) if top_k < k <= rows]
    for step in steps:
        gain = score(best.changed(**step)).against(score(best))
        pays = gain.is_clear and gain.value > WORTH_DRAFTING * score(best).length
        if pays or (gain.value > 0 and step.get("block_size", inf) <= start):
            best = best.changed(**step)
    return best
