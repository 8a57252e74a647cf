"""Text that is already written: its states in one pass, and how much of it is the target's own."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dflash_forge.core.findings import Finding
from dflash_forge.core.progress import Progress
from dflash_forge.measure.recording import Recording
from dflash_forge.measure.rollouts import Rollout
from dflash_forge.targets.model import NORMED
from dflash_forge.targets.sanity import check_loss, sample_tokens
from dflash_forge.targets.streamed import Carry, StreamedTarget
from dflash_forge.targets.target_files import TargetFiles

TakeTexts = Callable[[int, Sequence[Rollout], list[Tensor]], None]  # a layer, texts, their states


@dataclass(frozen=True)
class Reader:
    """Runs written texts through a target. The sample that checks its weights goes with them."""

    target: StreamedTarget
    files: TargetFiles
    stop_ids: Collection[int]
    progress: Progress
    findings: list[Finding]  # added to

    def read(
        self,
        texts: Sequence[Rollout],
        layers: Collection[int],
        take: TakeTexts,
        carry: Carry | None = None,
    ) -> list[Rollout]:
        """Hand each of `layers` to `take`, and return the texts as `judged` leaves them."""
        sample, normed = sample_tokens(self.files), []

        def split(layer: int, states: list[Tensor]) -> None:
            if layer in layers:
                take(layer, texts, states[: len(texts)])
            if layer == NORMED:
                normed.extend(states)

        if tokens := [text.tokens for text in texts] + ([sample] if sample else []):
            self.target.run(tokens, {*layers, NORMED}, split, carry, self.progress)
        if sample:
            logits = torch.cat([each.cpu() for each in self.target.logits(normed.pop())])
            self.findings.extend(check_loss(self.files, sample, logits))
        if not texts:
            return []
        self.progress("Comparing the text with the target's own choices", 0, 1)
        return judged(texts, choices_after(texts, normed, self.target), self.stop_ids)

    def check_weights(self) -> None:
        self.read([], (), lambda *_: None)

    def record(self, texts: Sequence[Rollout], recording: Recording) -> None:
        with recording.writer([text.capacity for text in texts]) as writer:

            def write(layer: int, _: Sequence[Rollout], states: list[Tensor]) -> None:
                for index, rows in enumerate(states):
                    writer.write_hidden(index, layer, 0, rows)

            def note(carry: Carry) -> None:
                writer.flush()
                with recording.work.noting("layer") as stream:
                    torch.save((carry.done, carry.outputs, carry.shared), stream)

            carry = Carry(after_layer=note)
            if path := recording.work.note("layer"):
                with recording.reading_note():
                    carry.done, carry.outputs, carry.shared = torch.load(path, weights_only=True)
            writer.write_rollouts(self.read(texts, recording.layout.info.layers, write, carry))


def choices_after(
    texts: Sequence[Rollout], normed: Sequence[Tensor], target: StreamedTarget
) -> list[list[int]]:
    """The target's greedy token after each prompt, and after each later token that has states."""
    rows = [states[text.prompt_length - 1 :] for text, states in zip(texts, normed, strict=True)]
    return [each.tolist() for each in target.choices(torch.cat(rows)).split([*map(len, rows)])]


def judged(
    texts: Sequence[Rollout], chosen: Sequence[list[int]], stop_ids: Collection[int]
) -> list[Rollout]:
    """The texts with their counts of the target's own choices, and with the ends that they had.

    Text holds neither its stop token nor the token limit that it was written under, and both
    shape the last steps. A reply ended if the target would stop there. If one of the longest did
    not end, its length was the limit.
    """
    pairs = list(zip(texts, chosen, strict=True))
    longest = max(len(text.reply) for text in texts)
    were_cut = any(
        0 < len(text.reply) == longest
        and not text.ends_in(stop_ids)
        and choices[-1] not in stop_ids
        for text, choices in pairs
    )
    result = []
    for text, choices in pairs:
        if were_cut:
            text = replace(text, limit=text.prompt_length + longest)
        may_end = not text.ends_in(stop_ids) and len(text.tokens) < text.limit
        if may_end and (choices[-1] in stop_ids or not text.reply):
            text = replace(text, tokens=[*text.tokens, choices[-1]])
        own = sum(token == choice for token, choice in zip(text.reply, choices, strict=False))
        limit = text.limit if text.ends_in(stop_ids) else len(text.tokens)
        result.append(replace(text, limit=limit, own=own))
    return result
