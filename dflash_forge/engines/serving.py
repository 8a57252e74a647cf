"""The command that starts an engine with a drafter, and the GPUs that it can split them among."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from string import Template
from typing import Literal

from dflash_forge.config.model import ResolvedConfig
from dflash_forge.core.findings import Finding, ForgeError, error
from dflash_forge.core.options import cannot_use
from dflash_forge.engines.setup import as_arguments, finds_tensor
from dflash_forge.targets.facts import TargetFacts

_LARGEST = 128

# For each range of batch sizes: its first, its last and its drafts. Past the end, the last holds.
Schedule = tuple[tuple[int, int, int], ...]


@dataclass(frozen=True, kw_only=True)
class Deployment:
    """What a launch command is filled in with."""

    drafter: str  # the path that the engine is given
    target: str
    target_revision: str | None
    drafts: int  # for each step
    method: str | None  # as in `VariantSupport`
    tensor_parallel: int
    schedule: Schedule = ()
    flags: dict[str, str | None] = field(default_factory=dict)  # that work around known faults


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Serving:
    """The [serving] table of an engine's file."""

    layout: Literal["z-lab", "speculators", "gguf"] = "z-lab"
    arguments: Sequence[Sequence[str]]  # a group is left out if its last word comes out empty
    method: str = ""  # DFlash's name on the launch line
    count_offset: int = 0  # what the line's count holds beyond the number of drafts
    shards: bool = False  # has tensor parallelism
    schedule: Sequence[str] = ()  # the flag, and the key in its JSON, for drafts by batch size
    skips_unknown_tensors: bool = False
    names: Mapping[str, str] = field(default_factory=dict)  # arguments of `finds_tensor`
    no_anchor_drafts: str = ""  # what it cannot express, if that is a draft from the anchor
    heads_draft_from_anchor: bool = False  # DSpark and Domino are exempt from that

    def command(self, deployment: Deployment) -> list[str]:
        values = {
            "target": deployment.target,
            "revision": deployment.target_revision or "",
            "drafter": deployment.drafter,
            "drafter_as_json": json.dumps(deployment.drafter, ensure_ascii=False),
            "method": deployment.method or self.method,
            "count": deployment.drafts + self.count_offset,
            "gpus": deployment.tensor_parallel if deployment.tensor_parallel > 1 else "",
        }
        command = []
        for group in self.arguments:
            if group == ["$flags"]:
                command += as_arguments(deployment.flags)
            elif (words := [Template(word).substitute(values) for word in group])[-1]:
                command += words
        if deployment.schedule:
            at = command.index(self.schedule[0]) + 1
            command[at] = self.scheduled(command[at], deployment.schedule)
        return command

    def scheduled(self, settings: str, schedule: Schedule) -> str:
        """The value of the flag that takes a schedule, with this one in it."""
        return json.dumps(json.loads(settings) | {self.schedule[1]: schedule}, ensure_ascii=False)

    def reads_name(self, stored: str, name: str) -> bool:
        """Given a tensor's stored and plain name. If it does not, export renames the tensor."""
        return finds_tensor(stored, name, **self.names)


def parse_schedule(text: str) -> Schedule:
    parts = [re.fullmatch(r"\s*(\d{1,6})-(\d{1,6}):(\d{1,6})\s*", x) for x in text.split(",")]
    ranges = tuple((int(x[1]), int(x[2]), int(x[3])) for x in parts if x)
    ends = [0, *(last for _, last, _ in ranges)]
    if not (all(parts) and all(ends[at] + 1 == x[0] <= x[1] for at, x in enumerate(ranges))):
        fix = "Give ranges of batch sizes from 1 on, each with its drafts: 1-8:15,9-32:3,33-64:0."
        raise cannot_use(f"--schedule {text}", fix)
    return ranges


def parallel_sizes(config: ResolvedConfig, target: TargetFacts | None) -> tuple[int, ...]:
    return tuple(size for size in range(1, _LARGEST + 1) if not _obstacle(size, config, target))


def require_parallel_size(size: int, config: ResolvedConfig, target: TargetFacts | None) -> None:
    if obstacle := _obstacle(size, config, target):
        raise ForgeError(
            "tensor-parallel-invalid",
            f"Tensor parallelism {size} {obstacle}.",
            f"Use {' or '.join(map(str, parallel_sizes(config, target)))}.",
        )


def _obstacle(size: int, config: ResolvedConfig, target: TargetFacts | None) -> str | None:
    if size < 1:
        return "is not a number of GPUs"
    for owner, model in (("drafter", config), ("target", target or config)):
        heads, kv_heads = model.num_attention_heads, model.num_key_value_heads
        if kv_heads and kv_heads % size and size % kv_heads:
            return f"neither divides the {owner}'s {kv_heads} KV heads nor is a multiple of them"
        if heads and heads % size:
            return f"does not divide the {owner}'s {heads} attention heads"
    if config.intermediate_size % size:
        return f"does not divide the drafter's MLP size, {config.intermediate_size}"
    return None


def cannot_express(engine: str, what: str) -> Finding:
    message = f"{engine} cannot express {what}."
    return error("engine-cannot-express", message, "Export for another engine.")
