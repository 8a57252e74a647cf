"""The search: broad moves on a few tokens until the drafter is alive, then close calls on many."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from dflash_forge.commands.recover.search import masks
from dflash_forge.commands.recover.search.candidate import GROUPS, Candidate
from dflash_forge.commands.recover.search.race import race
from dflash_forge.commands.recover.search.replays import Replays
from dflash_forge.commands.recover.search.rivals import Rivals
from dflash_forge.commands.recover.search.sample import Batch
from dflash_forge.commands.recover.search.scorer import Scorer

# Standard errors by which a rival must win. An unusual value needs real evidence.
ANY, SOME, STRONG = 0.0, 1.0, 3.0
SHORT_BLOCK = 4  # its three drafts carry most of the evidence, at a fraction of the cost
BROAD_BATCHES = 4
BROAD_ROUNDS = 4
SETTLED_GAIN = 0.15  # nats; a broad round that gains less is the last
PROPOSALS = 6
MOST_MOVES = 6  # of one field in one close round
CLOSE_ROUNDS = 3
CLOSE_GAIN = 0.02  # nats; as SETTLED_GAIN
BLOCK_BATCHES = 4
CUT_COST = 0.02  # nats that a drafter may lose by the short block

Moves = Callable[[Candidate], list[Candidate]]


class Climb:
    """`best` is valid at every moment, so the search can be stopped at any."""

    def __init__(
        self,
        scorer: Scorer,
        rivals: Rivals,
        batches: Sequence[Batch],
        usual_masks: Sequence[int],
        announce: Callable[[str], None],
    ) -> None:
        self.scorer, self.rivals, self.batches, self.announce = scorer, rivals, batches, announce
        self.best = rivals.start
        self.block = rivals.start.block  # `best` may be scored at a smaller one
        self.block_ties: tuple[int, ...] = ()
        self.masks = list(usual_masks)
        self.searches_mask = scorer.drafter.vocabulary.mask_row is None

    @property
    def found(self) -> Candidate:
        return self.best.but(block_size=self.block)

    def broadly(self, other_starts: Sequence[Candidate]) -> None:
        scorer, block = self.scorer, min(self.block, SHORT_BLOCK)
        self.best = self.best.but(block_size=block)
        if self.searches_mask:
            self.masks += masks.rows_the_weights_know(scorer.drafter, 2 * PROPOSALS)
        for number in range(BROAD_ROUNDS):
            # Fresh batches each round, so that no luck of one sample is kept.
            at = number * BROAD_BATCHES % len(self.batches)
            batches = [*self.batches[at:], *self.batches[:at]][:BROAD_BATCHES]
            before = self.best
            scorer.calibrate(before, batches[:1])
            steps = self._broad_steps(batches, number)
            if number == 0:
                steps.insert(0, (lambda _: [s.but(block_size=block) for s in other_starts], SOME))
            for moves, bar in steps:
                self.announce(f"Broad search, round {number + 1}")
                self.best = race(scorer, self.best, moves(self.best), batches, bar=bar)
            if number and scorer.margin(self.best, before, batches).nats < SETTLED_GAIN:
                return

    def _broad_steps(self, batches: Sequence[Batch], number: int) -> list[tuple[Moves, float]]:
        def mask_moves(best: Candidate) -> list[Candidate]:
            if not self.searches_mask:
                return []
            proposed = masks.rows_by_descent(self.scorer, best, batches, PROPOSALS)
            # The first ones get a second chance, now that the other fields are nearer the truth.
            return self.rivals.masks(best, [*self.masks, *proposed])

        def tap_moves(best: Candidate, slot: int) -> list[Candidate]:
            # Neighbouring layers are alike, so a round tries every second one.
            moves = self.rivals.taps(best, slot)
            return moves[number % 2 :: 2] + moves[-2:] + moves[:1]

        slots = reversed(range(len(self.best.taps)))
        return [
            (mask_moves, SOME),
            (self.rivals.thetas, SOME),
            (self.rivals.rotations, STRONG),
            *((partial(tap_moves, slot=slot), SOME) for slot in slots),
            (self.rivals.layouts, STRONG),
        ]

    def closely(self, *, start_is_given: bool) -> None:
        rivals = self.rivals
        self.scorer.calibrate(self.best, self.batches[:2])
        self._choose_block()
        self._drop_needless_layout()
        if self.searches_mask:
            self.masks += masks.rows_by_descent(self.scorer, self.best, self.batches, PROPOSALS)
        slots = reversed(range(len(self.best.taps)))
        taps = [(partial(rivals.taps, slot=slot, within=1), ANY) for slot in slots]
        again: list[tuple[Moves, float]] = [*taps, (self._usual_thetas, ANY)]
        steps: list[tuple[Moves, float]] = [
            (rivals.layouts, STRONG),
            (rivals.windows, SOME),
            (self._mask_moves, SOME),
            (rivals.scalings, STRONG),
            (rivals.shifts, SOME),
            *again,
        ]
        for number in range(CLOSE_ROUNDS):
            before = self.best
            self._walk(again if number else steps, f"Close calls, round {number + 1}")
            if self.scorer.margin(self.best, before, self.batches[:8]).nats < CLOSE_GAIN:
                break
        unusual: list[Moves] = [
            rivals.near_thetas,
            partial(rivals.windows, rare=True),
            rivals.epsilons,
        ]
        self._walk([(moves, STRONG) for moves in unusual], "Unusual values")
        self._drop_needless_layout()
        self._keep_what_ties(start_is_given)

    def draft_more(self, replays: Replays) -> None:
        found = replays.drafting_more(self.found, (8, max(self.block_ties, default=0), 16))
        self.best, self.block = found.but(block_size=self.best.block), found.block

    def _walk(self, steps: Sequence[tuple[Moves, float]], stage: str) -> None:
        """Follow each kind of move for as long as it wins."""
        for moves, bar in steps:
            self.announce(stage)
            for _ in range(MOST_MOVES):
                before = self.best
                self.best = self._race(before, moves(before), bar)
                if self.best is before:
                    break

    def _race(self, holder: Candidate, rivals: Sequence[Candidate], bar: float) -> Candidate:
        return race(self.scorer, holder, rivals, self.batches, bar=bar, first=2)

    def _choose_block(self) -> None:
        """The most usual size at which the first drafts are as good as at any."""
        self.announce("Trying block sizes")
        scorer, batches, short = self.scorer, self.batches[:BLOCK_BATCHES], self.best
        sizes = self.rivals.blocks(short)
        scorer.score(sizes, batches)
        ties = [
            size.block
            for size in sizes
            if not any(scorer.margin(other, size, batches).z > STRONG for other in sizes)
        ]
        self.block, self.block_ties = (ties or [self.block])[0], tuple(ties)
        loss = scorer.margin(self.found, short, batches)
        if loss.nats > CUT_COST and loss.z > STRONG:
            self.best = self.found

    def _usual_thetas(self, best: Candidate) -> list[Candidate]:
        usual = [rival.spec.rope_theta for rival in self.rivals.thetas(best)]
        return [rival for rival in self.rivals.near_thetas(best) if rival.spec.rope_theta in usual]

    def _mask_moves(self, best: Candidate) -> list[Candidate]:
        if not self.searches_mask:
            return []
        nearest = masks.rows_nearest(self.scorer.drafter, best.spec.mask_token_id, PROPOSALS)
        return self.rivals.masks(best, [*nearest, *self.masks])

    def _drop_needless_layout(self) -> None:
        """Drop causality or a window chosen while other fields were wrong, unless it still wins."""
        self.best = self._race(self.best.but(is_causal=None), [self.best], STRONG)
        for layer in range(len(self.best.spec.causal)):
            self.best = self._race(self.rivals.unslid(self.best, layer), [self.best], STRONG)

    def _keep_what_ties(self, start_is_given: bool) -> None:
        """A starting value stays unless the evidence is against it."""
        start = self.rivals.start
        for names in GROUPS:
            self.announce("Comparing with the start")
            self.best = self._race(self.best.taking(names, start), [self.best], 2 * SOME)
        for slot, layer in enumerate(start.layers if start_is_given else ()):
            kept = self.best.with_tap(slot, layer)
            if sum(a != b for a, b in zip(kept.layers, self.best.layers, strict=True)) == 1:
                self.best = self._race(kept, [self.best], SOME)
