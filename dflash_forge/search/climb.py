"""The search: broad moves on a few tokens until the drafter is alive, then close calls on many."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from dflash_forge.commands.recover.peak import Peak
from dflash_forge.search.candidate import GROUPS, TAPS, Candidate
from dflash_forge.search.mask_search import MaskSearch
from dflash_forge.search.race import ANY, CONFLICT, SOME, STRONG, race
from dflash_forge.search.replays import Replays
from dflash_forge.search.rivals import Rivals
from dflash_forge.search.sample import Batch
from dflash_forge.search.scorer import Scorer

SHORT_BLOCK = 4  # its three drafts carry most of the evidence, at a fraction of the cost
BROAD_BATCHES = 4
BROAD_ROUNDS = 4
SETTLED_GAIN = 0.15  # nats; a broad round that gains less is the last
MOST_MOVES = 6  # of one field
BLOCK_BATCHES = 3
CUT_COST = 0.02  # nats that a drafter may lose by the short block

Moves = Callable[[Candidate], list[Candidate]]


class Climb:
    """`best` is valid at every moment, so the search can be stopped at any."""

    def __init__(
        self,
        scorer: Scorer,
        rivals: Rivals,
        batches: Sequence[Batch],
        peaks: Sequence[Peak],
        usual_masks: Sequence[int],
        announce: Callable[[str], None],
    ) -> None:
        self.scorer, self.rivals, self.batches, self.announce = scorer, rivals, batches, announce
        self.best = rivals.start
        self.block = rivals.start.block  # `best` may be scored at a smaller one
        self.block_ties: tuple[int, ...] = ()
        self.masks = MaskSearch(scorer, usual_masks)
        self.open_slots = [slot for slot, peak in enumerate(peaks) if not peak.is_clear]

    @property
    def found(self) -> Candidate:
        return self.best.but(block_size=self.block)

    def broadly(self, other_starts: Sequence[Candidate]) -> None:
        scorer, rivals, block = self.scorer, self.rivals, min(self.block, SHORT_BLOCK)
        self.best = self.best.but(block_size=block)
        steps: list[tuple[Moves, float]] = [
            (lambda _: [start.but(block_size=block) for start in other_starts], SOME),
            (rivals.named, STRONG),
            (rivals.embedding_scales, STRONG),
            (rivals.thetas, SOME),
            (rivals.rotations, STRONG),
            (rivals.last_tap, SOME),
            *((partial(rivals.taps, slot=slot), SOME) for slot in reversed(self.open_slots)),
            (rivals.layouts, STRONG),
        ]
        for number in range(BROAD_ROUNDS):
            self.announce(f"Broad search, round {number + 1}")
            # Fresh batches each round, so that no luck of one sample is kept.
            at = number * BROAD_BATCHES % len(self.batches)
            batches = [*self.batches[at:], *self.batches[:at]][:BROAD_BATCHES]
            scorer.calibrate(self.best, batches[:1])
            before = self.best
            self.best = self.masks.choose(self.best, batches)
            if number == 0 and not self.open_slots:
                before = self.best  # the steps below already profit from the new mask
            for moves, bar in steps[1:] if number else steps:
                self.announce(f"Broad search, round {number + 1}")
                self.best = race(scorer, self.best, moves(self.best), batches, bar=bar)
            if scorer.margin(self.best, before, batches).nats < SETTLED_GAIN:
                return

    def closely(self) -> None:
        rivals = self.rivals
        self.announce("Close calls")
        self.scorer.calibrate(self.best, self.batches[:2])
        self._drop_needless_layout()
        self._walk(rivals.layouts, STRONG)
        self._walk(rivals.windows, SOME)
        self._choose_block()
        self.announce("Close calls")
        self.best = self.masks.choose(self.best, self.batches, descend=True)
        self._walk(rivals.last_tap, ANY)
        for slot in reversed(range(len(self.best.taps))):
            neighbours = partial(rivals.taps, slot=slot, within=1)
            if slot in self.open_slots:
                self._walk(neighbours, ANY)
            else:
                self._walk(neighbours, STRONG, least=CONFLICT)
        for moves in (rivals.named, rivals.embedding_scales, rivals.scalings, rivals.epsilons):
            self._walk(moves, STRONG)
        self._drop_needless_layout()
        self._keep_what_ties()

    def at_a_distance(self, batches: Sequence[Batch], *, start_is_given: bool) -> None:
        """Theta and the window. They change few predictions, so `batches` hold every position."""
        rivals = self.rivals
        walk = partial(self._walk, batches=batches, stage="Trying theta and windows", by_hits=True)
        walk(rivals.windows, SOME)
        walk(rivals.usual_thetas, ANY)
        walk(rivals.near_thetas, STRONG)
        walk(partial(rivals.windows, rare=True), STRONG)
        if start_is_given:
            given = self.best.taking(("rope_theta",), rivals.start)
            self.best = race(self.scorer, given, [self.best], batches, bar=2 * SOME, by_hits=True)

    def draft_more(self, replays: Replays) -> None:
        sizes = (8, max(self.block_ties, default=0), 16)
        found = replays.drafting_more(self.found, sizes, self.rivals.start.block)
        self.best, self.block = found.but(block_size=self.best.block), found.block

    def _walk(
        self,
        moves: Moves,
        bar: float,
        *,
        least: float = 0.0,
        batches: Sequence[Batch] = (),
        stage: str = "Close calls",
        by_hits: bool = False,
    ) -> None:
        """Follow one kind of move for as long as it wins."""
        for _ in range(MOST_MOVES):
            self.announce(stage)
            before = self.best
            self.best = race(
                self.scorer,
                before,
                moves(before),
                batches or self.batches,
                bar=bar,
                least=least,
                first=8 if by_hits else 2,
                by_hits=by_hits,
            )
            if self.best is before:
                return

    def _prefer(self, plainer: Candidate, bar: float) -> None:
        self.best = race(self.scorer, plainer, [self.best], self.batches, bar=bar, first=2)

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

    def _drop_needless_layout(self) -> None:
        """Drop causality or a window chosen while other fields were wrong, unless it still wins."""
        self._prefer(self.best.but(is_causal=None), STRONG)
        for layer in range(len(self.best.spec.causal)):
            self._prefer(self.rivals.unslid(self.best, layer), STRONG)

    def _keep_what_ties(self) -> None:
        """A starting value stays unless the evidence is against it. The weights chose the mask."""
        start = self.rivals.start
        self.announce("Comparing with the start")
        for names in GROUPS:
            if names not in ((TAPS,), ("mask_token_id",)):
                self._prefer(self.best.taking(names, start), 2 * SOME)
        for slot in self.open_slots:
            if start.taps[slot] not in self.best.taps:
                self._prefer(self.best.with_tap(slot, start.layers[slot]), SOME)
