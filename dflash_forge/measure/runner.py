"""A target and its trace, held between calls, on which any reading of a drafter is scored."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import Tensor

from dflash_forge.core.findings import ForgeError, info
from dflash_forge.core.progress import Progress
from dflash_forge.core.writing import Output, exit_on_termination, require_room
from dflash_forge.drafters.dflash.model import DFlashModel
from dflash_forge.drafters.loader import load_draft_model, require_loadable
from dflash_forge.drafters.model import DraftModel
from dflash_forge.drafters.reading import Reading
from dflash_forge.measure.decode import Speculator
from dflash_forge.measure.excerpt import ExcerptWriter, excerpt_of
from dflash_forge.measure.live import LiveRun, run_live, step_seconds
from dflash_forge.measure.prompts import Prompt
from dflash_forge.measure.replay import replay, replay_trees
from dflash_forge.measure.score import Score
from dflash_forge.measure.texts import Texts, trace_output
from dflash_forge.measure.trace import Trace, TraceWriter, every_layer
from dflash_forge.measure.tracer import Tracer
from dflash_forge.targets.cpu import lay_out_for_blocks, widened_products
from dflash_forge.targets.machine import peak_memory
from dflash_forge.targets.model import TargetModel
from dflash_forge.targets.placement import Placement


class Runner(Tracer):
    """Call `prepare` or `run_live` once, then `score` as often as needed.

    One drafter's weights are in memory at a time, and all share the target's embedding and head.
    """

    trace: Trace
    placement: Placement  # of the drafter
    keeps_excerpt = False  # set before the target runs
    further_layers: Collection[int] = ()  # likewise: those to record beside the readings' taps
    excerpt: Trace | None = None  # then: some texts with every layer, as far as there are those
    _model: TargetModel | None = None  # while the live loop holds it
    _loaded: tuple[Reading, DraftModel] | None = None
    _temporary: Path | None = None

    def prepare(
        self,
        readings: Sequence[Reading],
        layers: Sequence[int] | None = None,
        stop_early: Callable[[], bool] = bool,
        stored_dtype: str | None = None,
    ) -> None:
        """Open the saved trace, or run the target once. By default only the taps are kept."""
        for reading in readings:
            require_loadable(reading)  # before the target's minutes
        largest = max((each.checkpoint for each in readings), key=lambda each: each.size)
        self._hold(self.planner.replay([largest], target_runs=not self.saved))
        layers = layers or self._layers_to_keep(readings)
        if self.saved:
            self.trace = self.excerpt = self.checked(self.saved, layers)
        else:
            self.trace = self.record(layers, self._output(), stored_dtype, stop_early)
        placement = self.placement
        self.resources.enter_context(widened_products(placement.home, placement.drafter_dtype))

    def run_live(self, readings: Sequence[Reading]) -> LiveRun | None:
        """Decode with the first. None unless the target writes the replies, and fits.

        Sampled drafts cannot be replayed, so for those even a target that does not fit is run.
        """
        if self.options.source != "target":
            return None
        texts = self.chat.texts(self.options)
        longest = max(text.capacity for text in texts)
        placement = self.planner.live([each.checkpoint for each in readings], longest)
        if placement.offloads and not texts.sampled:
            return None
        for reading in readings:
            require_loadable(reading)
        speculator = self.load_pair(readings[0], placement)
        model = speculator.model
        # Where weights are fetched at each use, the time goes into that.
        is_timed = not (placement.packed or placement.offloads)
        how = self.chat.stop_ids, self.progress, self.turn_after
        run = partial(run_live, speculator, texts, *how, is_timed=is_timed)
        if self.options.save or self.keeps_excerpt or len(readings) > 1:
            output, layers = self._output(), self._layers_to_keep(readings)
            if self.options.save:  # too large to learn only afterwards that it does not fit
                row = len(layers) * self.target.facts.hidden_size * placement.dtype.itemsize
                require_room(output.path, texts.capacity * row)
            live = run(lambda done: self.writing(done, layers, output, placement.dtype))
            self.trace = Trace.open(output.path)
            self.findings += output.findings
        else:
            live = run()
        self.passes = model.passes
        self.findings += [*model.findings, *self.chat.findings]
        threads = self.threads
        if is_timed and model.device.type == "cpu" and threads.fewest < threads.most:
            message = (
                f"Other processes were using the CPU, so at times {threads.fewest} of "
                f"{threads.most} threads ran. The speeds would differ on an idle machine."
            )
            self.findings.append(info("host-busy", message))
        return live

    @contextmanager
    def writing(
        self, texts: Texts, layers: Sequence[int], output: Output, dtype: torch.dtype
    ) -> Iterator[TraceWriter]:
        indices, every = self._excerpt_of(texts, dtype)[0], self._every_layer
        with super().writing(texts, layers, output, dtype) as whole:
            if indices:
                some = texts.with_items(texts[index] for index in indices)
                output = trace_output(output.path.with_name("excerpt.safetensors"))
                with super().writing(some, every, output, dtype) as excerpt:
                    yield ExcerptWriter(whole, excerpt, indices)
            else:
                yield whole
        if self.keeps_excerpt and (indices or self.options.save):
            self.excerpt = Trace.open(output.path)

    def embedding_rows(self, reading: Reading) -> Callable[[Tensor], Tensor] | None:
        """Reads the target's, which leaves none of them in memory. None if the drafter has one."""
        weights = self.target.weights
        read = partial(weights.read, weights.embedding, torch.float32)
        return None if "embed_tokens.weight" in reading.checkpoint.tensors else read

    def load_pair(self, reading: Reading, placement: Placement) -> Speculator:
        """The target stays in memory until the block ends."""
        self._hold(placement)
        self._model = self.resources.enter_context(self.target.load(placement))
        self.progress("Loading the drafter", 0, 1)
        return Speculator(self._model, self.load(reading), reading.layers)

    def score_live(self, prompts: Sequence[Prompt]) -> Score:
        """After `run_live`: the same drafter's steps on other prompts."""
        assert self._model and self._loaded
        speculator = Speculator(self._model, self._loaded[1], self._loaded[0].layers)
        texts = self.chat.texts(replace(self.options, prompts=tuple(prompts)))
        how = self.chat.stop_ids, self.progress, self.turn_after
        run = run_live(speculator, texts, *how, is_timed=False)
        self.passes = self._model.passes
        return run.score

    def score(
        self,
        reading: Reading,
        prompts: Sequence[int] | None = None,
        progress: Progress | None = None,
    ) -> Score:
        """Its greedy steps on the trace, or on some of its prompts.

        A caller that counts several replays as one stage gives its own `progress`.
        """
        key = reading, None if prompts is None else tuple(prompts)
        if key not in self._scores:
            model, progress = self.load(reading), progress or self.progress
            self._scores[key] = replay(model, self.trace, reading.layers, prompts, progress)
        return self._scores[key]

    def labelled(self, score: Score, texts: Texts | None = None) -> Score:
        """With what each step commits, in the trace's texts unless others are given."""
        decode = None
        with suppress(ForgeError):  # a saved trace can be replayed without a tokenizer
            decode = self.target.tokenizer.decode
        return score.labelled(texts or self.trace.texts, decode)

    def score_trees(self, reading: Reading, budgets: Sequence[int]) -> dict[int, Score]:
        """By node budget. Empty unless each of its slots has a distribution of its own."""
        model = self.load(reading)
        if not (budgets and isinstance(model, DFlashModel) and model.fills_trees):
            return {}
        return replay_trees(model, self.trace, reading.layers, budgets)

    def step_seconds(
        self, readings: Mapping[int, Reading], placement: Placement
    ) -> dict[int, float]:
        """What a step costs here at each draft count, with 0 for plain decoding."""
        drafters = {count: self.load(reading) for count, reading in readings.items()}
        with self.target.load(placement) as model:
            seconds = step_seconds(model, drafters, self.trace.texts[0].tokens, self.progress)
            self.passes += model.passes
        return seconds

    def load(self, reading: Reading) -> DraftModel:
        """Readings that load the same tensors and files share the weights."""
        if self._loaded:
            last, model = self._loaded
            is_alike = last.variant is reading.variant and last.mask_file == reading.mask_file
            if is_alike and last.checkpoint == reading.checkpoint:
                return model if last == reading else model.with_config(reading.config)
            self._loaded = None
            del model  # before the next is read
        home, dtype = self.placement.home, self.placement.drafter_dtype
        self._loaded = reading, load_draft_model(reading, lambda: self._tables, home, dtype)
        lay_out_for_blocks(self._loaded[1])
        return self._loaded[1]

    def keep_trace(self) -> Path | None:
        """Let a temporary trace outlast the block. None if no trace is whole yet."""
        output = self.options.save
        path = self.options.trace or (output.path if output else self._temporary)
        if not (path and path.exists()):
            return None
        self._temporary = None
        return path

    @property
    def planned_memory(self) -> dict[str, int]:
        """The target is freed before the replay, so on each device the larger plan counts."""
        plans = [each.planned for each in (self.target_placement, self.placement) if each]
        return {at: max(plan.get(at, 0) for plan in plans) for plan in plans for at in plan}

    @property
    def peak_memory(self) -> dict[str, int]:
        return peak_memory(self.placement.gpus)

    @cached_property
    def _scores(self) -> dict[tuple[Reading, tuple[int, ...] | None], Score]:
        return {}

    @cached_property
    def _tables(self) -> tuple[Tensor, Tensor]:
        embedding, head = (self._model and self._model.tables()) or self.target.tables()
        return embedding, head.to(self.placement.home, self.placement.drafter_dtype)

    def _hold(self, placement: Placement) -> None:
        self.placement = placement
        self.findings += placement.findings
        self.progress(f"Running on {placement.description}", 0, 1)

    @property
    def _every_layer(self) -> Sequence[int]:
        return every_layer(self.target.facts.num_hidden_layers)

    def _excerpt_of(self, texts: Texts, dtype: torch.dtype) -> tuple[list[int], int]:
        """Its texts, and its size. A trace that is saved has every layer itself."""
        token_bytes = len(self._every_layer) * self.target.facts.hidden_size * dtype.itemsize
        is_needed = self.keeps_excerpt and not self.options.save
        indices = excerpt_of(texts, token_bytes) if is_needed else []
        return indices, token_bytes * sum(texts[index].capacity for index in indices)

    def _announce(self, texts: Texts, placement: Placement, disk_bytes: int, **how: bool) -> None:
        disk_bytes += self._excerpt_of(texts, placement.states_dtype)[1]
        super()._announce(texts, placement, disk_bytes, **how)

    def _layers_to_keep(self, readings: Sequence[Reading]) -> Sequence[int]:
        if self.options.save:
            return self._every_layer
        taps = {layer for reading in readings for layer in reading.layers}
        return sorted(taps if self.saved else taps.union(self.further_layers))

    def _output(self) -> Output:
        if self.options.save:
            return self.options.save
        self.resources.enter_context(exit_on_termination())
        self._temporary = Path(tempfile.mkdtemp(prefix="dflash-forge-"), "trace.safetensors")
        self.resources.callback(self._remove_temporary)
        return trace_output(self._temporary)

    def _remove_temporary(self) -> None:
        if self._temporary:
            shutil.rmtree(self._temporary.parent, ignore_errors=True)
