"""What a release costs a drafter, by replaying the same text as it reads the config."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from math import inf
from typing import TYPE_CHECKING, Any, Literal

from dflash_forge.config.model import SLIDING
from dflash_forge.core.findings import Finding, ForgeError, error, info, warning
from dflash_forge.core.typed_json import HIDDEN, INLINE, JsonObject, json_property
from dflash_forge.drafters.reading import Reading
from dflash_forge.engines.release import PROBE_IT
from dflash_forge.measure.intervals import PairedDifference
from dflash_forge.measure.score import Score
from dflash_forge.rules.release_readings import Departure, ReleaseReading

if TYPE_CHECKING:
    from dflash_forge.measure.runner import Runner
    from dflash_forge.rules.gates import Gates

CostOutcome = Literal[
    "as written", "worse", "better", "cannot tell apart", "not tested", "unmeasured", "stops"
]
_PART_UNMEASURED = "a part of it cannot be replayed"


@dataclass(frozen=True)
class Cost(JsonObject):
    """One reading against the config as written, paired on the same text."""

    outcome: CostOutcome
    changes: dict[str, Any] = field(default_factory=dict)  # by flat name; and `skipped`, not loaded
    difference: PairedDifference | None = None  # its length minus that of the config as written
    why: str = ""  # it has no figure, or the figure leaves something out
    score: Score | None = field(default=None, repr=False, metadata=HIDDEN)

    @json_property
    def acceptance_length(self) -> float | None:
        return self.score.length if self.score else None

    @json_property
    def loss(self) -> float | None:
        """As a share of the length as written. A gain is below 0."""
        return 1 - self.difference.ratio if self.difference else None

    @json_property
    def loss_interval(self) -> tuple[float, float] | None:
        """95% interval."""
        if not self.difference:
            return None
        least, most = self.difference.ratio_interval
        return 1 - most, 1 - least


@dataclass(frozen=True)
class FaultCost(JsonObject):
    name: str  # a known fault's id, or the flat name of a field that the engine reads otherwise
    does: str
    alone: Cost = field(metadata=INLINE)


@dataclass(frozen=True)
class ReleaseCost(JsonObject):
    engine: str
    version: str
    is_exact: bool  # False: that release is unknown, and the nearest known ones stand in for it
    written_length: float  # of the config as written, in the same replay
    whole: Cost = field(metadata=INLINE)
    faults: tuple[FaultCost, ...]
    findings: tuple[Finding, ...] = field(default=(), metadata=HIDDEN)

    def gated(self, gates: Gates, name: str) -> Iterator[Finding]:
        """A minimum holds for the drafter as it would be served, too."""
        if score := self.whole.score:
            yield from gates.on_length(name, score) if self.whole.changes else ()
        elif gates.min_acceptance is not None:
            message = f"--min-acceptance cannot judge {name}: {self.whole.why}."
            yield error("gate-undecided", message, "Settle the engine-cost finding first.")


def layers_read(served: ReleaseReading) -> set[int]:
    """Those that a trace must hold."""
    readings = (served.whole, *(each.reading for each in served.departures))
    return {layer for reading in readings if reading for layer in reading.layers}


def release_cost(served: ReleaseReading, runner: Runner, found: Sequence[Finding]) -> ReleaseCost:
    """`found` are the rules' findings, whose cures have been tried on the case."""
    release, written = served.release, runner.score(served.written)
    departures = [] if served.stop else served.departures
    parts = [
        _measured(each.reading, served.written, runner)
        if each.reading
        else Cost("unmeasured", why=each.unmodelled)
        for each in departures
    ]
    faults = tuple(
        FaultCost(each.name, release.hedged(each.fault, each.does) if each.fault else each.does, x)
        for each, x in zip(departures, parts, strict=True)
    )
    whole = _whole(served, parts, runner)
    cost = ReleaseCost(
        release.engine.name, release.version, release.is_exact, written.length, whole, faults
    )
    return replace(cost, findings=tuple(_findings(served, cost, found)))


def _whole(served: ReleaseReading, parts: Sequence[Cost], runner: Runner) -> Cost:
    """A figure that left a part out would pass for the server's, so there is none then."""
    config, release = served.written.config, served.release
    if served.stop:
        return Cost("stops", why=f"it {served.stop.message}")
    if any(each.outcome == "unmeasured" for each in parts):
        return Cost("unmeasured", why=_PART_UNMEASURED)
    if any(each.fault and not release.has(each.fault) for each in served.departures):
        return Cost("unmeasured", why="which of those faults it has is not known")
    cost = _measured(served.whole, served.written, runner)
    if (last := config.num_target_layers - 1) in served.whole.config.target_layer_ids:
        side = "before" if served.written.raw_last_tap else "after"
        why = f"layer {last} was read {side} the final norm, and engines differ on that"
        return _leaving_out(cost, why)
    return cost


