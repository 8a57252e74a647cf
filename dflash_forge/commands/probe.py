"""Acceptance of a running vLLM, SGLang or llama.cpp server, and the likely cause if it is low."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from dflash_forge import __version__
from dflash_forge.commands.report import Report
from dflash_forge.core import files, limits
from dflash_forge.core.extra import require_run_extra
from dflash_forge.core.findings import Finding, ForgeError, listed, warning
from dflash_forge.core.options import called_with, flag_of, require_between
from dflash_forge.core.progress import Progress, silent
from dflash_forge.core.typed_json import HIDDEN, inline_property, json_property
from dflash_forge.drafters.drafter import drafter_in, open_drafter
from dflash_forge.engines.client import Client, Identity
from dflash_forge.engines.server import Counts
from dflash_forge.measure.against import Against, ProbeResult
from dflash_forge.measure.default_thinking import DefaultThinking, default_thinking
from dflash_forge.measure.ladder import require_served
from dflash_forge.measure.prober import (
    SHORTEST_WITH_A_DRAFT,
    Exchange,
    FailedPrompt,
    Figures,
    Probed,
    Prober,
    Watched,
    figures_of,
)
from dflash_forge.measure.prompts import Prompt, Traffic
from dflash_forge.measure.reports import ProbeSettings, SmokeResult, StoredRun, Subject, read_report
from dflash_forge.measure.score import Depth, Score, TextPart
from dflash_forge.measure.suites import SUITE_TOKENS
from dflash_forge.measure.texts import NEW_TOKENS
from dflash_forge.measure.thinking import thinks
from dflash_forge.measure.traffic import choose_prompts, overruled
from dflash_forge.measure.watch import watch_traffic
from dflash_forge.rules.cards import CardComparison, against_card
from dflash_forge.rules.case import Case
from dflash_forge.rules.context import LongContext
from dflash_forge.rules.doctor_inputs import point_to_doctor
from dflash_forge.rules.gates import Gates
from dflash_forge.rules.parity import Parity
from dflash_forge.rules.server_verdict import Blame, judge_server, leads_in, second_opinion
from dflash_forge.rules.subject import AS_BASELINE, AS_REFERENCE, check_report, subject_of
from dflash_forge.search.served_context import probe_context

PARITY_TOKENS = 80  # a reply; a fault that changes a step in twenty then shows
TIMEOUT = 120  # seconds for a request, or one for each new token if that is more
SLOWEST_PREFILL = 50  # tokens a second
_DAY = 86_400
_RANGES = {
    "timeout": (0.001, _DAY),
    "watch": (0.001, 7 * _DAY),
    "max_new_tokens": (SHORTEST_WITH_A_DRAFT, 2**31),
    "temperature": (0, 100),
    "top_p": (0.000001, 1),
    "top_k": (-1, 2**31),
    "min_p": (0, 1),
    "limit": (1, limits.PROMPTS),
    "seed": (0, 2**31 - 1),
}
_SETTINGS = tuple(vars(ProbeSettings()))
_SENDING = (*_SETTINGS, "prompts", "smoke", "suite", "limit", "by", "context")
_PLACING = ("gpus", "device", "dtype", "max_memory")

_Given = Mapping[str, Any]  # probe's arguments, but for those that are None


@dataclass(frozen=True)
class _SmokeFigure:
    verdict: str
    acceptance_length: float


@dataclass(frozen=True)
class _Measured:
    engine: str
    model: str | None
    versions: dict[str, str | None]
    drafter: str | None = None  # from the smoke report, as are target and config
    target: str | None = None
    config: dict[str, Any] | None = None


@dataclass(frozen=True)
class ProbeReport(Report):
    url: str
    identity: Identity = field(metadata=HIDDEN)
    settings: ProbeSettings | None  # None with --watch
    samples: tuple[Exchange, ...] = field(metadata=HIDDEN)
    counts: Counts | None = field(metadata=HIDDEN)  # None if the server does not speculate
    verdict: str
    smoke: SmokeResult | None = None
    diagnosis: Blame | None = None  # needs a smoke report
    against: Against | None = None
    failed_prompts: tuple[FailedPrompt, ...] = ()
    checked_config: str | None = None  # the served drafter, if it was known and could be read
    watched: Watched | None = field(default=None, metadata=HIDDEN)
    format: Literal["dflash-forge-probe"] = field(default="dflash-forge-probe", init=False)
    version: Literal[1] = field(default=1, init=False)
    score: Score = field(default_factory=Score, metadata=HIDDEN)  # `counts`, prompt by prompt
    subject: Subject | None = None
    parity: Parity | None = None  # with --parity
    card: CardComparison | None = None  # with --suite, if the drafter's figure is on record
    default_thinking: DefaultThinking | None = None  # if it thinks unless told not to
    long_context: LongContext | None = None  # with `context`: the same questions at each length

    @property
    def ok(self) -> bool:
        return super().ok and self.verdict != "broken"

    @property
    def acceptance_length(self) -> float | None:
        return self.figures["acceptance_length"]

    @inline_property
    def figures(self) -> Figures:
        return figures_of(self.score)

    @json_property
    def drafts_per_step(self) -> int | None:
        return self.score.drafts_per_step if self.score.steps else None

    @json_property
    def mean_acceptance_length(self) -> float | None:
        """The mean of the prompts' own lengths, as model cards give it."""
        return self.score.mean_length if self.score.steps and self.samples else None

    @json_property
    def by_depth(self) -> tuple[Depth, ...]:
        """By the tokens of context at the middle of each reply."""
        return self.score.by_depth

    @json_property
    def breakdown(self) -> tuple[TextPart, ...]:
        """The steps, split in several ways. Each request counts whole."""
        return self.score.breakdown

    @json_property
    def tokens_per_second(self) -> float:
        """Over whole requests, prefill included. With --watch, over all of the server's traffic."""
        if self.watched:
            return self.watched.tokens / self.watched.seconds
        return sum(s.tokens for s in self.samples) / sum(s.seconds for s in self.samples)

    @json_property
    def watched_seconds(self) -> float | None:
        return self.watched.seconds if self.watched else None

    @json_property
    def logged_as(self) -> str | None:
        """The acceptance rate as the engine's log words it."""
        rate = self.figures["acceptance_rate"]
        return None if rate is None else self.identity.server.logged_rate.format(rate)

    @json_property
    def _prompts(self) -> tuple[Exchange, ...]:
        return self.samples

    @json_property
    def _smoke(self) -> _SmokeFigure | None:
        smoke = self.smoke
        return _SmokeFigure(smoke.verdict, smoke.acceptance_length) if smoke else None

    @inline_property
    def _setup(self) -> _Measured:
        engine, smoke = self.identity.engine, self.smoke
        versions = {"dflash-forge": __version__, engine: self.identity.version}
        measured = (smoke.drafter, smoke.target, smoke.config) if smoke else ()
        return _Measured(engine, self.identity.model, versions, *measured)


