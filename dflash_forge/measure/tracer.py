"""The one way from any source of text to the target's states on it."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

from dflash_forge.core.findings import Finding, ForgeError, listed, warning
from dflash_forge.core.progress import Progress, announce, silent
from dflash_forge.core.redaction import without_secrets
from dflash_forge.core.writing import Output
from dflash_forge.engines.client import RequestRefused
from dflash_forge.measure.chat import Chat
from dflash_forge.measure.generation import Batching, generate
from dflash_forge.measure.ladder import (
    QUESTIONS,
    SERVED_QUESTIONS,
    ladder,
    require_room,
    require_served,
)
from dflash_forge.measure.layout import stored_rows
from dflash_forge.measure.own_text import choices_after, with_own_counts
from dflash_forge.measure.prober import MOST_LOST
from dflash_forge.measure.prompts import Prompt
from dflash_forge.measure.texts import Estimate, Source, Text, TextOptions, Texts
from dflash_forge.measure.trace import Trace, TraceInfo, TraceWriter, writing_trace
from dflash_forge.targets.cpu import spare_threads
from dflash_forge.targets.facts import NORMED, TargetFacts
from dflash_forge.targets.loaded import open_target
from dflash_forge.targets.machine import DTYPES, PlacementOptions, out_of_memory_advice
from dflash_forge.targets.placement import Placement, Planner
from dflash_forge.targets.streamed import Carry
from dflash_forge.targets.target import Target

NOTE_SECONDS = 5  # between notes of the replies so far
# Of an entry in /v1/models. vLLM's `created` is the time of asking; llama.cpp's `meta` has sizes.
_MODEL_KEYS = ("id", "owned_by", "root", "parent", "meta")

TakeStates = Callable[[int, Sequence[Text], Sequence[Tensor]], None]  # a layer, texts, states
_Tracer = TypeVar("_Tracer", bound="Tracer")


class Tracer:
    """A context manager. Its attributes tell how the target's work went."""

    def __init__(
        self,
        target: TargetFacts | Target,
        options: TextOptions,
        placement: PlacementOptions,
        progress: Progress = silent,
    ) -> None:
        self.target = target if isinstance(target, Target) else open_target(target, progress)
        if options.server:  # a wrong address should not cost a download
            options.server.connect(self.target.facts.name)
        self.options, self.progress = options, progress
        self.saved = options.recorded.part(ladder=False) if options.recorded else None
        self.placement_options = placement
        self.answered: Texts | None = None  # written already; they replace the options' own
        self.findings: list[Finding] = []
        self.passes = 0
        self.target_placement: Placement | None = None  # None unless the target ran
        self.estimate: Estimate | None = None

    def __enter__(self: _Tracer) -> _Tracer:
        self.resources = ExitStack()
        self.resources.enter_context(out_of_memory_advice())
        self.threads = self.resources.enter_context(spare_threads())
        self.progress = self.threads.adjusting(self.progress)
        return self

    def __exit__(self, *failure: Any) -> None:
        self.resources.__exit__(*failure)

    @cached_property
    def planner(self) -> Planner:
        planner = self.target.planner(self.placement_options)
        self.resources.enter_context(planner.machine.gpus)
        return planner

    @cached_property
    def chat(self) -> Chat:
        how = self.saved.texts if self.saved else self.options
        return Chat(self.target, thinking=how.thinking, reasoning_effort=how.reasoning_effort)

    @cached_property
    def server_words(self) -> dict[str, Any] | None:
        """All that the server says of itself and its model, by which it is known again."""
        if not (client := self.options.server):
            return None
        name = self.target.facts.name
        card = client.connect(name)
        words = {"url": client.url, **{key: card.get(key) for key in _MODEL_KEYS}}
        with suppress(ForgeError):  # any server with OpenAI's API can write replies
            server = client.identify(target=name)
            words |= {"version": server.version, "source": server.served.target}
        return dict(without_secrets(words))

    @property
    def device(self) -> str | None:
        """Where the target ran, if it did."""
        return self.target_placement.description if self.target_placement else None

    def ladder(self) -> tuple[Prompt, ...]:
        """The prompts that --context asks for."""
        if (context := self.options.context) is None:
            return ()
        prompts, new_tokens = self.options.prompts, self.options.new_tokens
        require_room(context, new_tokens, self.target.facts.max_position_embeddings, "target")
        if server := self.options.server:
            require_served(context, new_tokens, server.connect(self.target.facts.name))
            self.options = replace(self.options, server=server.reusing_prefixes())
        questions = SERVED_QUESTIONS if server else QUESTIONS
        made = ladder(prompts, context, new_tokens, lambda x: len(self.chat.encode(x)), questions)
        self.findings += made.findings
        return made.prompts

    def turn_to_ladder(self) -> bool:
        """From now on its texts replace the options' own. False if there are none."""
        if recorded := self.options.recorded:
            self.saved = recorded.part(ladder=True)
            return bool(self.saved.texts)
        source: Source = "server" if self.options.server else "target"  # a log lacks these replies
        prompts = self.ladder()
        self.options = replace(self.options, source=source, prompts=prompts)
        return bool(prompts)

    def record(
        self,
        layers: Sequence[int],
        output: Output,
        stored_dtype: str | None = None,
        stop_early: Callable[[], bool] = bool,
    ) -> Trace:
        """An interrupted call goes on where it stopped, when it is repeated."""
        texts = self.answered or self.chat.texts(self.options)
        if not self.answered and any(each.later_turns for each in texts.prompts):
            texts = self.answered = self._conversed(texts)
        generates = texts.source == "target" and not self.answered
        placement = self._place(texts, generates=generates)
        dtype = DTYPES[stored_dtype] if stored_dtype else placement.states_dtype
        size = stored_rows(texts) * len(layers) * self.target.facts.hidden_size * dtype.itemsize
        self._announce(texts, placement, size)
        with self.writing(texts, layers, output, dtype) as writer:
            if generates:
                self._record_replies(texts, placement, writer, stop_early)
            else:
                self._record_written(self._written(texts, writer), placement, writer)
        return self.opened(output)

    def stream(
        self, layers: Sequence[int], take: TakeStates, texts: Sequence[Text] | None = None
    ) -> Sequence[Text]:
        """Hand `take` each layer's states, and write nothing. `texts` replace the options' own."""
        if texts:
            placement = self._place(texts, generates=False)
            return self._read(texts, placement, layers, take)
        if self.saved:
            trace = self.checked(self.saved, layers)
            for layer in layers:
                states = [trace.hidden(index, layer) for index in range(len(trace.texts))]
                take(layer, trace.texts.items, states)
            return trace.texts.items
        asked = self.chat.texts(self.options)
        placement = self._place(asked, generates=asked.source == "target")
        self._announce(asked, placement, 0, is_read_again=asked.source == "target")
        if asked.source == "target":
            self._generate(asked, placement, self.progress)
        read = self._read(self._written(asked), placement, layers, take)
        self.findings += [*self.chat.findings, *asked.with_items(read).findings]
        return read

    def writing(
        self, texts: Texts, layers: Sequence[int], output: Output, dtype: torch.dtype
    ) -> AbstractContextManager[TraceWriter]:
        facts = self.target.facts
        about = TraceInfo(facts.name, self.target.fingerprint, tuple(layers), texts)
        about = replace(about, samples=self.target.samples, loaded=facts.model is not None)
        # The fingerprint covers only the weights, and states may be stored in another type.
        model = self.target.stored.config, facts.adapter, sorted(self.chat.stop_ids)
        computed_in = self.target_placement and self.target_placement.dtype
        made_by = model, computed_in, self.server_words
        return writing_trace(output, about, facts.hidden_size, dtype, made_by)

    def opened(self, output: Output) -> Trace:
        """A trace that was just written."""
        trace = Trace.open(output.path)
        self.findings += [*output.findings, *self.chat.findings, *trace.texts.findings]
        return trace

    def checked(self, saved: Trace, layers: Sequence[int]) -> Trace:
        self.findings += saved.require_target(self.target)
        saved.require_layers(layers)
        self.findings += saved.texts.findings
        return saved

    def turn_after(self, answered: Text) -> Sequence[Text]:
        """The next of its conversation, if it has one."""
        if not answered.prompt.later_turns:
            return ()
        prompt = answered.prompt.next_turn(self.chat.decode(answered.reply))
        return self.chat.texts(replace(self.options, prompts=(prompt,))).items

    def _place(self, texts: Iterable[Text], *, generates: bool) -> Placement:
        """Written text takes one pass, for which the target need not be held."""
        plan = self.planner.alone if generates else self.planner.streamed
        self.target_placement = plan(max(text.capacity for text in texts))
        self.findings += [x for x in self.target_placement.findings if x not in self.findings]
        return self.target_placement

    def _batching(self, placement: Placement) -> Batching:
        values = self.target.facts.num_hidden_layers * self.target.facts.hidden_size
        return Batching.of(values, placement.dtype, placement.spare, placement.streams)

    def _announce(
        self, texts: Texts, placement: Placement, disk_bytes: int, *, is_read_again: bool = False
    ) -> None:
        passes = 1 + is_read_again  # where the target generates, the first checks its weights
        if texts.source == "target" and not self.answered:
            passes += self._batching(placement).passes(texts)
        new = texts.capacity - sum(text.prompt_length for text in texts)
        tokens = texts.capacity if passes > 1 else stored_rows(texts)
        seconds = self.planner.seconds(placement, tokens * (1 + is_read_again), new, passes)
        self.estimate = Estimate(passes, seconds, disk_bytes)
        announce(self.progress, f"On {self.device}, {self.estimate.sentence}")

    def _generate(
        self, texts: Texts, placement: Placement, progress: Progress, *recording: Any
    ) -> None:
        with self.target.load(placement) as model:
            batching = self._batching(placement)
            generate(model, texts, self.chat.stop_ids, batching, progress, *recording)
            self.findings += model.findings
            self.passes += model.passes

    def _record_replies(
        self,
        asked: Texts,
        placement: Placement,
        writer: TraceWriter,
        stop_early: Callable[[], bool],
    ) -> None:
        writer.lay_out(asked)
        texts, noted = asked.with_items(writer.noted_texts() or asked), time.monotonic()

        def note() -> None:
            if any(text.reply for text in texts):
                writer.note_texts(texts)

        def on_step(stage: str, done: int, total: int) -> None:
            nonlocal noted
            if time.monotonic() - noted > NOTE_SECONDS:
                note()
                noted = time.monotonic()
            self.progress(stage, done, total)

        try:
            self._generate(texts, placement, on_step, writer, stop_early)
        except (KeyboardInterrupt, SystemExit):
            note()
            raise
        writer.write_texts(
            x if texts.sampling_of(x).temperature else replace(x, own=len(x.reply)) for x in texts
        )

    def _conversed(self, asked: Texts) -> Texts:
        """Every turn with its reply. A trace's prompts come first, and later ones hold replies."""
        done: list[Text] = []
        while asked:
            if asked.source == "target":
                placement = self._place(asked, generates=True)
                self._announce(asked, placement, 0)
                self._generate(asked, placement, self.progress)
            done += (answered := self._written(asked))
            asked = asked.with_items(x for text in answered for x in self.turn_after(text))
        return asked.with_items(done)

    def _written(self, asked: Texts, writer: TraceWriter | None = None) -> Sequence[Text]:
        """A server is not asked again for the replies that an interrupted run has noted."""
        if self.answered or not self.options.server:
            return asked.items
        texts = writer.noted_texts() if writer else []
        for text in asked.items[len(texts) :]:
            self.progress("Asking the server for replies", len(texts), len(asked))
            try:
                texts.append(self.chat.ask(self.options.server, text, asked))
            except RequestRefused:
                texts.append(replace(text, limit=0))  # so that the notes keep their places
                if sum(not each.limit for each in texts) > MOST_LOST * len(asked):
                    raise
            if writer:
                writer.note_texts(texts)
        if refused := [str(number) for number, text in enumerate(texts, 1) if not text.limit]:
            message = f"The server refused prompt {listed(refused)}, which the figures leave out."
            fix = "`dflash-forge probe` gives its reasons; usually a prompt is too long."
            self.findings.append(warning("prompt-failed", message, fix))
        return [text for text in texts if text.limit]

    def _record_written(
        self, texts: Sequence[Text], placement: Placement, writer: TraceWriter
    ) -> None:
        def write(layer: int, _: Sequence[Text], states: Sequence[Tensor]) -> None:
            for index, rows in enumerate(states):
                writer.write_states(index, layer, 0, rows)

        writer.lay_out(texts)
        carry = Carry(after_layer=lambda x: writer.note("layer", (x.done, x.outputs, x.shared)))
        if noted := writer.noted("layer"):
            carry.done, carry.outputs, carry.shared = noted
        writer.write_texts(self._read(texts, placement, writer.info.layers, write, carry))

    def _read(
        self,
        texts: Sequence[Text],
        placement: Placement,
        layers: Sequence[int],
        take: TakeStates,
        carry: Carry | None = None,
    ) -> list[Text]:
        """One streamed pass. The easy text that checks the target's weights goes with the rest."""
        model, easy = self.target.streamed(placement), self.target.easy_text
        normed: Sequence[Tensor] = ()

        def split(layer: int, states: Sequence[Tensor]) -> None:
            nonlocal normed
            if layer in layers:
                take(layer, texts, states[: len(texts)])
            if layer == NORMED:
                normed = states

        tokens = [text.tokens for text in texts] + ([easy] if easy else [])
        model.run(tokens, {*layers, NORMED}, split, carry, self.progress)
        self.findings += model.findings
        self.passes += model.passes
        if easy:
            logits = torch.cat([each.cpu() for each in model.logits(normed[-1])])
            self.findings += self.target.check_loss(logits)
        self.progress("Comparing the text with the target's own choices", 0, 1)
        choices = choices_after(texts, normed[: len(texts)], model, self.options.sampling)
        return with_own_counts(texts, choices, self.chat.stop_ids)
