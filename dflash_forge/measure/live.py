"""Smoke's measurements: a live run with its checks, or the replay of a saved trace."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

from torch import Tensor

from dflash_forge.checkpoint.table import Checkpoint
from dflash_forge.config.model import ResolvedConfig
from dflash_forge.core.findings import Finding, info
from dflash_forge.core.progress import Progress
from dflash_forge.core.writing import Output
from dflash_forge.drafters.dflash.model import Drafter
from dflash_forge.drafters.layers.cpu_products import lay_out_for_blocks
from dflash_forge.drafters.loader import check_drafter, load_drafter
from dflash_forge.measure import speed
from dflash_forge.measure.decode import Reply, Speculator
from dflash_forge.measure.finite import FiniteCheck
from dflash_forge.measure.greedy import record_trace
from dflash_forge.measure.lossless import LosslessCheck
from dflash_forge.measure.prompts import Prompt
from dflash_forge.measure.replay import replay
from dflash_forge.measure.sampler import Sampler, Sampling
from dflash_forge.measure.trace import Trace, TraceInfo, trace_output
from dflash_forge.measure.turns import finish_in_turns
from dflash_forge.targets.chat import Chat
from dflash_forge.targets.devices import Placement
from dflash_forge.targets.model import NORMED, Target, layers_for, loaded_target
from dflash_forge.targets.target_files import TargetFiles
from dflash_forge.targets.threads import Threads, spare_threads

Steps = list[list[int]]  # the length of each step, for each prompt


@dataclass(frozen=True)
class Measured:
    steps: Steps
    replies: list[list[int]]
    paired: list[Steps] = field(default_factory=list)  # each drafter's, on the same tokens
    lossless: bool | None = None
    tokens_per_second: float | None = None
    baseline_tokens_per_second: float | None = None
    speedup: speed.Speedup | None = None
    target_passes: int = 0
    findings: tuple[Finding, ...] = ()


def shared_tables(
    files: TargetFiles, placement: Placement, target: Target | None = None
) -> Callable[[], tuple[Tensor, Tensor]]:
    """The target's embedding and head, read once, when the first drafter needs them."""

    @cache
    def tables() -> tuple[Tensor, Tensor]:
        embedding, head = (target and target.vocabulary()) or files.vocabulary()
        return embedding, head.to(placement.home, placement.drafter_dtype)

    return tables


@dataclass(frozen=True)
class SmokeSetup:
    """What is to be measured, and where. The first drafter is the one under test."""

    files: TargetFiles
    placement: Placement
    drafters: Sequence[tuple[Checkpoint, ResolvedConfig]]
    progress: Progress
    raw_last_tap: bool = False

    @property
    def layers(self) -> list[tuple[int, ...]]:
        depth, raw = self.files.facts.num_hidden_layers, self.raw_last_tap
        return [layers_for(spec.target_layer_ids, depth, raw_last=raw) for _, spec in self.drafters]

    def load_drafters(self, target: Target | None = None) -> list[Drafter]:
        """With a loaded target, they share its embedding and head."""
        home, dtype = self.placement.home, self.placement.drafter_dtype
        tables = shared_tables(self.files, self.placement, target)
        self.progress("Loading the drafter", 0, 1)
        drafters = [load_drafter(*each, tables, home, dtype) for each in self.drafters]
        for drafter in drafters:
            lay_out_for_blocks(drafter)
        return drafters

    def replay(self, trace: Trace, drafters: Sequence[Drafter] | None = None) -> Measured:
        trace.require_target(self.files)
        finite = FiniteCheck()
        with spare_threads() as threads:
            progress = threads.adjusting(self.progress)
            pairs = zip(drafters or self.load_drafters(), self.layers, strict=True)
            paired = [
                replay(drafter, trace, layers, progress=progress, finite=finite)
                for drafter, layers in pairs
            ]
        replies = [rollout.tokens[rollout.prompt_length :] for rollout in trace.rollouts]
        return Measured(paired[0], replies, paired, findings=tuple(finite.findings))

    @contextmanager
    def live(self, chat: Chat, new_tokens: int, sampling: Sampling) -> Iterator[Live]:
        for each in self.drafters:
            check_drafter(*each)  # before the minutes that the target takes to load
        with (
            loaded_target(self.files, self.placement, self.progress) as target,
            spare_threads() as threads,
        ):
            yield Live(self, target, chat, new_tokens, sampling, threads)