def probe(
    url: str,
    *,
    smoke: files.PathLike | None = None,
    prompts: files.PathLike | Sequence[Any] | None = None,
    max_new_tokens: int | None = None,
    engine: str | None = None,
    model: str | None = None,
    api_key: str | None = None,
    timeout: float | None = None,
    progress: Progress = silent,
    config: files.PathLike | None = None,
    target: files.PathLike | None = None,
    against: files.PathLike | None = None,
    watch: float | None = None,
    thinking: bool | None = None,
    temperature: float | None = None,
    top_p: float | None = None,
    top_k: int | None = None,
    min_p: float | None = None,
    seed: int | None = None,
    min_acceptance: float | None = None,
    fail_on_loss: bool = False,
    max_loss: float | None = None,
    parity: bool = False,
    gpus: str | Sequence[int] | None = None,
    device: str | None = None,
    dtype: str | None = None,
    max_memory: str | None = None,
    suite: str | None = None,
    limit: int | None = None,
    by: str | None = None,
    context: int | None = None,
    reasoning_effort: str | None = None,
) -> ProbeReport:
    """Send prompts to `url`, and to no other address. Raises ForgeError if it cannot be used.

    `smoke` and `against` are files with the JSON of smoke and of an earlier probe: their prompts
    and settings are replayed unless others are given, and their figures compared. `config` is the
    served drafter. `watch` reads the counters for so many seconds in place of sending prompts.
    `timeout` is in seconds, for each request. `api_key` defaults to DFLASH_FORGE_API_KEY.
    `min_acceptance` is a gate on the length; `fail_on_loss` and `max_loss` are gates on `against`.
    `parity` finds which reading of the config predicts the server's steps. It needs the `run`
    extra, and runs the target once, where `gpus`, `device`, `dtype` and `max_memory` say.
    """
    thinking = thinks(thinking, reasoning_effort)
    given = {name: value for name, value in locals().items() if value is not None}
    _check_options(given)
    gates = Gates(min_acceptance, fail_on_loss, max_loss)
    gates.require_other_side(against is not None)
    point_to_doctor(url, "log", "launch", "drafter", "report")

    smoked = earlier = None
    if smoke is not None:
        smoked = read_report(files.as_path(smoke), "report-invalid", smoke=SmokeResult)
    if against is not None:
        earlier = read_report(files.as_path(against), "report-invalid", probe=ProbeResult)
    stored = smoked or earlier
    if stored and stored.prompts and (prompts, suite, by) == (None, None, None):
        traffic = Traffic(stored.prompts[:limit])
    else:
        traffic = choose_prompts(prompts, suite, limit, int(seed or 0), by)
    # Only greedy steps can be predicted.
    asked = overruled(traffic, thinking, reasoning_effort, 0 if parity else temperature).prompts
    settings = _settings(stored, given)

    patience = max(TIMEOUT, settings.max_new_tokens, (context or 0) // SLOWEST_PREFILL)
    client = Client(url, api_key, timeout or min(patience, _DAY))
    if context is not None:
        require_served(context, settings.max_new_tokens, client.connect(model=model))
    identity = client.identify(engine, model)
    case, leads, is_its_target = _check_served(identity, config, target)
    served = case if is_its_target else replace(case, target=None)
    subject, notes = subject_of(served, None if watch else settings), []
    for report, path, use in ((smoked, smoke, AS_REFERENCE), (earlier, against, AS_BASELINE)):
        if report and path:
            notes += check_report(report, path, case, subject, use)

    compared = by_default = None
    if parity:
        case = replace(case, progress=progress)
        case, probed, compared = _with_parity(case, client, settings, asked, given)
    elif watch:
        probed = watch_traffic(client, identity, watch, progress)
    else:
        probed = Prober(client, identity, settings).send(asked, progress)
    if thinking is None and not (settings.thinking or parity):
        by_default, found = default_thinking(client, identity, probed, max_new_tokens, progress)
        notes += found
    control = None if smoked or parity else second_opinion(client, identity, probed, progress)

    has_thought = by_default is not None
    card, on_card = against_card(case, probed.as_asked, probed.settings, has_thought=has_thought)
    verdict, blame, findings = judge_server(
        case, identity, leads, probed, smoked, compared, by_default, control, card
    )
    findings += [*traffic.findings, *probed.score.findings, *notes, *on_card]
    findings += _caveats(identity, traffic, smoked, given)
    comparison = climbed = None
    if earlier:
        comparison = Against.of(probed, earlier, os.fspath(against or ""))
        findings += comparison.caveats(probed, earlier, bool(gates.loss_flag))
    if context is not None and probed.score.steps:
        climbed = probe_context(case, client, settings, asked, context, progress)
        findings += [*climbed.findings, *climbed.gated(gates, "The server")]
    findings += _at_gates(gates, probed, comparison, by_default)
    return ProbeReport(
        url=client.url,
        identity=identity,
        settings=probed.settings,
        samples=probed.exchanges,
        counts=probed.score.counts if probed.score.steps else None,
        verdict=verdict,
        smoke=smoked,
        diagnosis=blame,
        against=comparison,
        failed_prompts=probed.failed,
        checked_config=case.drafter.name or None,
        watched=probed.watched,
        score=probed.score,
        subject=subject,
        parity=compared,
        card=card,
        default_thinking=by_default,
        long_context=climbed,
        findings=tuple(findings),
    )


def _check_options(given: _Given) -> None:
    for name, (least, most) in _RANGES.items():
        require_between(name, given.get(name), least, most)
    placing = [flag_of(name) for name in _PLACING if name in given]
    sending = [flag_of(name) for name in _SENDING if name in given]
    sending += ["--parity"] if given.get("parity") else []
    if "watch" in given and (flags := ", ".join(sending + placing)):
        message = f"--watch sends no prompt, so {flags} cannot go with it."
        raise ForgeError("option-invalid", message, "Leave out one or the other.")
    if placing and "--parity" not in sending:
        message = f"Without --parity no model runs here, so {', '.join(placing)} has no use."
        raise ForgeError("option-invalid", message, "Leave it out, or add --parity.")


def _settings(stored: StoredRun | None, given: _Given) -> ProbeSettings:
    """Those of the report that is replayed, as far as no others are given."""
    usual = PARITY_TOKENS if given.get("parity") else NEW_TOKENS
    usual = SUITE_TOKENS if "suite" in given else usual
    settings = stored.settings if stored else ProbeSettings(max_new_tokens=usual)
    if given.get("thinking") is False:
        settings = replace(settings, reasoning_effort=None)
    return replace(settings, **{name: given[name] for name in _SETTINGS if name in given})


def _caveats(
    server: Identity, traffic: Traffic, smoked: SmokeResult | None, given: _Given
) -> Iterator[Finding]:
    if "watch" in given and "model" not in given and server.other_models:
        message = f"Only {server.model} was watched, and not {listed(server.other_models)}."
        yield warning("other-models", message, "Choose with --model.")
    if smoked and smoked.prompts and traffic.prompts != smoked.prompts:
        message = "These are not the prompts that smoke ran, so the two figures may not compare."
        yield warning("settings-differ", message, "Leave out --prompts.")


def _at_gates(
    gates: Gates, probed: Probed, comparison: Against | None, thinking: DefaultThinking | None
) -> Iterator[Finding]:
    """Each process that was watched must reach the minimum, or a good one could hide a bad one."""
    parts = probed.processes or (probed.score,)
    name = "The server" if len(parts) == 1 else "One of the server's processes"
    lowest = Score() if probed.is_void else min(parts, key=lambda each: each.length)
    yield from gates.on_length(name, lowest)
    if comparison:
        yield from gates.on_loss("The server", comparison.name, comparison.gap)
    if thinking:
        yield from gates.on_length("When it thinks, the server", thinking.probed.score)


def _with_parity(
    case: Case, client: Client, settings: ProbeSettings, prompts: Sequence[Prompt], given: _Given
) -> tuple[Case, Probed, Parity]:
    """The case comes back with the drafter's weights at hand."""
    assert case.server
    require_run_extra()
    served, refusal = case.server.served, None
    if settings.temperature:
        refusal = "Sampled steps cannot be predicted.", "Give --temperature 0."
    elif not served.may_be_dflash:
        refusal = f"The server speculates with {served.method}.", "Leave out --parity."
    elif not case.config:
        refusal = "The served drafter is not known here.", "Give its folder or hub id as --config."
    elif not case.drafter.variant.is_dflash:
        refusal = f"{case.drafter.name} is {case.drafter.variant.title}.", "Leave out --parity."
    if refusal:
        message = f"--parity replays the greedy steps of a DFlash drafter. {refusal[0]}"
        raise ForgeError("option-invalid", message, refusal[1])
    case.require_target()
    case = replace(case, drafter=case.drafter.downloaded(case.progress))
    case.progress("Starting torch", 0, 1)
    from dflash_forge.search.parity import probe_parity
    from dflash_forge.targets.machine import PlacementOptions

    placement = called_with(PlacementOptions.parse, given)
    return case, *probe_parity(case, client, settings, prompts, placement)


def _check_served(
    server: Identity, config: files.PathLike | None, target: files.PathLike | None
) -> tuple[Case, list[Finding], bool]:
    """What the user names must be usable. What the server names may be out of reach.

    Also whether the case's target is the served one: the config's own may be only its base.
    """

    def checked(case: Case, is_its_target: bool) -> tuple[Case, list[Finding], bool]:
        case = replace(case, server=server, release=server.release).with_tables_compared()
        return case, leads_in(case, server), is_its_target

    source, served = None if config is None else drafter_in(config), server.served
    if source is None and served.may_be_dflash:
        source = server.within_reach(served.drafter)
    try:
        if source is not None:
            drafter = open_drafter(source)
            drafter.require_config()
            if target is None and (its_own := server.within_reach(served.target)):
                with suppress(ForgeError):  # then the config's recorded target will do
                    return checked(Case.open(drafter, its_own), True)
            return checked(Case.open(drafter, target), target is not None)
        if target is not None:
            return checked(Case.open(None, target), True)
    except ForgeError:
        if config is not None or target is not None:
            raise
    return checked(Case(), False)
