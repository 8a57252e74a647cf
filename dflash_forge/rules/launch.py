"""Rules on a launch line. The engines' known faults have the rest."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from dflash_forge.core import files, hub
from dflash_forge.core.findings import Finding, ForgeError, Quote, error, info, listed, warning
from dflash_forge.drafters.drafter import Drafter, open_drafter
from dflash_forge.engines.launch.line import LaunchLine
from dflash_forge.engines.launch.mistakes import of_a_fork, reasons_for_no_drafter, refusals
from dflash_forge.engines.launch.named import (
    BUNDLED_DRAFTER,
    drafter_as_model,
    may_hide_drafter,
    served_drafter,
)
from dflash_forge.engines.launch.syntax import is_variable
from dflash_forge.engines.release import PROBE_IT
from dflash_forge.engines.serving import require_parallel_size
from dflash_forge.engines.setup import as_arguments, flag_number
from dflash_forge.rules.case import Case
from dflash_forge.rules.rule import Outcomes, rule
from dflash_forge.rules.typed_config import TypedConfig

_SPLIT = {"num_attention_heads", "num_key_value_heads", "intermediate_size"}
_CONVERTED = ("target_layer_ids", "mask_token_id", "block_size")
_SAMPLED = 8  # matrices, to tell two checkpoints of one training run apart
_USUAL_DRAFTS = 15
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
        version=line.release.version if line.release.is_named else None,
        target=line.target,
        drafter=line.speculation.drafter,
        method=line.speculation.method,
        drafts=line.drafts if line.speculation.is_dflash else line.speculation.drafts,
        dtype=line.flags.get("--dtype"),
        context=flag_number(line.flags.get(line.syntax.context)),
        tensor_parallel=line.tensor_parallel,
    )


@rule("launch-model")
def launch_model(case: Case, launch: LaunchLine) -> Outcomes:
    """The line's model is a whole model."""
    if launch.serves_drafter_alone:
        finding = drafter_as_model(launch, case.target.name if case.target else None)
        yield _at(launch.quote(launch.syntax.target), finding)


@rule("launch-method")
def launch_method(case: Case, launch: LaunchLine) -> Outcomes:
    """The line asks for DFlash, in words that the engine takes, and names a drafter."""
    speculation, title = launch.speculation, launch.engine.title
    yield from (launch.quoting(each, each.message) for each in refusals(launch))
    is_hidden = may_hide_drafter(launch)
    is_open = launch.other_branch or (is_hidden and not speculation.method)
    if is_open or reasons_for_no_drafter(launch):
        return
    if is_variable(speculation.method) or launch.has_drafter_for_target:
        return
    if launch.may_use_bundled_drafter:
        yield from _bundled_drafter(case, launch)
        return
    if speculation.is_dflash and (speculation.drafter or is_hidden):
        return
    with suppress(ForgeError):  # the class tells the method only of the drafter that was checked
        if speculation.detects_method and not _difference(case.drafter, served_drafter(launch)):
            return
    if speculation.method and not speculation.is_dflash:
        message = f"The launch line has {title} draft with {speculation.method}, not with DFlash."
    elif speculation.drafter:
        message = f"The launch line names a drafter, but does not tell {title} to use DFlash."
    else:
        message = f"The launch line gives {title} no drafter."
    fix = f"Switch it to this drafter. {_REWRITE}" if case.drafter.name else _flags_to_give(launch)
    finding = error("launch-no-drafter", message, fix)
    yield launch.quoting(finding, speculation.method or speculation.drafter)


def _bundled_drafter(case: Case, launch: LaunchLine) -> Iterator[Finding]:
    if not case.drafter.name:
        yield info("weights-not-checked", BUNDLED_DRAFTER, PROBE_IT)
    elif not (case.config and case.config.bundles_drafter):
        message = f"{BUNDLED_DRAFTER} Only {case.drafter.name} was, which the line does not serve."
        finding = warning("launch-drafter-differs", message, f"Switch the line. {_REWRITE}")
        yield launch.quoting(finding, launch.speculation.method)


def _flags_to_give(launch: LaunchLine) -> str:
    switch = launch.syntax.switch(launch.flags, "DRAFTER", _USUAL_DRAFTS)
    dropped = [name for name in switch.dropped if name in launch.flags]
    return (
        f"Give it {shlex.join(as_arguments(switch.flags))}"
        f"{f', and no {listed(dropped)}' if dropped else ''}. DRAFTER is a DFlash drafter for "
        f"{launch.target or 'its target'}; the count suits a block_size of {_USUAL_DRAFTS + 1}."
    )


@rule("launch-fork")
def launch_fork(launch: LaunchLine) -> Outcomes:
    """The line is spelled for the engine itself, which is what the other rules know."""
    yield from of_a_fork(launch)


@rule("launch-drafter")
def launch_drafter(case: Case, config: TypedConfig, launch: LaunchLine) -> Outcomes:
    """The line serves the drafter that was checked, or a copy of it."""
    if not launch.speculation.is_dflash or launch.serves_drafter_alone:
        return
    name, given = launch.speculation.drafter, case.drafter.name
    fix = f"Name no drafter, to check the line's own. Or switch the line. {_REWRITE}"
    try:
        difference = _difference(case.drafter, served_drafter(launch))
    except ForgeError:
        if not name or is_variable(name):  # other rules tell of that
            return
        repos = {Path(each).name.partition("@")[0].lower() for each in (name, given)}
        are_repos = all(map(hub.is_hub_id, (launch.on_this_machine(name), given)))
        if not (are_repos and len(repos) > 1):
            message = f"The launch line serves {name}, which could not be compared with {given}."
            note = info("launch-line-partly-read", message, "Only the latter was checked.")
            yield launch.quoting(note, name)
            return
        difference = "that is another repository"
    if difference:
        message = f"The launch line serves {name}, not {given}: {difference}."
        finding = warning("launch-drafter-differs", f"{message} Only the latter was checked.", fix)
        yield launch.quoting(finding, name)


