"""A suite's mean length, held against the figure that the drafter's publisher gives for it."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from math import sqrt
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from dflash_forge.core.findings import Finding, info, warning
from dflash_forge.drafters.reference import CardFigures, Reference, all_references
from dflash_forge.measure.intervals import LEAST_SPREAD, Interval, Outcome, student_t
from dflash_forge.measure.reports import MeasuredServer, ProbeSettings
from dflash_forge.measure.score import Score
from dflash_forge.measure.suites import SAMPLE, Suite, suite_of
from dflash_forge.rules.case import Case
from dflash_forge.rules.records import hub_id_of, possible_records, trained_without_thinking
from dflash_forge.rules.subject import served_id
from dflash_forge.targets.facts import model_name

# Cards differ in whether a reply's first token counts, and what its last step accepts past the end.
COUNTING = 0.03
_MEAN = "the mean over replies"
_BY_HUB_ID = "If the drafter is a published one, give its hub id (to `probe`, as --config)."
_FLAGS = ("reasoning_effort", "temperature", "top_p", "top_k", "max_new_tokens")
_IN_CACHE = re.compile(r"/models--([^/]+)--([^/]+)/snapshots/")


@dataclass(frozen=True)
class Difference:
    setting: str
    card: Any
    here: Any


@dataclass(frozen=True)
class CardComparison:
    """`mean_acceptance_length` beside the published one."""

    drafter: str  # the record's name
    suite: str
    acceptance_length: float  # the card's
    interval: Interval | None  # where that should lie, given the prompts measured here; 95%
    outcome: Outcome | None  # None unless the drafter and every setting are known to be the same
    differs: tuple[Difference, ...]
    unknown: tuple[str, ...]  # what the card does not state, or this run does not show
    figures: CardFigures


def against_card(
    case: Case,
    score: Score,
    settings: ProbeSettings | None,
    *,
    is_replayed: bool = False,
    has_thought: bool = False,
) -> tuple[CardComparison | None, list[Finding]]:
    """Also says if it was trained without thinking. `settings` are None if nothing was asked."""
    thinks = has_thought or (settings and settings.thinking) or {*score.split("phase")} - {"answer"}
    findings = list(trained_without_thinking(case, thinks=bool(thinks)))
    suite = suite_of(each.kind for each in score.prompts)
    if not (suite and settings and score.steps):
        return None, findings
    name = case.drafter.weights_name or case.drafter.name or case.served.drafter or ""
    cached = _IN_CACHE.search(name)
    repo = f"{cached[1]}/{cached[2]}" if cached else hub_id_of(name) if name else None
    record = _record_named(case, repo or name)
    cards = [each for each in record.cards if suite.name in each.lengths] if record else []
    if not (record and cards):
        which, fix = "this" if name else "an unnamed", "" if repo else _BY_HUB_ID
        message = f"No card's figure on {suite.name} is known for {which} drafter."
        return None, [*findings, info("card-figure-unknown", message, fix)]
    here = _settings_here(case, score, settings)
    if is_replayed and settings.temperature:
        here["count"] = "greedy drafts on sampled text"
    # Anyone may give a folder or a repo that name, and train a drafter of that shape.
    is_its_repo = (repo or "").lower() == record.name.partition("@")[0].lower()
    if is_its_repo and (cached or "@" not in name):  # another revision may have other weights
        here["drafter"] = record.name
    options = (_compared(record, each, suite, score, here) for each in cards)
    nearest = min(options, key=lambda each: len(each.differs))
    return nearest, [*findings, _finding(nearest, score)]


def _record_named(case: Case, name: str) -> Reference | None:
    """Revisions share a name, and only the shape tells them apart."""
    path = Path(name).absolute()
    is_file = path.suffix in (".safetensors", ".gguf", ".json")
    names = set(map(model_name, (path.stem, path.parent.name) if is_file else [path.name]))
    records = possible_records(case) if case.config else all_references()
    found = [each for each in records if name and model_name(each.name) in names]
    return found[0] if len(found) == 1 else None


def _settings_here(case: Case, score: Score, asked: ProbeSettings) -> dict[str, Any]:
    """Without those that are not known."""
    here = {name: getattr(asked, name) for name in ("thinking", "min_p", *_FLAGS)}
    here |= {"prompts": score.prompts[0].kind, "turns": 2, "count": _MEAN}
    facts, served = case.target, case.server and (case.served.target or case.server.model)
    if facts and served and served not in (facts.name, facts.hub_id):
        facts = None  # it may be only the base of what is served
    server = MeasuredServer.of(case.server) if case.server else None
    target = facts.hub_id if facts else served_id(server)
    precision = facts and (facts.quantization or facts.dtype)
    known = {"drafts": score.drafts_per_step, "target": target, "precision": precision}
    return here | {name: value for name, value in known.items() if value}


def _compared(
    record: Reference, card: CardFigures, suite: Suite, score: Score, here: dict[str, Any]
) -> CardComparison:
    there: dict[str, Any] = {"drafter": record.name, "prompts": suite.name, "target": record.target}
    there |= {"reasoning_effort": None, "min_p": 0, **card.settings}
    there |= {"count": _MEAN} if card.counted else {}
    names = ["drafter", "prompts", "target", "precision", "drafts", "thinking", "reasoning_effort"]
    names += ["max_new_tokens", "temperature", "count"]
    names += ["top_p", "top_k", "min_p"] if there.get("temperature") else []
    names += ["turns"] if suite.name == "mt-bench" else []
    unknown = tuple(name for name in names if name not in here or name not in there)
    differs = tuple(
        Difference(name, there[name], here[name])
        for name in names
        if name not in unknown and there[name] != here[name]
    )
    # A loop counts in the mean, as it does in the card's, but nothing is concluded from one.
    length, sound = card.lengths[suite.name], Score(score.counted)
    interval = None if score.is_void else _expected([score, sound], min(SAMPLE, suite.size))
    outcome: Outcome | None = None
    if interval and not (differs or unknown):
        low, high = interval
        outcome = "worse" if high < length else "better" if low > length else "cannot tell apart"
    found = interval, outcome, differs, unknown
    return CardComparison(record.name, suite.name, length, *found, card)


def _expected(scores: Sequence[Score], card_size: int) -> Interval | None:
    """Where a card's mean would lie by any of these. Its sample is taken to be another one."""
    ends: list[float] = []
    for score in scores:
        if (count := score.observations) < 2:
            return None
        lengths = [each.length for each in score if each.steps]
        mean = fmean(lengths)
        error = max(stdev(lengths), LEAST_SPREAD * mean) * sqrt(1 / count + 1 / card_size)
        half = student_t(count - 1) * error + COUNTING * mean
        ends += max(mean - half, 1), mean + half
    return min(ends), max(ends)


