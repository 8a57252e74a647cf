"""A figure belongs to what was measured: the record of that, and the check of a stored one."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from hashlib import sha256
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from dflash_forge.checkpoint.table import Checkpoint, Tensor
from dflash_forge.config.model import ResolvedConfig, comparable, same
from dflash_forge.core import files
from dflash_forge.core.findings import Finding, ForgeError, Quote, info, listed, warning
from dflash_forge.drafters.reading import Reading
from dflash_forge.drafters.registry import TABLE
from dflash_forge.measure.reports import (
    AnyReport,
    MeasuredServer,
    MeasuredTarget,
    ProbeSettings,
    StoredReport,
    Subject,
    WeightSample,
)
from dflash_forge.measure.texts import Texts
from dflash_forge.rules.case import Case
from dflash_forge.rules.rule import Outcomes, rule
from dflash_forge.targets.facts import TargetFacts, bundled_target, model_name
from dflash_forge.targets.stored import is_here, open_stored

if TYPE_CHECKING:
    from dflash_forge.targets.target import Target

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_PARAMETER_COUNT = re.compile(r"(?<![a-z\d.])\d[\d.]*[bm](?![a-z\d])")
_SAMPLED_VALUES = 1 << 15  # of each of a drafter's tensors
# Tensors and fields that an export may drop or rewrite.
_CHANGED_BY_EXPORT = re.compile(r"embed_tokens|lm_head|confidence_head|d2t|t2d|^vocab_size|mrope")
_ROTATED = re.compile(r"\.[qk]_(proj|norm)\.")
_WIDE_FLOATS = ("F64", "F32", "BF16")  # sampled as BF16, so a copy that was cast to it agrees

Part = Literal["weights", "shape", "config", "target", "server", "settings"]
SAME_PAIR: tuple[Part, ...] = ("weights", "shape", "config", "target")


@dataclass(frozen=True)
class Use:
    """What a stored report is taken for. A difference in a part not listed is a warning."""

    must_agree: tuple[Part, ...]
    may_differ: tuple[Part, ...]
    fix: str
    code: str = "report-mismatch"


AS_REFERENCE = Use(
    SAME_PAIR,
    (),
    "Run smoke on the drafter, config and target that are served, and give that report.",
)
AS_EVIDENCE = Use(SAME_PAIR, (), "Measure again: its findings may be of something else.")
AS_BASELINE = Use(
    ("target", "settings"),
    ("weights", "shape", "config", "server"),
    "Give a report of the same target, and no option that changes its settings.",
)


class Mismatch(NamedTuple):
    part: Part
    how: str  # follows "was measured"
    is_proven: bool = True


def subject_of(
    case: Case,
    settings: Texts | ProbeSettings | None = None,
    reading: Reading | None = None,
    opened: Target | None = None,
) -> Subject:
    """`reading` is what ran, where that is not the case's own config. Nothing is downloaded.

    `opened` is the case's target, if its weights are open already.
    """
    checkpoint = reading.checkpoint if reading else case.checkpoint
    values = _deciding(reading.config) if reading else _meaning(case)
    if checkpoint and checkpoint.format == "gguf":
        # Its export settles these: it has one style of RoPE, and one causality for all layers.
        is_mixed = len({*(values.get("layer_types") or ())}) > 1
        for name in ("rope_is_neox_style", "input_embedding_scale", *["is_causal"] * is_mixed):
            values.pop(name, None)
    ignored = case.anatomy.ignored if case.anatomy else ()
    return Subject(
        weights=_drafter_sample(checkpoint, ignored) if checkpoint else None,
        config=values,
        target=_measured_target(case.target, opened) if case.target else None,
        server=MeasuredServer.of(case.server) if case.server else None,
        settings=ProbeSettings.of(settings) if isinstance(settings, Texts) else settings,
    )


def check_report(
    report: StoredReport, path: files.PathLike, case: Case, current: Subject, use: Use
) -> list[Finding]:
    """Refuses a proven mismatch in what must agree, and says what differs or is unchecked."""
    stored, findings = recorded_subject(report, case), []
    found = list(mismatches(stored, current))
    for part, how, is_proven in sorted(found, key=lambda each: not each.is_proven):
        message = f"{path} was measured {how}."
        if is_proven and part in use.must_agree:
            raise ForgeError(use.code, message, use.fix)
        code = "report-differs" if is_proven else "report-unchecked"
        is_expected = part in use.may_differ
        findings.append(info(code, message) if is_expected else warning(code, message, use.fix))
    said = {each.part for each in found}
    unknown = [part for part in _unknown(stored, current) if part in {*use.must_agree} - said]
    if unknown and report.subject is None:
        message = f"{path} is an older report, so it is unchecked for: {', '.join(unknown)}."
        findings.append(warning("report-unchecked", message, "Measure again to have it checked."))
    elif unknown:
        message = f"{path} is unchecked for what is not known of both runs: {', '.join(unknown)}."
        findings.append(info("report-unchecked", message))
    return findings


@rule("report")
def stored_faults(case: Case, reports: tuple[tuple[str, AnyReport], ...]) -> Outcomes:
    """No stored report of this drafter and target found a fault."""
    for name, report in reports:
        is_repeated = (
            case.probed if report.url else case.config and not (report.subject or report.verdict)
        )
        if is_repeated:
            continue  # its checks have just run again
        try:
            if case.config:
                yield from check_report(report, name, case, subject_of(case), AS_EVIDENCE)
        except ForgeError as failure:
            yield replace(failure.finding, severity="warning")
            continue
        for each in report.findings:
            if each.severity != "info":
                quote = Quote(name, None, f"{each.severity}[{each.code}]")
                yield Finding(each.code, each.severity, each.message, each.fix, evidence=(quote,))


def recorded_subject(report: StoredReport, case: Case) -> Subject:
    """A report's own keys count before its `subject`, which older ones lack."""
    subject = report.subject or Subject()
    target, server, values = subject.target, subject.server, subject.config
    if report.model and not (server and server.model == report.model):
        engine = report.engine or ""
        server = MeasuredServer(engine, report.versions.get(engine), report.model)
    if report.url is None and report.config is not None:
        stated = _meaning(case.with_config(report.config))
        values = {name: stated.get(name, value) for name, value in values.items()} or stated
    if report.target and (target is None or (report.url is None and target.name != report.target)):
        target = _named_target(report.target)
    return Subject(subject.weights, values, target, server, report.stated or subject.settings)


