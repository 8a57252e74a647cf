"""What a launch line names, found from this machine: the release, the drafter and the target."""

from __future__ import annotations

from contextlib import suppress

from dflash_forge.core import files, hub
from dflash_forge.core.advice import NextSteps
from dflash_forge.core.findings import Finding, ForgeError, error, info, listed, warning
from dflash_forge.drafters.drafter import drafter_in
from dflash_forge.drafters.reference import find_reference
from dflash_forge.engines.launch.line import LaunchLine
from dflash_forge.engines.launch.mistakes import reasons_for_no_drafter
from dflash_forge.engines.launch.syntax import is_variable
from dflash_forge.engines.release import PROBE_IT, Release
from dflash_forge.targets.facts import TargetFacts
from dflash_forge.targets.load import load_target

BUNDLED_DRAFTER = (
    "The launch line names no drafter, so it can use only one that its target bundles. "
    "Such a drafter cannot be checked."
)


def release_of(line: LaunchLine, named: Release | None) -> tuple[Release, list[Finding]]:
    """A version that the user names wins over the image's tag."""
    tagged, title = line.release, line.engine.title
    if named and named.engine is not line.engine:
        raise ForgeError(
            "launch-engine-differs",
            f"The launch line starts {title}, not {named.engine.title}.",
            f"Name {line.engine.name}, or no engine at all.",
        )
    image = line.image and f"The line's image, {line.image.shown},"
    if named and named.is_named:
        if not tagged.is_named or named.version == tagged.version.partition("+")[0]:
            return named, []
        message = f"{image} has {tagged}, but {named.version} was named, and that was checked."
        fix = "Change the image's tag too, or name no version."
        return named, [] if named == tagged else [warning("launch-release", message, fix)]
    has = f"has {tagged}" if tagged.is_named else f"does not say which release of {title} it has"
    return tagged, [info("launch-release", f"{image} {has}.")] if image else []


def served_drafter(line: LaunchLine) -> str:
    """Where the line's drafter is. Raises ForgeError if it names none that is here."""
    name = line.target if line.has_drafter_for_target else line.speculation.drafter
    fix = "Name the drafter as well: `dflash-forge validate DRAFTER --command LINE`."
    if line.serves_drafter_alone and not line.model_config:  # known only by its name
        raise ForgeError.of(drafter_as_model(line))
    if (name is None or is_variable(name)) and (faults := reasons_for_no_drafter(line)):
        raise ForgeError.of(faults[0])
    if name is None and (hidden := may_hide_drafter(line)):
        message = f"The line's drafter, if it has one, is in what was not read: {listed(hidden)}."
        raise ForgeError("launch-line-unreadable", message, fix)
    if name is None and line.may_use_bundled_drafter:
        raise ForgeError("launch-no-drafter", BUNDLED_DRAFTER, PROBE_IT)
    if name is None:
        raise ForgeError("launch-no-drafter", "The launch line names no drafter.", fix)
    source = line.on_this_machine(name, line.speculation.drafter_revision)
    if line.syntax.hub_target and hub.is_hub_id(source.partition(":")[0]):  # org/name:quantization
        return str(drafter_in(source))
    return _located(line, source, "drafter", name, fix)


def may_hide_drafter(line: LaunchLine) -> list[str]:
    return [*line.hidden_flags, *(line.unread_files if line.syntax.takes_variables else ())]


def drafter_as_model(line: LaunchLine, target: str | None = None) -> Finding:
    known = find_reference(line.target or "")
    target = target or (known.target if known else None)
    fix = f"Serve {target or 'the model that it was trained for'}, with this as its drafter."
    if target and line.as_argument and not (line.model_config and line.model_config.from_gguf):
        steps = NextSteps(line.on_this_machine(line.target or ""), target)
        command = steps.export(line.engine.name, "--command", line.as_argument)
        fix += f" This prints the line for that: `{command}`"
    return error(
        "drafter-as-model",
        f"The launch line's model, {line.target}, is a drafter. It reads its target's hidden "
        "states, so it cannot run alone.",
        fix,
    )


def line_target(
    line: LaunchLine, given: files.PathLike | None
) -> tuple[TargetFacts | None, list[Finding]]:
    """The given target, or else the line's. None leaves it to the one that the config records."""
    named = None if given is None else load_target(given)
    if line.has_drafter_for_target:
        return named, []
    try:
        served = _load_served_target(line)
    except ForgeError as failure:
        message = f"{failure.finding.message} So the line's own target was not checked."
        fix = "Name its folder or config.json with --target."
        return named, [] if named else [warning("target-not-checked", message, fix)]
    if named and _outline(named) != _outline(served):
        message = (
            f"The launch line serves {line.target} ({_outline(served)}), which is not "
            f"{named.name} ({_outline(named)})."
        )
        return named, [error("launch-target-differs", message, "Correct the line, or --target.")]
    # The line's own copy decides the dtype and the quantization.
    return served, []


def _load_served_target(line: LaunchLine) -> TargetFacts:
    if line.target is None:
        raise ForgeError("target-not-given", "The launch line names no target.", "")
    source = line.on_this_machine(line.target, line.flags.get("--revision"))
    if line.syntax.target not in line.flags:
        source = source.partition(":")[0]  # org/name:quantization
    return load_target(_located(line, source, "target", line.target))


def _outline(target: TargetFacts) -> str:
    return f"{target.num_hidden_layers} layers of width {target.hidden_size}"


def _located(line: LaunchLine, source: str, role: str, name: str, fix: str = "") -> str:
    """`source` is the place on this machine of what the line calls `name`."""
    with suppress(ForgeError):
        hub.locate(source)
        return source
    if is_variable(name):
        cause = "depends on a variable that the line does not set"
    elif line.container and isinstance(volume := line.container.source(name), str):
        cause = f"lies in {volume}, which cannot be read from here"
    elif line.container and not line.container.outside(name):
        cause = "lies in the container, under no mount from this machine"
    elif (place := line.on_this_machine(name)) == name:
        cause = "was not found here"
    else:
        cause = f"is not at {place}"
    raise ForgeError("file-not-found", f"The line's {role}, {name}, {cause}.", fix)
