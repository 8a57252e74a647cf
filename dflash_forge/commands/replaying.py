"""Drafters on a trace, one in memory at a time. compare and tune share this; it needs torch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from dflash_forge.commands.runnable import Runnable
from dflash_forge.commands.tracing import Tracer
from dflash_forge.core.findings import Finding
from dflash_forge.core.progress import silent
from dflash_forge.core.writing import Output
from dflash_forge.drafters.dflash.model import Drafter
from dflash_forge.drafters.layers.cpu_products import lay_out_for_blocks
from dflash_forge.drafters.layers.widening import widened_products
from dflash_forge.drafters.loader import check_drafter, load_drafter
from dflash_forge.measure.breakdown import Replayed
from dflash_forge.measure.finite import FiniteCheck
from dflash_forge.measure.live import shared_tables
from dflash_forge.measure.replay import replay
from dflash_forge.measure.tree import replay_trees
from dflash_forge.targets.model import NORMED, layers_for
from dflash_forge.targets.threads import spare_threads


class Replayer:
    """Holds the target's embedding and head, which all the drafters share."""

    def __init__(self, tracer: Tracer, drafters: Sequence[Runnable], raw_last_tap: bool) -> None:
        for each in drafters:
            check_drafter(each.checkpoint, each.spec)  # before the target's minutes
        self.tracer, self.drafters, self.raw_last_tap = tracer, drafters, raw_last_tap
        largest = max((each.checkpoint for each in drafters), key=lambda each: each.size)
        self.placement = tracer.placement_for([largest])
        self.tables = shared_tables(tracer.files, self.placement)
        self.finite = FiniteCheck()

    @contextmanager
    def tracing(self, save: Output | None) -> Iterator[None]:
        """One run of the target, keeping the layers that any of the drafters reads."""
        depth = self.tracer.files.facts.num_hidden_layers
        tapped = sorted({layer for each in self.drafters for layer in self.layers_of(each)})
        with (
            self.tracer.trace([*range(depth), NORMED] if save else tapped, save) as self.trace,
            widened_products(self.placement.home, self.placement.drafter_dtype),
            spare_threads() as self.threads,
        ):
            yield

    def layers_of(self, drafter: Runnable) -> tuple[int, ...]:
        spec, raw = drafter.spec, self.raw_last_tap and drafter.is_dflash
        return layers_for(spec.target_layer_ids, spec.num_target_layers, raw_last=raw)

    def load(self, drafter: Runnable) -> Drafter:
        home, dtype = self.placement.home, self.placement.drafter_dtype
        model = load_drafter(drafter.checkpoint, drafter.spec, self.tables, home, dtype)
        lay_out_for_blocks(model)
        return model

    def chains(self, model: Drafter, drafter: Runnable) -> list[Replayed]:
        layers, adjust = self.layers_of(drafter), self.threads.adjusting(silent)
        return self._texts(replay(model, self.trace, layers, progress=adjust, finite=self.finite))

    def trees(
        self, model: Drafter, drafter: Runnable, budgets: Sequence[int]
    ) -> dict[int, list[Replayed]]:
        """Empty unless each of the drafter's slots has a distribution of its own."""
        if not budgets or not getattr(model, "fills_trees", False):
            return {}
        steps = replay_trees(model, self.trace, self.layers_of(drafter), budgets)
        return dict(zip(budgets, map(self._texts, steps), strict=True))

    @property
    def findings(self) -> list[Finding]:
        return [*self.placement.findings, *self.tracer.findings]

    def drafter_findings(self) -> list[Finding]:
        """About the replays since the last call."""
        finite, self.finite = self.finite, FiniteCheck()
        return finite.findings

    def _texts(self, steps: Sequence[list[int]]) -> list[Replayed]:
        texts = zip(self.trace.info.prompts, self.trace.rollouts, steps, strict=True)
        return [Replayed(prompt.kind, text.prompt_length, each) for prompt, text, each in texts]