def _measured(reading: Reading, written: Reading, runner: Runner) -> Cost:
    ours, changes = runner.score(written), reading.changes_from(written)
    if not changes:
        return Cost("as written", score=ours)
    try:
        theirs = runner.score(reading)
    except ForgeError as failure:  # as where a saved trace lacks its taps
        why = f"{failure.finding.message} {failure.finding.fix}".removesuffix(".")
        return Cost("unmeasured", changes, why=why)
    gap = theirs.against(ours)
    cost = Cost(gap.outcome, changes, gap, score=theirs)
    longest = max(len(text.tokens) for text in runner.trace.texts)
    pairs = zip(_windows(reading), _windows(written), strict=True)
    if unreached := [min(pair) for pair in pairs if len(set(pair)) > 1 and min(pair) >= longest]:
        return _leaving_out(cost, f"no text here reaches the window of {min(unreached)} tokens")
    if "rope_scaling" in changes and longest < written.config.max_position_embeddings // 2:
        return _leaving_out(cost, f"RoPE scaling is for texts far longer than {longest} tokens")
    if theirs.lengths == ours.lengths:
        return _leaving_out(cost, "no step changes here, but on longer or sampled text one may")
    return cost


def _windows(reading: Reading) -> list[float]:
    config = reading.config
    return [config["sliding_window"] if kind == SLIDING else inf for kind in config.layer_types]


def _leaving_out(cost: Cost, why: str) -> Cost:
    """A loss stands, but what was left out may be one too."""
    if cost.outcome == "unmeasured":
        return cost
    outcome: CostOutcome = "worse" if cost.outcome == "worse" else "not tested"
    return replace(cost, outcome=outcome, why="; ".join(filter(None, [cost.why, why])))


def _findings(
    served: ReleaseReading, cost: ReleaseCost, found: Sequence[Finding]
) -> Iterator[Finding]:
    release, whole = served.release, cost.whole
    if served.stop:
        message = f"{release} does not run this drafter, so nothing was measured: {whole.why}."
        fix = _cure(served.stop.message, found) or served.stop.fix
        yield warning("engine-cost", message, fix)
        return
    parts = []
    for departure, each in zip(served.departures, cost.faults, strict=True):
        message = f"{release} {each.does}. {_in_words(each.alone, cost.written_length)}"
        parts.append(_finding(each.alone, message, _advice(served, departure, found)))
    if len(parts) == 1 and whole.why in (cost.faults[0].alone.why, _PART_UNMEASURED):
        total = parts.pop()
    elif parts:
        ways = f"{len(parts)} way(s) in which {release} may depart from the config were found"
        message = f"{ways}. {_in_words(whole, cost.written_length, 'the whole')}"
        total = _finding(whole, message, "Each has a finding of its own, with the cure.")
    else:
        message = f"{release} reads the config as written, and has no known silent fault for it."
        if whole.why:
            message += f" Not tested: {whole.why}."
        total = _finding(whole, message, PROBE_IT if whole.why else "")
    if not release.is_exact and release.caveat:
        total = replace(total, message=f"{total.message} {release.caveat.message}")
    yield total
    yield from (replace(each, code="engine-fault-cost") for each in parts)


def _finding(cost: Cost, message: str, fix: str) -> Finding:
    if cost.outcome in ("as written", "better"):
        return info("engine-cost", message)
    return warning("engine-cost", message, fix)


def _in_words(cost: Cost, written_length: float, what: str = "that") -> str:
    if cost.outcome == "as written":
        return "Together they leave the drafts as they are."
    if cost.loss is None or not cost.loss_interval:
        return f"What {what} costs is unmeasured: {cost.why}."
    least, most = cost.loss_interval
    figures = f"an acceptance length of {cost.acceptance_length:.2f} for {written_length:.2f}"
    if cost.outcome == "not tested":
        return f"What {what} costs is not tested by this text, which gives {figures}: {cost.why}."
    said = {
        "worse": f"costs {cost.loss:.1%} (95%: {least:.1%} to {most:.1%})",
        "better": f"gains {-cost.loss:.1%} (95%: {-most:.1%} to {-least:.1%})",
    }.get(cost.outcome, f"shows no clear loss, and may cost up to {most:.1%}")
    more = f" It may cost more: {cost.why}." if cost.why else ""
    return f"On this text {what} {said}: {figures}.{more}"


def _advice(served: ReleaseReading, departure: Departure, found: Sequence[Finding]) -> str:
    fault, export = departure.fault, served.case.next_steps.export(served.release.option)
    if fault is None:
        try_export = f"`{export}` writes a config for it, or says why none can do."
        return try_export if departure.reading else PROBE_IT
    issues = (*served.view.stops, *served.view.cautions)
    cure = _cure(fault.does, found) or next(x.fix for x in issues if fault.does in x.message)
    has_workaround = "keys" in (fault.workaround or ()) and served.release.has(fault)
    return f"{cure} To work around it: `{export}`" if has_workaround else cure


def _cure(said: str, found: Sequence[Finding]) -> str | None:
    return next((each.fix for each in found if said in each.message), None)
