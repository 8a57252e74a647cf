"""Smoke's measurements: a live run with its checks, or the replay of a saved trace."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from torch import Tensor

from dflash_forge.acceptance.prompts import Prompt
from dflash_forge.checkpoint.table import Checkpoint
from dflash_forge.config.model import ResolvedConfig
from dflash_forge.findings import Finding, error, info
from dflash_forge.io.writing import Output
from dflash_forge.layers.cpu_products import lay_out_for_blocks
from dflash_forge.progress import Progress
from dflash_forge.runtime.chat import Chat
from dflash_forge.runtime.decode import Decoded, Speculator, decode_plainly, divergence
from dflash_forge.runtime.devices import Placement
from dflash_forge.runtime.greedy import generate, record_trace
from dflash_forge.runtime.replay import replay
from dflash_forge.runtime.sampling import Sampler, Sampling
from dflash_forge.runtime.target import NORMED, Target, layers_for, loaded_target
from dflash_forge.runtime.target_files import TargetFiles
from dflash_forge.runtime.trace import Trace, TraceInfo, trace_output
from dflash_forge.runtime.weights import check_drafter, load_drafter
from dflash_forge.variants.dflash.model import Drafter

BASELINE_PROMPTS, BASELINE_TOKENS = 2, 16  # a plain step always costs the same, so few will do

Steps = list[list[int]]  # the length of each step, for each prompt


@dataclass(frozen=True)
class Measured:
    steps: Steps
    replies: list[list[int]]
    paired: list[Steps] = field(default_factory=list)  # each drafter's, on the same tokens
    lossless: bool | None = None
    tokens_per_second: float | None = None
    baseline_tokens_per_second: float | None = None
    findings: tuple[Finding, ...] = ()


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
        home, dtype = self.placement.home, self.placement.dtype

        @cache
        def tables() -> tuple[Tensor, Tensor]:
            embedding, head = (target and target.vocabulary()) or self.files.vocabulary()
            return embedding, head.to(home, dtype)

        self.progress("Loading the drafter", 0, 1)
        drafters = [load_drafter(*each, tables, home, dtype) for each in self.drafters]
        for drafter in drafters:
            lay_out_for_blocks(drafter)
        return drafters

    def replay(self, trace: Trace, drafters: Sequence[Drafter] | None = None) -> Measured:
        trace.require_target(self.files)
        paired = [
            replay(drafter, trace, layers, progress=self.progress)
            for drafter, layers in zip(drafters or self.load_drafters(), self.layers, strict=True)
        ]
        replies = [rollout.tokens[rollout.prompt_length :] for rollout in trace.rollouts]
        return Measured(paired[0], replies, paired)

    @contextmanager
    def live(self, chat: Chat, new_tokens: int, sampling: Sampling) -> Iterator[Live]:
        for each in self.drafters:
            check_drafter(*each)  # before the minutes that the target takes to load
        with loaded_target(self.files, self.placement, self.progress) as target:
            yield Live(self, target, chat, new_tokens, sampling)


class Live:
    def __init__(
        self, setup: SmokeSetup, target: Target, chat: Chat, new_tokens: int, sampling: Sampling
    ) -> None:
        self.setup, self.target, self.chat, self.new_tokens = setup, target, chat, new_tokens
        self.sampler, self.drafters = Sampler(sampling, target.device), setup.load_drafters(target)
        self.speculator = Speculator(target, self.drafters[0], setup.layers[0])

    def measure(
        self, prompts: Sequence[Prompt], ids: list[list[int]], save: Output | None
    ) -> Measured:
        plain, paired = self._plain(prompts, ids, save)
        self.speculator.decode(ids[0][-8:], 3, (), self.sampler)  # kernels are chosen on first use
        decoded = self.speculate(ids)
        findings = [] if self.speculator.cut else [_RERUN]
        findings += save.findings if save else []
        lossless = None
        if plain and self.sampler.greedy:
            findings += self._divergences(prompts, decoded, plain)
            lossless = not any(finding.severity == "error" for finding in findings)
        return Measured(
            [each.steps for each in decoded],
            [each.tokens[len(prompt) :] for each, prompt in zip(decoded, ids, strict=True)],
            paired,
            lossless,
            _speed(decoded),
            _speed(self._baseline(ids)),
            tuple(findings),
        )

    def speculate(self, ids: list[list[int]]) -> list[Decoded]:
        decoded: list[Decoded] = []

        def on_step(new: int) -> None:
            done = len(decoded) * self.new_tokens + new
            self.setup.progress("Drafting and verifying", done, len(ids) * self.new_tokens)

        for prompt in ids:
            stops = self.chat.stop_ids
            decoded.append(
                self.speculator.decode(prompt, self.new_tokens, stops, self.sampler, on_step)
            )
        return decoded

    def _plain(
        self, prompts: Sequence[Prompt], ids: list[list[int]], save: Output | None
    ) -> tuple[list[list[int]], list[Steps]]:
        """The target's own greedy texts and, if there are two drafters, their steps on them."""
        setup, stops, spare = self.setup, self.chat.stop_ids, self.setup.placement.spare
        compared = len(setup.drafters) > 1
        if not (save or compared):
            wanted = ids if self.sampler.greedy else []
            return generate(self.target, wanted, self.new_tokens, stops, spare, setup.progress), []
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
            output = save or trace_output(Path(folder, "trace.safetensors"))
            trace = record_trace(
                self.target,
                about,
                ids,
                stops,
                output,
                spare=spare,
                progress=setup.progress,
            )
            paired = setup.replay(trace, self.drafters).paired if compared else []
        return [rollout.tokens for rollout in trace.rollouts], paired

    def _baseline(self, ids: list[list[int]]) -> list[Decoded]:
        by_length = sorted(ids, key=len)
        middle = max(len(ids) // 2 - 1, 0)
        chosen, decoded = by_length[middle : middle + BASELINE_PROMPTS], []
        for done, prompt in enumerate(chosen):
            self.setup.progress("Timing plain decoding", done, len(chosen))
            count = min(self.new_tokens, BASELINE_TOKENS)
            decoded.append(decode_plainly(self.target, prompt, count, (), self.sampler))
        return decoded

    def _divergences(
        self, prompts: Sequence[Prompt], decoded: list[Decoded], plain: list[list[int]]
    ) -> list[Finding]:
        parted = [
            (prompt, found)
            for prompt, ours, theirs in zip(prompts, decoded, plain, strict=True)
            if (found := divergence(self.target, ours.tokens, theirs))
        ]
        if real := [(prompt, found) for prompt, found in parted if not found.is_near_tie]:
            prompt, found = real[0]
            message = (
                f'{len(real)} replies differ from plain decoding. For "{prompt.label}" the logits '
                f"are {found.margin:.3g} apart, and rounding explains {found.tolerance:.3g}."
            )
            fix = "Try --dtype float32. If it persists, report it: no drafter can cause this."
            return [error("not-lossless", message, fix)]
        if parted:
            widest = max(found.margin for _, found in parted)
            message = (
                f"{len(parted)} of {len(prompts)} replies part from plain decoding at a near-tie "
                f"(logits at most {widest:.2g} apart). That is rounding, not a fault."
            )
            return [info("near-tie", message)]
        return []


_RERUN = info(
    "rollback-by-rerun",
    "This transformers cannot cut the target's recurrent state, so each rejection costs a second "
    "pass. Acceptance is exact; the speed is understated.",
)


def _speed(decoded: Sequence[Decoded]) -> float | None:
    tokens = sum(sum(each.steps) for each in decoded)
    return tokens / sum(each.seconds for each in decoded) if tokens else None
