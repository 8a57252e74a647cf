"""`smoke`: real draft-verify decoding with the real target, and a verdict."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

from dflash_forge.checkpoint.memory import Source
from dflash_forge.commands.report import Report
from dflash_forge.core import files
from dflash_forge.core.advice import shell_path
from dflash_forge.core.extra import require_run_extra, versions
from dflash_forge.core.findings import Finding, ForgeError, info
from dflash_forge.core.options import called_with
from dflash_forge.core.progress import Progress, silent
from dflash_forge.core.typed_json import INLINE, JsonObject, json_property
from dflash_forge.drafters.reading import Reading
from dflash_forge.measure.intervals import Outcome, PairedDifference
from dflash_forge.measure.prompt_files import Conversations, Prompts
from dflash_forge.measure.prompts import Prompt
from dflash_forge.measure.reports import Subject
from dflash_forge.measure.score import Acceptance, Score, TextPart
from dflash_forge.measure.texts import Estimate, TextOptions
from dflash_forge.rules.cards import CardComparison, against_card
from dflash_forge.rules.case import Case
from dflash_forge.rules.check import remarks
from dflash_forge.rules.context import LongContext
from dflash_forge.rules.gates import Gates
from dflash_forge.rules.release_cost import ReleaseCost, layers_read, release_cost
from dflash_forge.rules.release_readings import ReleaseReading
from dflash_forge.rules.replies import degenerate_replies, slow_parts
from dflash_forge.rules.rivalry import Contest, TriedRival
from dflash_forge.rules.subject import subject_of
from dflash_forge.rules.verdict import Name, judge_run

if TYPE_CHECKING:
    from dflash_forge.measure.runner import Runner


@dataclass(frozen=True)
class SmokeSettings:
    max_new_tokens: int
    temperature: float
    top_p: float
    top_k: int
    seed: int
    thinking: bool
    raw_last_tap: bool
    device: str
    dtype: str
    trace: str | None  # the trace that was replayed in place of a live run
    reasoning_effort: str | None = None


@dataclass(frozen=True)
class PromptResult(JsonObject):
    prompt: Prompt = field(metadata=INLINE)
    text: str
    new_tokens: int
    acceptance: Acceptance = field(metadata=INLINE)


@dataclass(frozen=True)
class OtherDrafter(JsonObject):
    """The other side of --against. `difference` is the drafter under test minus this one."""

    name: str
    config: dict[str, Any]
    acceptance: Acceptance = field(metadata=INLINE)
    difference: PairedDifference

    @json_property
    def _difference(self) -> float:
        """The drafter under test minus this one."""
        return self.difference.value

    @json_property
    def _difference_interval(self) -> tuple[float, float]:
        return self.difference.interval

    @json_property
    def outcome(self) -> Outcome:
        return self.difference.outcome


@dataclass(frozen=True)
class SmokeReport(Report):
    drafter: str
    target: str
    config: dict[str, Any]
    config_source: str  # where it was read, or "inferred"
    block_size: int
    versions: dict[str, str]
    settings: SmokeSettings
    verdict: Name
    acceptance: Acceptance = field(metadata=INLINE)
    lossless: bool | None  # None when sampling, or replaying a trace
    tokens_per_second: float | None  # after the prefill; None when replaying a trace
    baseline_tokens_per_second: float | None
    peak_memory: dict[str, int]  # bytes, by device
    prompts: tuple[PromptResult, ...]
    against: OtherDrafter | None
    speedup: float | None = None  # over plain decoding; None unless the timing is clear
    speedup_interval: tuple[float, float] | None = None
    planned_memory: dict[str, int] = field(default_factory=dict)  # bytes, by device
    target_passes: int = 0  # how many times its layers were run through
    source: str = "target"  # of the replies: "target", "server" or "text"
    own_share: float | None = None  # of their tokens that are its greedy choice; None in a live run
    estimate: Estimate | None = None  # as it was stated before tracing; None without tracing
    format: Literal["dflash-forge-smoke"] = field(default="dflash-forge-smoke", init=False)
    version: Literal[1] = field(default=1, init=False)
    mean_acceptance_length: float | None = None  # of the prompts' own lengths
    rivals: tuple[TriedRival, ...] = ()  # the configs that were tried in this one's place
    least_visible_loss: float | None = None  # to any of them, as a share; None if none was tried
    subject: Subject | None = None
    engine_cost: ReleaseCost | None = None  # with `engine`: the same text as that release drafts it
    card: CardComparison | None = None  # with `suite`, if the drafter's figure is on record
    breakdown: tuple[TextPart, ...] = ()  # the steps, split in several ways
    long_context: LongContext | None = None  # with `context`: the same questions at each length

    @json_property
    def _max_new_tokens(self) -> int:
        return self.settings.max_new_tokens

    @property
    def acceptance_length(self) -> float:
        return self.acceptance.length


def smoke(
    drafter: Source = ".",
    target: files.PathLike | None = None,
    *,
    config: Source | None = None,
    against: Source | None = None,
    engine: str | None = None,
    prompts: Prompts | None = None,
    text: Conversations | None = None,
    server: str | None = None,
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    top_p: float = 1.0,
    top_k: int = 0,
    seed: int = 0,
    suite: str | None = None,
    limit: int | None = None,
    by: str | None = None,
    context: int | None = None,
    thinking: bool | None = None,
    reasoning_effort: str | None = None,
    raw_last_tap: bool = False,
    min_acceptance: float | None = None,
    fail_on_loss: bool = False,
    max_loss: float | None = None,
    trace: files.PathLike | None = None,
    save_trace: files.PathLike | None = None,
    force: bool = False,
    gpus: str | Sequence[int] | None = None,
    device: str | None = None,
    dtype: str | None = None,
    max_memory: str | None = None,
    progress: Progress = silent,
) -> SmokeReport:
    """Measure a drafter and test its config. Needs the `run` extra.

    `target` defaults to the one that the config records. `prompts` is a file, or a list of texts.
    The replies come from `text` (conversations), `server` or `trace`, or else from the target.
    `against` is another config or drafter. With `engine`, as in "vllm@0.21.0", it also measures
    what that release costs this drafter. Raises ForgeError on bad input.
    """
    require_run_extra()
    gates = Gates(min_acceptance, fail_on_loss, max_loss)
    gates.require_other_side(against is not None)
    options = called_with(TextOptions.parse, locals())
    progress("Starting torch", 0, 1)
    from dflash_forge.measure.runner import Runner
    from dflash_forge.search.contest import contest
    from dflash_forge.search.context import measure_context
    from dflash_forge.targets.machine import PlacementOptions

    placement = PlacementOptions.parse(gpus=gpus, device=device, dtype=dtype, max_memory=max_memory)
    names = [drafter] if against is None else [drafter, against]
    case, *others = Case.open_each(
        names,
        target,
        config=config,
        engine=engine,
        server=options.server,
        download=True,
        progress=progress,
    )
    reading, *_ = readings = [each.reading(raw_last_tap) for each in (case, *others)]
    if raw_last_tap and not all(each.is_dflash for each in readings):
        message = "--raw-last-tap is for DFlash drafters only."
        raise ForgeError("option-invalid", message, "Leave it out, or use compare.")
    if engine is not None and not reading.is_dflash:
        raise ForgeError("option-invalid", "--engine is for DFlash drafters only.", "Leave it out.")
    served = ReleaseReading(case, reading, case.release) if engine and case.release else None
    # Apart from the text that the verdict rests on, and first, so that its memory is free again.
    (ladder,) = measure_context([(case, reading)], options, placement, progress)
    runner = Runner(case.require_target(), options, placement, progress)
    return run_smoke(runner, [case, *others], readings, contest, gates, served, ladder)


def run_smoke(
    runner: Runner,
    cases: Sequence[Case],
    readings: Sequence[Reading],
    contest: Callable[[Case, Reading, Runner, Score], Contest],
    gates: Gates,
    served: ReleaseReading | None = None,
    ladder: LongContext | None = None,
) -> SmokeReport:
    """Of the first case; a second is the other side of --against."""
    from dflash_forge.measure.live import Speed

    (case, *others), reading = cases, readings[0]
    facts, options = runner.target.facts, runner.options
    with runner:
        runner.keeps_excerpt = reading.is_dflash
        runner.further_layers = layers_read(served) if served else ()
        if live := runner.run_live(readings):
            texts, score = live.texts, live.score
        else:
            runner.prepare(readings)
            texts, score = runner.trace.texts, runner.score(reading)
        score = runner.labelled(score, texts)
        lossless, score_live = (live.lossless, runner.score_live) if live else (None, None)
        raced = contest(case, reading, runner, score) if reading.is_dflash else None
        # It advises an export for the named release, if that runs the drafter.
        judged = case if served and not served.stop else replace(case, release=None)
        verdict = judge_run(judged, texts, score, lossless, raced, score_live)
        against_report, failed = None, list(gates.on_length(case.drafter.name, score))
        for other, rival in zip(others, readings[1:], strict=True):
            ours, theirs = runner.score(reading), runner.score(rival)
            name, raw = other.drafter.name, other.config_used.raw
            against_report = OtherDrafter(name, raw, theirs.acceptance, ours.against(theirs))
            failed += gates.on_loss(case.drafter.name, name, against_report.difference)
        rerun = ["smoke", shell_path(reading.checkpoint.source), "--target", facts.name, "--config"]
        found = remarks(replace(case, rerun=rerun))
        if cost := release_cost(served, runner, found) if served else None:
            failed += cost.gated(gates, f"{case.drafter.name} under {case.release}")
    subject = subject_of(case, texts, reading, runner.target)
    card, on_card = against_card(case, score, subject.settings, is_replayed=not live)
    findings = (
        *found,
        *(note for each in others for note in (*each.reading_findings, *each.drafter.notices)),
        *_on_the_last_tap(readings, facts.num_hidden_layers - 1),
        *options.findings,
        *runner.findings,
        *([_NOT_LIVE] if options.source == "target" and not live else []),
        *score.findings,
        *degenerate_replies(score),
        *slow_parts(score),
        *on_card,
        *((*ladder.findings, *ladder.gated(gates, case.drafter.name)) if ladder else ()),
        verdict.finding,
        *(cost.findings if cost else ()),
        *failed,
    )
    return SmokeReport(
        drafter=case.drafter.name,
        target=facts.name,
        config=case.config_used.raw,
        config_source=case.config_source,
        block_size=reading.config.block_size,
        versions=versions(),
        settings=SmokeSettings(
            max_new_tokens=texts.new_tokens,
            temperature=texts.sampling.temperature,
            top_p=texts.sampling.top_p,
            top_k=texts.sampling.top_k,
            seed=texts.sampling.seed or 0,
            thinking=texts.thinking,
            raw_last_tap=reading.raw_last_tap,
            device=runner.placement.description,
            dtype=str(runner.placement.dtype).removeprefix("torch."),
            trace=str(options.trace) if options.trace else None,
            reasoning_effort=texts.reasoning_effort,
        ),
        verdict=verdict.name,
        acceptance=score.acceptance,
        lossless=lossless,
        **asdict(live.speed if live else Speed()),
        peak_memory=runner.peak_memory,
        prompts=tuple(
            PromptResult(x.prompt, runner.chat.decode(x.reply), len(x.reply), each.acceptance)
            for x, each in zip(texts, score, strict=True)
        ),
        against=against_report,
        planned_memory=runner.planned_memory,
        target_passes=runner.passes,
        source=texts.source,
        own_share=None if live else texts.own_share,
        estimate=runner.estimate,
        mean_acceptance_length=score.mean_length,
        rivals=raced.rivals if raced else (),
        least_visible_loss=raced.least_visible_loss if raced and raced.rivals else None,
        subject=subject,
        engine_cost=cost,
        card=card,
        breakdown=score.breakdown,
        long_context=ladder,
        findings=tuple(dict.fromkeys(findings)),
    )


def _on_the_last_tap(readings: Sequence[Reading], last: int) -> Iterator[Finding]:
    if any(each.is_dflash and last in each.config.target_layer_ids for each in readings):
        is_raw = readings[0].raw_last_tap
        how = "raw" if is_raw else "after the final norm, as z-lab's loop reads it"
        fix = f"Run {'without' if is_raw else 'with'} --raw-last-tap to compare."
        yield info("last-tap-read", f"Layer {last}, the last, was read {how}.", fix)


_NOT_LIVE = info(
    "live-loop-skipped",
    "The steps were replayed from the target's own replies, which gives the same acceptance. "
    "The live loop was left out, so neither speed nor losslessness was measured.",
)