def mismatches(stored: Subject, current: Subject) -> Iterator[Mismatch]:
    """What differs, or may. A part that either does not know gives nothing."""
    if how := _other_target(stored, current):
        yield how
    changed = _changes(stored.config, current.config)
    shapes = [
        changed.pop(name) for name in (*TABLE.fixed_by("shape"), "variant") if name in changed
    ]
    if shapes:
        yield Mismatch("shape", f"with another drafter: {listed(shapes)}")
    elif (old := stored.weights) and (new := current.weights) and old.values != new.values:
        if old.layout == new.layout:
            yield Mismatch("weights", "with other weights, such as another checkpoint's")
        else:
            how_stored = "with weights that are stored in another form, and may be other weights"
            yield Mismatch("weights", how_stored, is_proven=False)
    if changed:
        yield Mismatch("config", f"with another config: {listed([*changed.values()])}")
    if (then := stored.server) and (now := current.server):
        if then.engine != now.engine:
            yield Mismatch("server", f"on {then.engine}, not on {now.engine}")
        elif then.version and now.version and then.version != now.version:
            yield Mismatch("server", f"on {then.engine} {then.version}, not on {now.version}")
    old_asked, new_asked = (x.settings.deciding if x.settings else {} for x in (stored, current))
    if asked := _changes(old_asked, new_asked):
        yield Mismatch("settings", f"with other settings: {listed([*asked.values()])}")


def _unknown(*both: Subject) -> list[Part]:
    targets = [each.target and each.target.weights and each.target.weights.values for each in both]
    known: dict[Part, bool] = {
        "weights": all(each.weights for each in both),
        "config": all(each.config for each in both),
        "target": all(targets) and len({*targets}) == 1,
        "settings": all(each.settings for each in both),
    }
    return [part for part in known if not known[part]]


def _other_target(stored: Subject, current: Subject) -> Mismatch | None:
    """A server's word is held against the other server's, or else against the other's target."""
    names = served_id(stored.server), served_id(current.server)
    old, new = (_named_target(name) if name else None for name in names)
    found = [_told_apart(stored.target, current.target)]
    if old or new:
        found.append(_told_apart(old or stored.target, new or current.target, is_served=True))
    return max(filter(None, found), key=lambda each: each.is_proven, default=None)


def served_id(server: MeasuredServer | None) -> str | None:
    """Only a hub id says which model a server runs. An alias or a path proves nothing."""
    name = server and (server.source or server.model)
    return name if name and _is_hub_id(name) else None


