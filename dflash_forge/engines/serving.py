"""How an engine is started with a drafter, and how it counts accepted drafts."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from dflash_forge.checkpoint.anatomy import Anatomy
from dflash_forge.config.model import ResolvedConfig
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
class Counts:
    """Speculation over some requests. `reached[j]` steps accepted draft position j + 1."""

    steps: int
    accepted: int
    drafted: int
    reached: tuple[int, ...] = ()  # empty where the engine does not say
    estimated: bool = False  # worked out from token counts, because the engine gives no steps


@dataclass(frozen=True)
class Server:
    """How a running engine reports on itself."""

    owner: str  # `owned_by` in /v1/models, and the prefix of its Prometheus metrics
    version_at: tuple[str, str]  # path and key
    read_reply: Callable[[dict[str, Any]], Counts | None]
    token_counter: str | None  # generated tokens; None if it has no shared speculation counters
    request: dict[str, Any]  # fields to add to a chat request
    how_to_enable: str
    count_flag: str  # the setting for the number of drafts
    count_offset: int  # what that setting holds beyond the number of drafts
    likely_causes: tuple[str, ...]  # of a good drafter doing badly in this engine
    native_path: str | None = None  # an endpoint that reports counts where chat replies do not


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


def count_of(source: Any, *keys: str) -> int | None:
    """The first of `keys` under which a server's reply holds a plausible count."""
    values = (source.get(key) for key in keys) if isinstance(source, dict) else ()
    return next((value for value in values if type(value) is int and 0 <= value < 2**53), None)


def counts_from_histogram(histogram: Any, drafted: int | None) -> Counts | None:
    """`histogram[j]` steps accepted exactly j drafts."""
    if not (isinstance(histogram, list) and 0 < len(histogram) <= 1024):
        return None
    if not all(type(count) is int and 0 <= count < 2**53 for count in histogram):
        return None
    steps = sum(histogram)
    width = max(len(histogram) - 1, min((drafted or 0) // max(steps, 1), 1024))
    reached = tuple(sum(histogram[position + 1 :]) for position in range(width))
    return Counts(steps, sum(reached), drafted or steps * width, reached)
