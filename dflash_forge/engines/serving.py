"""How an engine is started with a drafter."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from dflash_forge.checkpoint.anatomy import Anatomy
from dflash_forge.config.model import ResolvedConfig
from dflash_forge.engines.server import Server
from dflash_forge.findings import Finding, error, warning


@dataclass(frozen=True)
class Deployment:
    """A drafter with a complete spec, and how it is to be run."""

    spec: ResolvedConfig
    anatomy: Anatomy
    drafter: str  # the path that the engine is given
    target: str
    target_revision: str | None = None
    tensor_parallel: int = 1
    mask_embedding: Path | None = None


@dataclass(frozen=True)
class Requirement:
    version: str
    reason: str


@dataclass(frozen=True)
class Serving:
    layout: Literal["z-lab", "speculators", "gguf"]
    draft_tokens: Callable[[Deployment], int]  # the number that the launch line carries
    command: Callable[[Deployment], list[str]]
    minimum: Callable[[Deployment], Requirement]
    # What its config rules do not cover. An error refuses the export.
    objections: Callable[[Deployment], Iterable[Finding]] = lambda deployment: ()
    shards: bool = False  # has tensor parallelism
    skips_unknown_tensors: bool = False
    tolerated_prefixes: frozenset[str] = frozenset()
    server: Server | None = None


def latest_of(needs: Iterable[tuple[object, str | None, str]]) -> Requirement:
    """Each need is whether it applies, the first release that meets it, and why."""
    from packaging.version import Version

    applying = (Requirement(since, why) for applies, since, why in needs if applies and since)
    return max(applying, key=lambda each: Version(each.version))


def cannot_express(engine: str, what: str) -> Finding:
    message = f"{engine} cannot express {what}."
    return error("engine-cannot-express", message, "Export for another engine.")


def will_ignore(message: str, fix: str) -> Finding:
    return warning("engine-will-ignore", message, fix)


def own_vocabulary_ignored(engine: str, *, embedding: bool, head: bool) -> Iterator[Finding]:
    names = [name for name, held in (("embed_tokens", embedding), ("lm_head", head)) if held]
    if names:
        yield will_ignore(
            f"{engine} uses the target's {' and '.join(names)} in place of the drafter's own.",
            "That is harmless if they are copies; if they were trained, export for vllm.",
        )
