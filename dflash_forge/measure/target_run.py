"""How the target gets through a set of texts on this machine: held in memory, or streamed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import torch

from dflash_forge.core.findings import ForgeError, warning
from dflash_forge.core.progress import Progress
from dflash_forge.measure.estimate import Estimate
from dflash_forge.measure.greedy import Batching, Choosing, extend, record_replies
from dflash_forge.measure.recording import Recording
from dflash_forge.measure.rollouts import Rollout
from dflash_forge.measure.written import Reader
from dflash_forge.targets.chat import Chat
from dflash_forge.targets.devices import DTYPES, Machine, Placement, Request
from dflash_forge.targets.model import Target, loaded_target
from dflash_forge.targets.stream_plan import Setting, TargetSize, seconds_for, stream_setting
from dflash_forge.targets.streamed import StreamedTarget
from dflash_forge.targets.target_files import TargetFiles, place
from dflash_forge.targets.threads import spare_threads


class TargetRun:
    def __init__(
        self,
        files: TargetFiles,
        request: Request,
        chat: Chat,
        texts: Sequence[Rollout],
        generates: bool,
        progress: Progress,
    ) -> None:
        """A target is held only if it `generates` the replies, and fits."""
        self.files, self.chat, self.texts, self.progress = files, chat, texts, progress
        self.generates, self.size = generates, TargetSize.of(files.weights)
        self.held = _fitting(request, files) if generates else None
        if held := self.held:
            self.setting = Setting(held.home, held.dtype, held.dtype, held.spare, held.findings)
        else:
            longest = max(text.capacity for text in texts)
            self.setting = stream_setting(request, self.size, longest, Machine.here())
        values = files.facts.num_hidden_layers * files.facts.hidden_size
        self.batching = Batching.of(values, self.setting.dtype, self.setting.spare, not held)
        self.findings = [*self.setting.findings]
        if not held:
            self.findings += files.weights.findings
        self._answering_passes = 0

    @property
    def device(self) -> str:
        return self.held.description if self.held else str(self.setting.device)

    @property
    def passes(self) -> int:
        return self._answering_passes + self.reader.target.passes

    @cached_property
    def reader(self) -> Reader:
        target = StreamedTarget(self.files.weights, self.setting.device, self.setting.dtype)
        return Reader(target, self.files, self.chat.stop_ids, self.progress, self.findings)

    def kept_dtype(self, wanted: str | None) -> torch.dtype:
        return DTYPES[wanted] if wanted else self.setting.kept_dtype

    def estimate(self, disk_bytes: int, *, read_again: bool = False) -> Estimate:
        passes = 1 + read_again  # where the target generates, the first checks its weights
        if self.generates:
            passes += self.batching.passes(self.texts)
        tokens = sum(text.capacity for text in self.texts)
        new = tokens - sum(text.prompt_length for text in self.texts)
        reads = 1 if self.held and self.held.home.type != "cpu" else passes
        read = reads * self.files.weights.nbytes
        seconds = seconds_for(self.size, self.setting, tokens * (1 + read_again), new, read)
        return Estimate(passes, seconds, disk_bytes)

    def answer(self, choosing: Choosing, into: Recording | None = None) -> Sequence[Rollout]:
        """The texts with the target's replies."""
        with self._target() as target, spare_threads() as threads:

            def progress(stage: str, done: int, total: int) -> None:
                threads.adjust()
                self.progress(stage, done, total)

            if into:
                record_replies(target, self.texts, choosing, into, self.batching, progress)
            else:
                extend(target, self.texts, choosing, self.batching, progress)
            self._answering_passes = target.passes
        return self.texts

    @contextmanager
    def _target(self) -> Iterator[Target]:
        if self.held:
            with loaded_target(self.files, self.held, self.progress) as target:
                self.findings += target.findings
                yield target
            return
        self.findings.append(_STREAMED)
        self.reader.check_weights()
        with self.reader.target.weights_in_files():
            yield self.reader.target.target


_STREAMED = warning(
    "target-offloaded",
    "The target does not fit in memory, so it answered all prompts together, "
    "and its weights were read once for each new token.",
    "Let your running server write the replies, with --server: that takes one pass.",
)


def _fitting(request: Request, files: TargetFiles) -> Placement | None:
    try:
        placement = place(request, files.facts, [])
    except ForgeError as failure:
        if failure.finding.code not in ("gpu-memory-short", "out-of-memory"):
            raise
        return None
    return None if placement.offloads else placement