def _finding(card: CardComparison, score: Score) -> Finding:
    message = (
        f"You get {score.mean_length:.2f} on {card.suite} where the card of "
        f"{card.drafter.partition('@')[0]} has {card.acceptance_length:.2f} "
        f"(measured on {card.figures.engine})"
    )
    if card.differs:
        told = [f"{x.setting} is {_shown(x.here)} (card: {_shown(x.card)})" for x in card.differs]
        message += f", under other settings: {', '.join(told)}"
    elif not card.unknown:
        message += ", under the same settings"
    if card.unknown:
        message += f". Not known to be the same: {', '.join(card.unknown)}"
    if card.interval:
        low, high = card.interval
        side = "within" if low <= card.acceptance_length <= high else "outside"
        message += f". The card's figure is {side} your 95% range, {low:.2f} to {high:.2f}"
    else:
        message += ". Too few replies are sound to say more"
    if loops := sum(each.is_degenerate for each in score.prompts):
        message += f". As on a card, this mean counts the {loops} that loop"
    if card.outcome == "worse":
        fix = (
            "`dflash-forge smoke` tests the config, and `dflash-forge probe` has --parity for the "
            "engine. Rule out that the target is quantized as it loads, which is not seen here."
        )
        return warning("below-card", f"{message}.", fix)
    flags = " ".join(filter(None, map(_flag, card.differs)))
    fix = f"To come nearer the card's settings, measure with {flags}. " * bool(flags)
    fix += _BY_HUB_ID * ("drafter" in card.unknown)
    return info("card-figure", f"{message}.", fix.strip())


def _shown(value: Any) -> str:
    return value if isinstance(value, str) else "unset" if value is None else json.dumps(value)


def _flag(difference: Difference) -> str | None:
    """The option that gives the card's value, if there is one."""
    name, value = difference.setting, difference.card
    if name == "thinking":
        return "--thinking" if value else "--no-thinking"
    return f"--{name.replace('_', '-')} {value}" if name in _FLAGS and value is not None else None
