"""How an engine is started with a drafter."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from dflash_forge.checkpoint.anatomy import Anatomy
from dflash_forge.config.model import ResolvedConfig
from dflash_forge.core.findings import Finding, error, warning
from dflash_forge.engines.setup import Flags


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


@dataclass(frozen=True)
class Serving:
    layout: Literal["z-lab", "speculators", "gguf"]
    draft_tokens: Callable[[Deployment], int]  # the number that the launch line carries
    command: Callable[[Deployment], list[str]]
    # What our writers cannot put into its layout. An error refuses the export.
    objections: Callable[[Deployment], Iterable[Finding]] = lambda deployment: ()
    shards: bool = False  # has tensor parallelism
    skips_unknown_tensors: bool = False
    # Whether it reads a tensor, given its stored and its plain name. If not, export renames it.
    reads_name: Callable[[str, str], bool] = operator.eq


def cannot_express(engine: str, what: str) -> Finding:
    message = f"{engine} cannot express {what}."
    return error("engine-cannot-express", message, "Export for another engine.")


def will_ignore(message: str, fix: str) -> Finding:
    return warning("engine-will-ignore", message, fix)
