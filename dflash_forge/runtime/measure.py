"""Smoke's measurements: a live run with its checks, or the replay of a saved trace."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from dflash_forge.acceptance.prompts import Prompt
from dflash_forge.checkpoint.table import Checkpoint
from dflash_forge.config.model import DrafterSpec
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
from dflash_forge.runtime.weights import load_drafter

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


class Bench:
    """Drafters on their device, and the target's files. The first drafter is the one under test."""

    def __init__(
        self,
        files: TargetFiles,
        placement: Placement,
        drafters: Sequence[tuple[Checkpoint, DrafterSpec]],
        progress: Progress,
        *,
        raw_last_tap: bool = False,
    ) -> None:
        self.files, self.placement, self.progress = files, placement, progress
        progress("Loading the drafter", 0, 1)
        self.drafters = [load_drafter(*each, placement.home, placement.dtype) for each in drafters]
        for drafter in self.drafters:
            lay_out_for_blocks(drafter)
        depth = files.facts.num_hidden_layers
        self.layers = [
            layers_for(spec.target_layer_ids or (), depth, raw_last=raw_last_tap)
            for _, spec in drafters
        ]

    def replay(self, trace: Trace) -> Measured:
        trace.require_target(self.files)
        self.lend(None)
        paired = [
            replay(drafter, trace, layers, progress=self.progress)
            for drafter, layers in zip(self.drafters, self.layers, strict=True)
        ]
        replies = [rollout.tokens[rollout.prompt_length :] for rollout in trace.rollouts]
        return Measured(paired[0], replies, paired)

    @contextmanager
    def live(self, chat: Chat, new_tokens: int, sampling: Sampling) -> Iterator[Live]:
        with loaded_target(self.files, self.placement, self.progress) as target:
            self.lend(target)
            yield Live(self, target, chat, new_tokens, sampling)

    def lend(self, target: Target | None) -> None:
        if wanting := [drafter for drafter in self.drafters if not drafter.has_vocabulary]:
            embedding, head = (target and target.vocabulary()) or self.files.vocabulary()
            head = head.to(self.placement.home, self.placement.dtype)
            for drafter in wanting:
                drafter.borrow(embedding, head)


class Live:
    def __init__(
        self, bench: Bench, target: Target, chat: Chat, new_tokens: int, sampling: Sampling
    ) -> None:
        self.bench, self.target, self.chat, self.new_tokens = bench, target, chat, new_tokens
        self.sampler = Sampler(sampling, target.device)
        self.speculator = Speculator(target, bench.drafters[0], bench.layers[0])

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
            self.bench.progress("Drafting and verifying", done, len(ids) * self.new_tokens)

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
        bench, stops, spare = self.bench, self.chat.stop_ids, self.bench.placement.spare
        compared = len(bench.drafters) > 1
        if not (save or compared):
            wanted = ids if self.sampler.greedy else []
            return generate(self.target, wanted, self.new_tokens, stops, spare, bench.progress), []
        tapped = sorted({layer for layers in bench.layers for layer in layers})
        about = TraceInfo(
            bench.files.facts.name,
            bench.files.fingerprint,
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
                progress=bench.progress,
            )
            paired = bench.replay(trace).paired if compared else []
        return [rollout.tokens for rollout in trace.rollouts], paired

    def _baseline(self, ids: list[list[int]]) -> list[Decoded]:
        by_length = sorted(ids, key=len)
        middle = max(len(ids) // 2 - 1, 0)
        chosen, decoded = by_length[middle : middle + BASELINE_PROMPTS], []
        for done, prompt in enumerate(chosen):
            self.bench.progress("Timing plain decoding", done, len(chosen))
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