def _told_apart(
    old: MeasuredTarget | None, new: MeasuredTarget | None, *, is_served: bool = False
) -> Mismatch | None:
    """By the weights where both were sampled, then by the shape, and last by the name."""
    if not (old and new):
        return None
    if old.weights and new.weights:
        if old.weights.values == new.weights.values:
            return None
        if old.weights.layout == new.weights.layout:
            return Mismatch("target", f"on {old.name}, with other weights than {new.name} has")
    if old.shape and new.shape and old.shape != new.shape:
        return Mismatch("target", f"on {old.name}, which has another shape than {new.name}")
    if _names(old) & _names(new):
        return None
    first, second = (model_name(each.hub_id or "") for each in (old, new))
    counts = [{*_PARAMETER_COUNT.findall(each)} for each in (first, second)]
    # A copy adds to its model's name. A server may be given any, so it must name a known model.
    is_other = first not in second and second not in first
    if (is_other and (not is_served or (old.shape and new.shape))) or (
        all(counts) and not counts[0] & counts[1]
    ):
        return Mismatch("target", f"on {old.hub_id}, not on {new.hub_id}")
    return Mismatch("target", f"on {old.name}, which may not be {new.name}", is_proven=False)


def _names(target: MeasuredTarget) -> set[str]:
    return {model_name(name) for name in (target.name, target.hub_id) if name}


def _is_hub_id(name: str) -> bool:
    return bool(HUB_ID.fullmatch(name)) and not name.lower().endswith(".gguf")


def _named_target(name: str) -> MeasuredTarget:
    hub_id = name.partition("@")[0]
    known = bundled_target(hub_id)
    shape = (known.facts.hidden_size, known.facts.num_hidden_layers) if known else None
    return MeasuredTarget(name, hub_id if _is_hub_id(hub_id) else None, shape)


def _measured_target(facts: TargetFacts, opened: Target | None) -> MeasuredTarget:
    hub_id = None if facts.adapter else facts.base_model if facts.is_gguf else facts.hub_id
    shape = facts.hidden_size, facts.num_hidden_layers
    return MeasuredTarget(facts.name, hub_id, shape, _target_sample(facts, opened))


def _target_sample(facts: TargetFacts, opened: Target | None) -> WeightSample | None:
    from dflash_forge.checkpoint.values import fingerprint  # it loads numpy

    with suppress(ForgeError):  # a config alone, or a format that is not read here
        if opened or is_here(facts):
            stored = opened.stored if opened else open_stored(facts)
            tensors = stored.checkpoint.tensors | (stored.adapter.tensors if stored.adapter else {})
            layout = _digest((name, each.shape, each.dtype) for name, each in tensors.items())
            mark = opened.fingerprint if opened else fingerprint(stored.checkpoint, stored.adapter)
            return WeightSample(layout, mark)
    return None


def _drafter_sample(checkpoint: Checkpoint, ignored: tuple[str, ...]) -> WeightSample | None:
    from dflash_forge.checkpoint.values import sample_digest  # it loads numpy

    tensors = {
        name: _last_row(tensor) if _ROTATED.search(name) else tensor
        for name, tensor in sorted(checkpoint.tensors.items())
        if name not in ignored and not _CHANGED_BY_EXPORT.search(name)
    }
    # GGUF widens all but the matrices.
    layout = _digest(
        (name, each.shape, "" if each.dtype in _WIDE_FLOATS else each.dtype)
        for name, each in tensors.items()
        if len(each.shape) == 2
    )
    with suppress(ForgeError):  # only their headers are here
        return WeightSample(layout, sample_digest(tensors.values(), _SAMPLED_VALUES, "BF16"))
    return None


def _last_row(tensor: Tensor) -> Tensor:
    """It stays in place when queries and keys are reordered for llama.cpp."""
    size = tensor.nbytes // max(tensor.shape[0], 1) if tensor.shape else tensor.nbytes
    offset = tensor.offset + tensor.nbytes - size
    return replace(tensor, shape=tensor.shape[1:], offset=offset, nbytes=size)


def _digest(rows: Iterable[tuple[str, tuple[int, ...], str]]) -> str:
    return sha256(json.dumps(sorted(rows)).encode()).hexdigest()


def _meaning(case: Case) -> dict[str, Any]:
    """Of its config, in whichever dialect. Empty if there is none that can be read."""
    with suppress(ForgeError):
        case.require_config().require_usable()
        return _deciding(case.resolved)
    return {}


def _deciding(config: ResolvedConfig) -> dict[str, Any]:
    config = config if config.slides else config.replace(sliding_window=None)
    own = {field.name for field in config.variant_keys.fields}
    left_out = {*config.missing, *TABLE.fixed_by("saving"), *TABLE.variant_fields - own}
    left_out |= {name for name, field in TABLE.fields.items() if field.rating == "none"}
    return {
        name: value
        for name, value in comparable(config).items()
        if name not in left_out and not _CHANGED_BY_EXPORT.search(name)
    }


def _changes(old: dict[str, Any], new: dict[str, Any]) -> dict[str, str]:
    return {
        name: f"{name} {json.dumps(old[name])[:80]} (here {json.dumps(new[name])[:80]})"
        for name in old
        if name in new and not same(old[name], new[name])
    }
