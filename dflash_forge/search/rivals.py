"""The other values that each field could have. Within a list, the more usual come first."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import product
from math import log, sqrt

from dflash_forge.config.model import FULL, SLIDING
from dflash_forge.drafters.registry import variant_named
from dflash_forge.search.candidate import ANCHOR, NAMED_FIELDS, Candidate
from dflash_forge.targets.facts import TargetFacts
from dflash_forge.targets.model import NORMED

USUAL_THETAS = (1e4, 1e5, 5e5, 1e6, 1e7)
RARE_THETAS = (1e3, 4e3, 2.5e4, 5e4, 2.5e5, 2e6, 5e6, 2.5e7, 1e8)
BLOCKS = (16, 8, 12, 10, 7, 6, 5, 4)
USUAL_WINDOW = 2048


@dataclass(frozen=True)
class Rivals:
    """Each method gives variations of a candidate in one respect."""

    start: Candidate
    target: TargetFacts
    length: int  # of the longest traced text

    def taps(self, best: Candidate, slot: int, *, within: int | None = None) -> list[Candidate]:
        """The slot at each layer that no other reads, the last one raw and normed."""
        own, others = best.taps[slot], {*best.taps[:slot], *best.taps[slot + 1 :]}
        layers = [
            layer
            for layer in range(best.depth)
            if layer not in others and (within is None or abs(layer - own) <= within)
        ]
        if best.depth - 1 in layers:
            layers.append(NORMED)
        return [best.with_tap(slot, layer) for layer in layers]

    def last_tap(self, best: Candidate) -> list[Candidate]:
        """The last layer before and after the final norm, if it is tapped."""
        return [replace(best, raw_last=not best.raw_last)] if best.depth - 1 in best.taps else []

    def named(self, best: Candidate) -> list[Candidate]:
        """What the variant names. The anchor's slot may draft in any: no tensor shows it."""
        spec = best.spec
        conventions = variant_named(spec.variant_keys.name).conventions
        usual = conventions(spec.num_hidden_layers) if conventions else {}
        rivals = [
            best.but(**{name: value})
            for name in NAMED_FIELDS
            if name in usual
            for value in (self.start.stated(name), usual[name].value, *usual[name].alternatives)
        ]
        if ANCHOR not in usual:
            rivals.append(best.but(**{ANCHOR: None if spec.sample_from_anchor else True}))
        return rivals

    def embedding_scales(self, best: Candidate) -> list[Candidate]:
        """Gemma multiplies its embeddings by the root of their size. Trainers differ on that."""
        scales = (self.start.stated("input_embedding_scale"), sqrt(self.target.hidden_size), 1.0)
        return [best.but(input_embedding_scale=scale) for scale in scales]

    def thetas(self, best: Candidate, *, rare: bool = False) -> list[Candidate]:
        usual = (self.start.spec.rope_theta, self.target.rope_theta, *USUAL_THETAS)
        values = dict.fromkeys(float(value) for value in (RARE_THETAS if rare else usual) if value)
        return [best.but(rope_theta=_whole(value)) for value in values]

    def near_thetas(self, best: Candidate) -> list[Candidate]:
        """The next value of all on each side, and the next usual one."""
        own = best.spec.rope_theta

        def distance(rival: Candidate) -> float:
            return log(rival.spec.rope_theta / own)

        usual, near = self.thetas(best), []
        for values, side in product((usual, usual + self.thetas(best, rare=True)), (-1, 1)):
            beyond = [rival for rival in values if side * distance(rival) > 0]
            near += sorted(beyond, key=lambda rival: abs(distance(rival)))[:1]
        return near

    def usual_thetas(self, best: Candidate) -> list[Candidate]:
        usual = [rival.spec.rope_theta for rival in self.thetas(best)]
        return [rival for rival in self.near_thetas(best) if rival.spec.rope_theta in usual]

    def scalings(self, best: Candidate) -> list[Candidate]:
        longest = best.spec.max_position_embeddings
        own = best.spec.rope_scaling or {}
        original = "original_max_position_embeddings"
        llama = {"rope_type": "llama3", "low_freq_factor": 0.25, "high_freq_factor": 1.0}
        values = [
            None,
            self.start.spec.rope_scaling,
            self.target.rope_scaling if _runs_anywhere(self.target) else None,
            *(
                {"rope_type": "yarn", "factor": f, original: max(int(longest / f), 1)}
                for f in (4.0, 32.0)
            ),
            {"rope_type": "linear", "factor": 2.0},
            # This one bends only the slowest rotations, so short texts rightly cannot rule it out.
            {**llama, "factor": 8.0, original: longest - 1},
        ]
        for key in ("factor", original):
            if isinstance(value := own.get(key), int | float) and value >= 2:
                values += [{**own, key: type(value)(value * step)} for step in (0.5, 2)]
        return [best.but(rope_scaling=value) for value in values]

    def rotations(self, best: Candidate) -> list[Candidate]:
        """The other RoPE style; and RoPE on all dimensions, or on as many as the target's."""
        return [
            best.but(rope_is_neox_style=False if best.spec.rope_is_neox_style else None),
            best.but(partial_rotary_factor=None),
            best.but(partial_rotary_factor=self.target.partial_rotary_factor),
        ]

    def epsilons(self, best: Candidate) -> list[Candidate]:
        values = (self.start.spec.rms_norm_eps, self.target.rms_norm_eps, 1e-6, 1e-5)
        return [best.but(rms_norm_eps=value) for value in values if value]

    def blocks(self, best: Candidate) -> list[Candidate]:
        return [best.but(block_size=size) for size in dict.fromkeys((self.start.block, *BLOCKS))]

    def layouts(self, best: Candidate) -> list[Candidate]:
        """Which layers slide and which are causal, at a few windows."""
        own = best.spec.layer_types
        count = len(own)
        patterns = [
            (FULL,) * count,
            (SLIDING,) * (count - 1) + (FULL,),
            (SLIDING,) * count,
            own,
            *(
                (*own[:at], FULL if own[at] == SLIDING else SLIDING, *own[at + 1 :])
                for at in range(count)
            ),
        ]
        windows = [
            self._long_window,
            *([best.spec.sliding_window] if best.spec.slides else [64, 16]),
        ]
        return [
            best.but(
                layer_types=kinds,
                sliding_window=window if SLIDING in kinds else None,
                is_causal=causal,
            )
            for causal, window, kinds in product(
                (None, False, True), windows, dict.fromkeys(patterns)
            )
        ]

    def unslid(self, best: Candidate, layer: int) -> Candidate:
        kinds = tuple(
            FULL if at == layer else kind for at, kind in enumerate(best.spec.layer_types)
        )
        window = best.spec.sliding_window if SLIDING in kinds else None
        return best.but(layer_types=kinds, sliding_window=window)

    def windows(self, best: Candidate, *, rare: bool = False) -> list[Candidate]:
        """Powers of two; with `rare`, the sizes around this one."""
        if not (own := best.spec.sliding_window):
            return []
        sizes = [self._long_window, *(1 << n for n in range(2, self.length.bit_length()))]
        if rare:
            steps = (2,) if own >= self.length else (0.625, 0.75, 0.875, 1.125, 1.25, 1.5)
            sizes = [max(1, round(own * step)) for step in steps]
        return [best.but(sliding_window=size) for size in sizes]

    @property
    def _long_window(self) -> int:
        """One that the traced texts do not reach."""
        stated = self.start.spec.sliding_window or 0
        return stated if stated > self.length else max(USUAL_WINDOW, 2 << self.length.bit_length())


def _whole(value: float) -> float:
    return int(value) if value.is_integer() else value


def _runs_anywhere(target: TargetFacts) -> bool:
    """Other kinds of scaling hold a factor for each dimension of the target's own heads."""
    return (target.rope_scaling or {}).get("rope_type") in ("yarn", "llama3", "linear")
