"""Rules on a launch line and its drafter. The engines' known faults have the rest."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from dflash_forge.core.findings import Finding, ForgeError, error, info, listed, warning
from dflash_forge.engines.launch.line import LaunchLine
from dflash_forge.engines.parallel import require_parallel_size
from dflash_forge.engines.setup import flag_number
from dflash_forge.rules.case import Case
from dflash_forge.rules.rule import Outcomes, rule
from dflash_forge.rules.typed_config import TypedConfig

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


@rule("launch-method")
def launch_method(launch: LaunchLine) -> Outcomes:
    """The line asks for DFlash, in words that the engine takes, and names a drafter."""
    speculation, title = launch.speculation, launch.engine.title
    yield from speculation.faults
    is_hidden = launch.syntax.settings_file in launch.flags or not all(
        option.last.is_known for option in launch.options if not _is_unrelated(launch, option.name)
    )
    if speculation.faults or (is_hidden and not speculation.method):
        return
    if (speculation.is_dflash and speculation.drafter) or launch.serves_speculators_model:
        return
    if speculation.method and not speculation.is_dflash:
        message = f"The launch line has {title} draft with {speculation.method}, not with DFlash."
    elif speculation.drafter:
        message = f"The launch line names a drafter, but does not tell {title} to use DFlash."
    else:
        message = f"The launch line gives {title} no drafter."
    yield error("launch-no-drafter", message, f"Switch it to this drafter. {_REWRITE}")


@rule("launch-readable")
def launch_readable(launch: LaunchLine) -> Outcomes:
    """A shell passes on the whole line, and no value that matters is hidden."""
    yield from unread_parts(launch)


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


@rule("draft-count")
def draft_count(case: Case, config: TypedConfig, launch: LaunchLine) -> Outcomes:
    """The line asks for as many drafts as the drafter's block holds."""
    if not (launch.speculation.is_dflash and config.spec.block_size):
        return
    spec, syntax = case.resolved, launch.syntax
    drafts, trained = launch.drafts, spec.drafts_per_step
    if drafts is None or drafts == trained:
        return
    asks = f"{syntax.count} {drafts + syntax.count_offset} gives {drafts} drafts a step"
    if launch.speculation.drafts is None:
        asks = f"Without {syntax.count}, {launch.engine.title} makes {drafts} drafts a step"
    message = f"{asks}; the drafter's block of {spec.block_size} holds {trained}."
    fix = f"Set {syntax.count} to {trained + syntax.count_offset}."
    if drafts < 1:
        yield error("launch-draft-count", message, fix)
    elif drafts > trained and syntax.clamps_drafts:
        yield info("launch-draft-count", f"{message} It is cut to that.", fix)
    elif drafts > trained:
        longer = "A longer block than in training can lower acceptance at every position."
        yield warning("launch-draft-count", f"{message} {longer}", fix)
    elif launch.speculation.drafts is None:
        limit = f"The acceptance length cannot pass {drafts + 1}."
        yield warning("launch-draft-count", f"{message} {limit}", fix)
    else:
        yield info("launch-draft-count", message, f"Fewer can be faster under load. Else: {fix}")


@rule("tensor-parallel")
def tensor_parallel(case: Case, config: TypedConfig, launch: LaunchLine) -> Outcomes:
    """The drafter and the target can be split among the line's GPUs."""
    if launch.tensor_parallel is not None and not _SPLIT & set(case.resolved.missing):
        try:
            require_parallel_size(launch.tensor_parallel, case.resolved, case.target)
        except ForgeError as failure:
            yield failure.finding
