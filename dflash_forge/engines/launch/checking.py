"""What a launch line gets wrong about its drafter. The engines' tables have the rest."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from dflash_forge.config.model import ResolvedConfig
from dflash_forge.core.findings import Finding, ForgeError, error, info, listed, warning
from dflash_forge.engines.launch.models import serves_speculators_model
from dflash_forge.engines.launch.reading import LaunchLine
from dflash_forge.engines.setup import flag_number
from dflash_forge.export.parallel import require_parallel_size
from dflash_forge.rules.inputs import CheckInputs

_SPLIT = {"num_attention_heads", "num_key_value_heads", "intermediate_size"}
_REWRITE = "`dflash-forge export` with the same --command prints the line with that done."


@dataclass(frozen=True)
class LaunchSummary:
    """What was read from the line. None is a setting that it leaves to the engine."""

    engine: str
    version: str | None  # from the image's tag
    target: str | None
    drafter: str | None
    method: str | None
    drafts: int | None  # for each step, without the anchor
    dtype: str | None
    context: int | None
    tensor_parallel: int | None  # None if a variable hides it


def summary_of(line: LaunchLine) -> LaunchSummary:
    return LaunchSummary(
        engine=line.engine.name,
        version=line.version,
        target=line.target,
        drafter=line.speculation.drafter,
        method=line.speculation.method,
        drafts=line.drafts if line.speculation.is_dflash else line.speculation.drafts,
        dtype=line.flags.get("--dtype"),
        context=flag_number(line.flags.get(line.syntax.context)),
        tensor_parallel=line.tensor_parallel,
    )


def line_findings(line: LaunchLine, inputs: CheckInputs) -> list[Finding]:
    spec, target = inputs.resolved, inputs.target
    findings = [*line.speculation.faults, *_method(line), *unread_parts(line)]
    if line.speculation.is_dflash and inputs.spec.block_size:
        findings += _draft_count(line, spec)
    if line.tensor_parallel is not None and not _SPLIT & set(spec.missing):
        try:
            require_parallel_size(line.tensor_parallel, spec, target)
        except ForgeError as failure:
            findings.append(failure.finding)
    return findings


def unread_parts(line: LaunchLine) -> Iterator[Finding]:
    if line.script.rejoined:
        yield info(
            "launch-line-rejoined",
            f"A shell would end the command before {listed(line.script.rejoined)}, because of a "
            "comment, or a backslash that is missing or has a space after it. It was read whole.",
            "If your script is written so, the server never gets those flags.",
        )
    others = {o.last for o in line.options if o.value and _is_unrelated(line, o.name)}
    hidden = [w.text for w in line.arguments if not w.is_known and w not in others]
    if settings := line.flags.get(line.syntax.settings_file or ""):
        hidden.append(f"the flags in {settings}")
    if hidden:
        yield warning(
            "launch-line-partly-read",
            f"These parts of the launch line were not checked: {listed(hidden)}.",
            "Write their values into the line.",
        )


def _is_unrelated(line: LaunchLine, name: str) -> bool:
    """A flag such as --api-key, whose value no check needs."""
    return name.partition(".")[0] not in line.syntax.flags


def _method(line: LaunchLine) -> Iterator[Finding]:
    speculation, title = line.speculation, line.engine.title
    is_hidden = line.syntax.settings_file in line.flags or not all(
        option.last.is_known for option in line.options if not _is_unrelated(line, option.name)
    )
    if speculation.faults or (is_hidden and not speculation.method):
        return
    if (speculation.is_dflash and speculation.drafter) or serves_speculators_model(line):
        return
    if speculation.method and not speculation.is_dflash:
        message = f"The launch line has {title} draft with {speculation.method}, not with DFlash."
    elif speculation.drafter:
        message = f"The launch line names a drafter, but does not tell {title} to use DFlash."
    else:
        message = f"The launch line gives {title} no drafter."
    yield error("launch-no-drafter", message, f"Switch it to this drafter. {_REWRITE}")


def _draft_count(line: LaunchLine, spec: ResolvedConfig) -> Iterator[Finding]:
    syntax, drafts, trained = line.syntax, line.drafts, spec.drafts_per_step
    if drafts is None or drafts == trained:
        return
    asks = f"{syntax.count} {drafts + syntax.count_offset} gives {drafts} drafts a step"
    if line.speculation.drafts is None:
        asks = f"Without {syntax.count}, {line.engine.title} makes {drafts} drafts a step"
    message = f"{asks}; the drafter's block of {spec.block_size} holds {trained}."
    fix = f"Set {syntax.count} to {trained + syntax.count_offset}."
    if drafts < 1:
        yield error("launch-draft-count", message, fix)
    elif drafts > trained and syntax.clamps_drafts:
        yield info("launch-draft-count", f"{message} It is cut to that.", fix)
    elif drafts > trained:
        longer = "A longer block than in training can lower acceptance at every position."
        yield warning("launch-draft-count", f"{message} {longer}", fix)
    elif line.speculation.drafts is None:
        limit = f"The acceptance length cannot pass {drafts + 1}."
        yield warning("launch-draft-count", f"{message} {limit}", fix)
    else:
        yield info("launch-draft-count", message, f"Fewer can be faster under load. Else: {fix}")
