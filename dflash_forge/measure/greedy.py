"""Plain decoding of many prompts at once, and recording it as a trace."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from dflash_forge.core.progress import Progress, silent
from dflash_forge.core.sampling import GREEDY, Sampling
from dflash_forge.core.writing import Output
from dflash_forge.measure.batch import Batch
from dflash_forge.measure.recording import Layout, Recording, TraceWriter, recording
from dflash_forge.measure.rollouts import Rollout
from dflash_forge.measure.sampler import Sampler
from dflash_forge.measure.trace import Trace, TraceInfo, open_trace
from dflash_forge.targets.devices import WORKING_BYTES
from dflash_forge.targets.model import PREFILL_POSITIONS, Target

MOST_ROWS = 128
LENGTH_SPREAD = 48  # prompt tokens that an unpadded batch may have to feed one at a time
NOTE_SECONDS = 5  # between notes of the replies so far


@dataclass(frozen=True)
class Choosing:
    stop_ids: Collection[int]
    sampling: Sampling = GREEDY


@dataclass(frozen=True)
class Batching:
    tokens: int  # that the caches have room for
    padded: bool = False

    @classmethod
    def of(cls, values: int, dtype: torch.dtype, spare: int, padded: bool = False) -> Batching:
        """`values` is depth times hidden size."""
        # As if every layer cached two hidden states a token, which also covers recurrent states.
        return cls(spare // (2 * values * dtype.itemsize), padded)

    def batches(self, texts: dict[int, Rollout]) -> Iterator[dict[int, Rollout]]:
        batch: dict[int, Rollout] = {}
        for index, text in sorted(texts.items(), key=lambda item: len(item[1].tokens)):
            room = min(MOST_ROWS, self.tokens // max(text.limit, 128))
            spread = len(text.tokens) - len(next(iter(batch.values()), text).tokens)
            if batch and (len(batch) >= room or (spread > LENGTH_SPREAD and not self.padded)):
                yield batch
                batch = {}
            batch[index] = text
        if batch:
            yield batch

    def passes(self, texts: Sequence[Rollout]) -> int:
        """The most that answering these takes."""
        passes = 0
        for batch in self.batches(dict(enumerate(texts))):
            longest = max(batch.values(), key=lambda text: text.limit)
            shortest = min(text.prompt_length for text in batch.values())
            fed = longest.prompt_length if self.padded else shortest
            pieces = -(-fed // max(PREFILL_POSITIONS // len(batch), 2))
            shared = 0 if self.padded else 1
            passes += shared + pieces + longest.limit - fed - 1
        return passes


def generate(
    target: Target,
    prompts: Sequence[list[int]],
    new_tokens: int,
    stop_ids: Collection[int],
    spare: int = WORKING_BYTES,
    progress: Progress = silent,
) -> list[list[int]]:
    """Each prompt with its reply, up to and including a stop token."""
    texts = [Rollout.asking(prompt, new_tokens) for prompt in prompts]
    extend(target, texts, Choosing(stop_ids), _batching(target, spare), progress)
    return [text.tokens for text in texts]


def record_trace(
    target: Target,
    info: TraceInfo,
    prompts: Sequence[list[int]],
    stop_ids: Collection[int],
    output: Output,
    *,
    dtype: torch.dtype | None = None,
    spare: int = WORKING_BYTES,
    progress: Progress = silent,
) -> Trace:
    """`prompts` are `info.prompts` as tokens. States go straight to disk, by default unrounded."""
    texts = [Rollout.asking(prompt, info.max_new_tokens) for prompt in prompts]
    layout = Layout(info, target.hidden_size, dtype or target.model.dtype)
    with recording(output, layout, texts) as started:
        choosing = Choosing(stop_ids, info.sampling)
        record_replies(target, texts, choosing, started, _batching(target, spare), progress)
    return open_trace(output.path)


def record_replies(
    target: Target,
    texts: Sequence[Rollout],
    choosing: Choosing,
    into: Recording,
    batching: Batching,
    progress: Progress,
) -> None:
    """Replies that an interrupted run had begun are taken up where they stopped."""
    with into.writer([text.limit for text in texts]) as writer:
        texts, noted = into.noted_texts() or texts, time.monotonic()

        def note() -> None:
            if any(text.reply for text in texts):
                writer.flush()
                into.note_texts(texts)

        def on_step(stage: str, done: int, total: int) -> None:
            nonlocal noted
            if time.monotonic() - noted > NOTE_SECONDS:
                note()
                noted = time.monotonic()
            progress(stage, done, total)

        try:
            extend(target, texts, choosing, batching, on_step, writer)
        except (KeyboardInterrupt, SystemExit):
            note()
            raise
        if not choosing.sampling.temperature:
            texts = [replace(text, own=len(text.reply)) for text in texts]
        writer.write_rollouts(texts)


@torch.inference_mode()
def extend(
    target: Target,
    texts: Sequence[Rollout],
    choosing: Choosing,
    batching: Batching,
    progress: Progress,
    writer: TraceWriter | None = None,
) -> None:
    """Add to each text's tokens, until its limit or a stop token."""
    unfinished = {
        index: text
        for index, text in enumerate(texts)
        if len(text.tokens) < text.limit and not text.ends_in(choosing.stop_ids)
    }
    sampler = Sampler(choosing.sampling, target.device)
    done, total = 0, sum(text.limit - len(text.tokens) for text in unfinished.values())
    for rows in batching.batches(unfinished):
        batch = Batch(target, rows, batching.padded, writer)
        with target.capture(writer.layers if writer else (), batch.record):
            for advanced in batch.run(choosing.stop_ids, sampler):
                done += advanced
                progress("Decoding plainly", done, total)


def _batching(target: Target, spare: int) -> Batching:
    return Batching.of(target.depth * target.hidden_size, target.model.dtype, spare)
