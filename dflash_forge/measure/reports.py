"""Reading back the JSON that a command printed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import zip_longest
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from dflash_forge.core import jsontext, limits
from dflash_forge.core.findings import ForgeError, Severity, too_new
from dflash_forge.core.sampling import Sampling
from dflash_forge.engines.client import Identity
from dflash_forge.measure.degenerate import is_degenerate
from dflash_forge.measure.prompts import BUILT_IN_PROMPTS, Prompt
from dflash_forge.measure.texts import NEW_TOKENS, Texts

NEWEST_VERSION = 1

T = TypeVar("T")
Share = Annotated[float, Meta(ge=0, le=1)]
Length = Annotated[float, Meta(ge=1, le=10_000)]
Count = Annotated[int, Meta(ge=0, le=2**53)]
Tokens = Annotated[int, Meta(ge=1, le=2**31)]


def read_report(path: Path | dict[str, Any], code: str, **shapes: type[T]) -> T:
    """`shapes` maps each command whose report will do to the dataclass that it is read into.

    Any other file is refused under `code`. A dict is a report's JSON.
    """
    if isinstance(path, dict):
        return _shaped(path, "<report>", code, shapes)
    report = jsontext.read_json_object(path, limit=limits.LARGE_JSON_BYTES).value
    return _shaped(report, path, code, shapes)


def any_report(report: dict[str, Any], origin: str) -> AnyReport:
    """What any command printed. Only those that measure name their format."""
    if isinstance(report.get("config"), str):  # its path
        report = report | {"config": None, "drafter": report.get("drafter") or report["config"]}
    if not str(report.get("format")).startswith("dflash-forge-") and "verdict" not in report:
        report = {key: report.get(key) for key in ("drafter", "target", "findings")}
    measuring = ("smoke", "probe", "recover", "compare", "tune")
    return _shaped(report, origin, "report-invalid", dict.fromkeys(measuring, AnyReport))


def _shaped(
    report: dict[str, Any], path: Path | str, code: str, shapes: Mapping[str, type[T]]
) -> T:
    kind = str(report.get("format", "dflash-forge-smoke"))
    shape = {f"dflash-forge-{command}": each for command, each in shapes.items()}.get(kind)
    cause = "its format is another"
    if shape:
        if type(version := report.get("version", 0)) in (int, float) and version > NEWEST_VERSION:
            raise too_new(path, "report", version, NEWEST_VERSION)
        stated = {key: value for key, value in report.items() if value is not None}
        try:
            # Not strict, because tools that pass JSON on write 8 as 8.0.
            return msgspec.convert(stated, shape, strict=False)
        except (ValueError, OverflowError) as failure:
            cause = str(failure)[:200]
    command = " or ".join(shapes)
    fix = f"Save what {command} prints with --json, and give that file."
    raise ForgeError(code, f"{path} is not a {command} report: {cause}.", fix)


@dataclass(frozen=True)
class ProbeSettings(Sampling):
    """How a server is asked for replies. The bounds hold for a stored report."""

    temperature: Annotated[float, Meta(ge=0, le=100)] = 0.0
    top_p: Share = 1.0
    top_k: Annotated[int, Meta(ge=-1, le=2**31)] = 0  # 0 keeps every token
    seed: int | None = None
    min_p: Share = 0.0
    max_new_tokens: Tokens = NEW_TOKENS
    thinking: bool = False
    reasoning_effort: str | None = None

    sampling = Sampling.filters  # its name in a ProbeReport

    @classmethod
    def of(cls, texts: Texts) -> ProbeSettings:
        asked = cls(**vars(texts.sampling), max_new_tokens=texts.new_tokens)
        return replace(asked, thinking=texts.thinking, reasoning_effort=texts.reasoning_effort)

    @property
    def deciding(self) -> dict[str, Any]:
        """Another seed is another draw of the same, and greedy decoding has no filters."""
        filters = self.filters if self.temperature else {"temperature": 0.0}
        return {"max_new_tokens": self.max_new_tokens, **self.reasoning, **filters}

    @property
    def reasoning(self) -> dict[str, Any]:
        return {"thinking": self.thinking, "reasoning_effort": self.reasoning_effort}


@dataclass(frozen=True)
class WeightSample:
    """Two digests. Other `values` prove other weights only where the `layout` is the same."""

    layout: str  # the tensors' names, shapes and types
    values: str


@dataclass(frozen=True)
class MeasuredTarget:
    name: str
    hub_id: str | None = None
    shape: tuple[int, int] | None = None  # its width and depth
    weights: WeightSample | None = None  # None unless they were on the machine


@dataclass(frozen=True)
class MeasuredServer:
    engine: str
    version: str | None = None
    model: str | None = None  # as requests name it, which is often an alias
    source: str | None = None  # the hub id or path that it says it loaded

    @classmethod
    def of(cls, server: Identity) -> MeasuredServer:
        return cls(server.engine, server.version, server.model, server.served.target)


@dataclass(frozen=True)
class Subject:
    """What a report measured. A part that is None or empty was not known."""

    weights: WeightSample | None = None  # the drafter's
    config: dict[str, Any] = field(default_factory=dict)  # what decides its drafts, by flat name
    target: MeasuredTarget | None = None
    server: MeasuredServer | None = None
    settings: ProbeSettings | None = None


class StoredFinding(Struct, frozen=True):
    code: str
    severity: Severity = "info"
    message: str = ""
    fix: str = ""


class _Part(Struct):
    text: str
    type: str = "text"


class _Function(Struct):
    name: str
    arguments: str = "{}"


class _ToolOrCall(Struct, omit_defaults=True):
    type: str
    function: _Function
    id: str | None = None


class StoredMessage(Struct, frozen=True, omit_defaults=True):
    role: str
    content: str | list[_Part] | None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_ToolOrCall] | None = None
    tool_call_id: str | None = None


class StoredPrompt(Struct, frozen=True):
    messages: tuple[StoredMessage, ...] = ()  # probe 0.1.0 kept only the label
    label: str = ""
    kind: str = "custom"
    text: str | None = None
    new_tokens: Count = 0
    seconds: Annotated[float, Meta(ge=1e-9, le=1e9)] | None = None
    acceptance_length: Length | None = None
    per_position: tuple[Share, ...] = ()
    steps: Count = 0
    other_traffic: bool = False
    tools: tuple[dict[str, Any], ...] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    sampling: ProbeSettings | None = None
    group: str | None = None
    conversation: int | None = None
    degenerate: bool | None = None  # older reports do not say

    def __post_init__(self) -> None:
        """Tools are checked, but kept whole, to be sent as they were."""
        msgspec.convert(self.tools or (), list[_ToolOrCall])

    @property
    def is_degenerate(self) -> bool:
        if self.degenerate is None:  # an empty text may have had reasoning, which is not kept
            return bool(self.text) and is_degenerate(self.text or "", self.new_tokens)
        return self.degenerate

    @property
    def prompt(self) -> Prompt:
        own = self.sampling
        return Prompt(
            msgspec.to_builtins(self.messages),
            self.kind,
            tools=self.tools,
            chat_template_kwargs=self.chat_template_kwargs,
            sampling=own and Sampling(*(getattr(own, each.name) for each in fields(Sampling))),
            group=self.group,
            conversation=self.conversation,
        )


class StoredReport(
    Struct, frozen=True, kw_only=True, rename={"results": "prompts", "stated": "settings"}
):
    """The keys by which any report says what it measured. Older releases wrote no `subject`."""

    subject: Subject | None = None
    target: str | None = None  # in a report of probe, these two are those of its --smoke
    config: dict[str, Any] | None = None
    stated: ProbeSettings | None = None
    results: Annotated[tuple[StoredPrompt, ...], Meta(max_length=limits.PROMPTS)] = ()
    url: str | None = None
    engine: str | None = None
    model: str | None = None
    versions: dict[str, str | None] = {}
    findings: tuple[StoredFinding, ...] = ()

    @property
    def prompts(self) -> tuple[Prompt, ...]:
        """Empty unless every prompt is known. A built-in one is known by its label."""
        built_in = {prompt.label: prompt for prompt in BUILT_IN_PROMPTS}
        found = [x.prompt if x.messages else built_in.get(x.label) for x in self.results]
        return tuple(filter(None, found)) if all(found) else ()


class AnyReport(StoredReport, frozen=True):
    drafter: str | None = None
    verdict: str | None = None
    acceptance_length: Length | None = None


class StoredRun(StoredReport, frozen=True):
    """A report of smoke or of probe."""

    verdict: Literal["healthy", "weak", "misconfigured", "broken", "inconclusive"]
    acceptance_length: Length | None = None
    acceptance_interval: tuple[Length, Length] | None = None
    per_position: tuple[Share, ...] = ()
    steps: Count = 0
    block_size: Count | None = None
    tokens_per_second: Annotated[float, Meta(ge=0, le=1e12)] | None = None
    max_new_tokens: Tokens = NEW_TOKENS
    drafter: str | None = None
    config_source: str | None = None

    @property
    def verdict_finding(self) -> StoredFinding | None:
        """Its `fix` is the advice that the run ended with."""
        return next((x for x in self.findings if x.code == f"verdict-{self.verdict}"), None)

    @property
    def settings(self) -> ProbeSettings:
        return self.stated or ProbeSettings(max_new_tokens=self.max_new_tokens)


class SmokeResult(StoredRun, frozen=True):
    acceptance_length: Length

    def __post_init__(self) -> None:
        if not all(each.messages for each in self.results):
            raise ValueError("one of its prompts has no messages")

    @property
    def replies(self) -> dict[int, str]:
        """By the index of the prompt."""
        return {at: each.text for at, each in enumerate(self.results) if each.text is not None}

    def length_with(self, drafts_per_step: int | None) -> float:
        """About what it would have measured with no more drafts in a step than that."""
        lost = self.per_position[drafts_per_step:] if drafts_per_step else ()
        return self.acceptance_length - sum(lost)

    def on(self, prompts: Sequence[Prompt]) -> SmokeResult:
        """With its figures pooled over these of its prompts, where it has them by prompt."""
        wanted = {prompt.key for prompt in prompts}
        kept = [each for each in self.results if each.prompt.key in wanted]
        steps = sum(each.steps for each in kept)
        if not steps or len(kept) == len(self.results):
            return self
        reached = ([each.steps * rate for rate in each.per_position] for each in kept)
        rates = tuple(sum(column) / steps for column in zip_longest(*reached, fillvalue=0))
        return msgspec.structs.replace(self, acceptance_length=1 + sum(rates), per_position=rates)