def _difference(given: Drafter, source: str) -> str:
    """Empty if all that can be compared is alike. Raises ForgeError if `source` is unreadable."""
    names = filter(None, (given.name, given.weights_name))
    if any(Path(source).resolve() == files.as_path(name).resolve() for name in names):
        return ""
    served = open_drafter(source)
    if given.anatomy and served.anatomy and given.anatomy.geometry != served.anatomy.geometry:
        return "its weights have other shapes"
    one, other = given.checkpoint, served.checkpoint
    if given.config and served.config:
        ours, theirs = given.config.stated.values, served.config.stated.values
        if given.config.from_gguf != served.config.from_gguf:  # a conversion drops and rounds some
            theirs = {name: theirs[name] for name in _CONVERTED if name in ours and name in theirs}
            ours = {name: ours[name] for name in theirs}
        if keys := sorted(name for name in ours | theirs if ours.get(name) != theirs.get(name)):
            return f"its config differs in {listed(keys)}"
    if one and other and one.files and other.files:
        from dflash_forge.checkpoint.values import sample_digest  # it loads numpy

        # A quantized or converted copy has other values, and is still the same drafter.
        alike = [
            n
            for n, t in sorted(one.tensors.items())
            if n in other.tensors and t.dtype == other.tensors[n].dtype and len(t.shape) == 2
        ]
        samples = ([each.tensors[name] for name in alike[:_SAMPLED]] for each in (one, other))
        if one.format == other.format and len({sample_digest(s, 256, "F32") for s in samples}) > 1:
            return "its weights have other values"
    return ""


def _at(quote: Quote, finding: Finding) -> Finding:
    return replace(finding, evidence=(quote,))


def unread_parts(launch: LaunchLine) -> Iterator[Finding]:
    """export reports these too."""
    if launch.script.rejoined:
        finding = info(
            "launch-line-rejoined",
            f"A shell would end the command before {listed(launch.script.rejoined)}, because of a "
            "comment, or a backslash that is missing or has a space after it. It was read whole.",
            "If your script is written so, the server never gets those flags.",
        )
        yield _at(launch.quote(launch.syntax.long_name(launch.script.rejoined[0])), finding)
    if any(script.chose_branch for script in launch.scripts):
        yield info(
            "launch-line-partly-read",
            "The script's conditions were followed as they fall here, with no arguments.",
            "If you start it with other variables, set those for this command too.",
        )
    sourced = [f"the variables in {name}" for name in launch.unread_files]
    if hidden := [*launch.hidden_flags, *sourced]:
        yield warning(
            "launch-line-partly-read",
            f"These parts of the launch line were not checked: {listed(hidden)}.",
            "Give only the command that the script runs for you."
            if launch.other_branch
            else "Write their values into the line.",
        )


@rule("launch-readable")
def launch_readable(launch: LaunchLine) -> Outcomes:
    """A shell passes on the whole line, and no value that matters is hidden."""
    # A paste may have been broken on its way here, but a script runs as it is.
    is_script = launch.path and launch.path.suffix in (".sh", ".bash", ".sbatch", ".slurm")
    fix = "End each line of the command but its last with a backslash, and nothing after it."
    for each in unread_parts(launch):
        is_lost = is_script and each.code == "launch-line-rejoined"
        yield replace(each, severity="error", fix=fix) if is_lost else each


@rule("draft-count")
def draft_count(case: Case, config: TypedConfig, launch: LaunchLine) -> Outcomes:
    """The line asks for as many drafts as the drafter's block holds."""
    if launch.speculation.is_dflash and config.stated.block_size and not any(of_a_fork(launch)):
        for finding in _count_against_block(case, launch):
            yield launch.quoting(finding, launch.syntax.count)


def _count_against_block(case: Case, launch: LaunchLine) -> Iterator[Finding]:
    resolved, syntax = case.resolved, launch.syntax
    drafts, trained = launch.drafts, resolved.drafts_per_step
    if drafts is None or drafts == trained:
        return
    asks = f"{syntax.count} {drafts + syntax.count_offset} gives {drafts} drafts a step"
    if launch.speculation.drafts is None:
        asks = f"Without {syntax.count}, {launch.engine.title} makes {drafts} drafts a step"
    message = f"{asks}; the drafter's block of {resolved.block_size} holds {trained}."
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
        yield info("launch-draft-count", f"{message} {limit}", fix)
    else:
        yield info("launch-draft-count", message, f"Fewer can be faster under load. Else: {fix}")


@rule("tensor-parallel")
def tensor_parallel(case: Case, config: TypedConfig, launch: LaunchLine) -> Outcomes:
    """The drafter and the target can be split among the line's GPUs."""
    if launch.tensor_parallel is not None and not _SPLIT & set(case.resolved.missing):
        try:
            require_parallel_size(launch.tensor_parallel, case.resolved, case.target)
        except ForgeError as failure:
            yield _at(launch.quote(launch.syntax.tensor_parallel), failure.finding)