class Live:
    def __init__(
        self,
        setup: SmokeSetup,
        target: Target,
        chat: Chat,
        new_tokens: int,
        sampling: Sampling,
        threads: Threads,
    ) -> None:
        self.setup, self.target, self.chat, self.new_tokens = setup, target, chat, new_tokens
        self.sampling, self.sampler = sampling, Sampler(sampling, target.device)
        self.drafters, self.threads = setup.load_drafters(target), threads
        self.progress = threads.adjusting(setup.progress)
        self.speculator = Speculator(target, self.drafters[0], setup.layers[0])

    def measure(
        self, prompts: Sequence[Prompt], ids: list[list[int]], save: Output | None
    ) -> Measured:
        traced = self._traced(prompts, ids, save) if save or len(self.drafters) > 1 else None
        check, replies, turns = LosslessCheck(self.target), [], []
        plain_sampler = Sampler(self.sampling, self.target.device)
        # Kernels are chosen on first use, which must not be timed.
        warm_up = Reply(self.speculator, ids[0][-8:], 3, (), self.sampler)
        finish_in_turns(warm_up, plain_sampler, self.threads.adjust)
        for done, tokens in enumerate(ids):
            reply = self._start(tokens)
            on_step = partial(self._on_step, reply, done, len(ids))
            timed = finish_in_turns(reply, plain_sampler, on_step)
            if self.sampler.greedy:
                check.add(f"prompt {done + 1}", reply.tokens, len(tokens), timed.plain)
            replies.append((reply.steps, reply.tokens[len(tokens) :]))
            turns += timed.turns
        if self.setup.placement.packed or self.setup.placement.offloads:
            turns = []  # their time goes into fetching weights
        findings = [
            *(self.speculator.finite.findings or (traced.findings if traced else ())),
            *(save.findings if save else ()),
            *check.findings,
            *self._speed_findings(turns, warm_up),
        ]
        return Measured(
            steps=[steps for steps, _ in replies],
            replies=[tokens for _, tokens in replies],
            paired=traced.paired if traced else [],
            lossless=check.passed if self.sampler.greedy else None,
            tokens_per_second=speed.tokens_per_second(turns),
            baseline_tokens_per_second=speed.plain_tokens_per_second(turns),
            speedup=speed.speedup(turns),
            target_passes=self.target.passes,
            findings=tuple(findings),
        )

    def speculate(self, ids: list[list[int]]) -> Steps:
        """The steps alone, with no timing and no check."""
        steps = []
        for done, tokens in enumerate(ids):
            reply = self._start(tokens)
            while not reply.is_finished:
                reply.step()
                self._on_step(reply, done, len(ids))
            steps.append(reply.steps)
        return steps

    def _start(self, prompt: list[int]) -> Reply:
        return Reply(self.speculator, prompt, self.new_tokens, self.chat.stop_ids, self.sampler)

    def _on_step(self, reply: Reply, replies_done: int, replies: int) -> None:
        done = replies_done * self.new_tokens + 1 + sum(reply.steps)
        self.progress("Drafting and verifying", done, replies * self.new_tokens)

    def _traced(
        self, prompts: Sequence[Prompt], ids: list[list[int]], save: Output | None
    ) -> Measured | None:
        """Record the target's own greedy texts and, if there are two drafters, replay both."""
        setup = self.setup
        tapped = sorted({layer for layers in setup.layers for layer in layers})
        about = TraceInfo(
            setup.files.facts.name,
            setup.files.fingerprint,
            (*range(self.target.depth), NORMED) if save else tuple(tapped),
            tuple(prompts),
            self.new_tokens,
            self.chat.thinking,
        )
        with tempfile.TemporaryDirectory(prefix="dflash-forge-") as folder:
            trace = record_trace(
                self.target,
                about,
                ids,
                self.chat.stop_ids,
                save or trace_output(Path(folder, "trace.safetensors")),
                spare=setup.placement.spare,
                progress=self.progress,
            )
            return setup.replay(trace, self.drafters) if len(self.drafters) > 1 else None

    def _speed_findings(self, turns: list[speed.Turn], reply: Reply) -> Iterator[Finding]:
        if not turns:
            return
        if reply.verifier.reruns_target:
            yield info(
                "rollback-by-rerun",
                "This target's recurrent state cannot be taken back alone, so each rejection "
                "costs a second pass. Acceptance is exact; the speed is understated.",
            )
        if self.target.device.type == "cpu" and self.threads.fewest < self.threads.most:
            yield info(
                "host-busy",
                f"Other processes were using the CPU, so at times {self.threads.fewest} of "
                f"{self.threads.most} threads ran. The speeds would differ on an idle machine.",
            )
        if speed.speedup(turns) is None:
            few = len(turns) < speed.FEWEST_TURNS
            cause = "too few steps were timed" if few else "the timings vary too much"
            yield info(
                "speedup-unclear",
                f"No speed-up is given, because {cause}.",
                "Use more prompts or a larger --max-new-tokens, on an idle machine.",
            )
