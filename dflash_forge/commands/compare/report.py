"""What compare returns. Its JSON is a stored format, so it carries a version."""

from __future__ import annotations

from dataclasses import dataclass, field

from dflash_forge.commands.report import Report
from dflash_forge.core.typed_json import INLINE
from dflash_forge.measure.breakdown import Depth
from dflash_forge.measure.statistics import Acceptance, PairedDifference


@dataclass(frozen=True)
class TreeResult:
    nodes: int
    acceptance_length: float


@dataclass(frozen=True)
class Ranked:
    name: str  # the argument as given
    variant: str
    config_source: str  # where its config was read, or "inferred"
    drafts_per_step: int
    acceptance: Acceptance = field(metadata=INLINE)
    against_best: PairedDifference  # this length less the best one's, on the same tokens
    tied_with_best: bool  # the text is too short to tell them apart; true of the best itself
    against_first: PairedDifference  # the same against the first argument
    by_kind: dict[str, float]  # acceptance length by kind of prompt
    by_depth: tuple[Depth, ...]
    trees: tuple[TreeResult, ...]  # under --tree, for a drafter that can fill a tree

    @property
    def acceptance_length(self) -> float:
        return self.acceptance.length


@dataclass(frozen=True)
class TargetCost:
    """What another copy of the target does to one drafter. Each writes its own text."""

    name: str
    target: str
    acceptance_length: float
    difference: PairedDifference  # this length less that on the first target; not paired


@dataclass(frozen=True)
class CompareSettings:
    source: str  # what gave the replies: "target", "server", "text" or "trace"
    prompts: int
    max_new_tokens: int
    temperature: float
    thinking: bool
    device: str
    dtype: str


@dataclass(frozen=True)
class CompareReport(Report):
    format: str = field(default="dflash-forge-compare", init=False)
    version: int = field(default=1, init=False)
    target: str
    ranking: tuple[Ranked, ...]  # best first
    other_targets: tuple[TargetCost, ...]
    target_passes: int
    settings: CompareSettings
    versions: dict[str, str]
