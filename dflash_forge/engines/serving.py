"""How an engine is started with a drafter."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from string import Template
from typing import Literal, NamedTuple

from dflash_forge.checkpoint.anatomy import Anatomy
from dflash_forge.config.model import ResolvedConfig
from dflash_forge.core.findings import Finding, error
from dflash_forge.engines.setup import Flags, as_arguments


@dataclass(frozen=True)
class Deployment:
    """A drafter with a complete spec, and how it is to be run."""

    spec: ResolvedConfig
    anatomy: Anatomy
    drafter: str  # the path that the engine is given
    target: str
    drafts: int  # for each step
    method: str | None = None  # as in `VariantSupport`
    target_revision: str | None = None
    tensor_parallel: int = 1
    mask_embedding: Path | None = None
    flags: Flags = field(default_factory=dict)  # that work around the engine's known faults


class TensorNames(NamedTuple):
    """The names, beside the plain ones, under which a loader finds a tensor."""

    prefix: str = ""  # may come before the plain name
    suffix: str = ""  # may come after it
    unprefixed: str | None = None  # names that start so are found only without the prefix
    unknown: str | None = None  # names that start so are not found at all
    skipped: str | None = None  # a tensor that it does not look for

    def reads(self, stored: str, name: str) -> bool:
        if self.unknown and name.startswith(self.unknown):
            return False
        prefix = "" if self.unprefixed and name.startswith(self.unprefixed) else self.prefix
        return name == self.skipped or stored.removeprefix(prefix) in (name, name + self.suffix)


@dataclass(frozen=True, kw_only=True)
class Serving:
    """The [serving] table of an engine's file."""

    title: str
    layout: Literal["z-lab", "speculators", "gguf"] = "z-lab"
    arguments: Sequence[Sequence[str]]  # a group is left out if its last word comes out empty
    method: str = ""  # DFlash's name on the launch line
    count_offset: int = 0  # what the line's count holds beyond the number of drafts
    shards: bool = False  # has tensor parallelism
    skips_unknown_tensors: bool = False
    names: Mapping[str, str] = field(default_factory=dict)  # TensorNames that export may keep
    no_anchor_drafts: str = ""  # what it cannot express, if that is a draft from the anchor
    heads_draft_from_anchor: bool = False  # DSpark and Domino are exempt from that
    own_objections: Callable[[Deployment], Iterable[Finding]] | None = None

    def draft_tokens(self, deployment: Deployment) -> int:
        """The number that the launch line carries."""
        return deployment.drafts + self.count_offset

    def command(self, deployment: Deployment) -> list[str]:
        values = {
            "target": deployment.target,
            "revision": deployment.target_revision or "",
            "drafter": deployment.drafter,
            "drafter_as_json": json.dumps(deployment.drafter, ensure_ascii=False),
            "method": deployment.method or self.method,
            "count": self.draft_tokens(deployment),
            "gpus": deployment.tensor_parallel if deployment.tensor_parallel > 1 else "",
        }
        command = []
        for group in self.arguments:
            if group == ["$flags"]:
                command += as_arguments(deployment.flags)
            elif (words := [Template(word).substitute(values) for word in group])[-1]:
                command += words
        return command

    def objections(self, deployment: Deployment) -> Iterator[Finding]:
        """What our writers cannot put into its layout. An error refuses the export."""
        spec = deployment.spec
        is_exempt = self.heads_draft_from_anchor and spec.variant_keys.anchor_keys
        if self.no_anchor_drafts and spec.sample_from_anchor and not is_exempt:
            yield cannot_express(self.title, self.no_anchor_drafts)
        if self.own_objections:
            yield from self.own_objections(deployment)

    def reads_name(self, stored: str, name: str) -> bool:
        """Given a tensor's stored and plain name. If it does not, export renames the tensor."""
        return TensorNames(**self.names).reads(stored, name)


def cannot_express(engine: str, what: str) -> Finding:
    message = f"{engine} cannot express {what}."
    return error("engine-cannot-express", message, "Export for another engine.")
