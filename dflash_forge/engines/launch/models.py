"""The release, the target and the drafter that a line names, beside those that the user gave."""

from __future__ import annotations

from dflash_forge.core import files, hub
from dflash_forge.core.findings import Finding, ForgeError, error, warning
from dflash_forge.engines.launch.line import LaunchLine
from dflash_forge.engines.launch_syntax import is_variable
from dflash_forge.engines.release import Release
from dflash_forge.targets.facts import TargetFacts
from dflash_forge.targets.load import load_target


def release_of(line: LaunchLine, named: Release | None) -> Release:
    """A version that the user names wins over the image's tag."""
    release = named or Release.parse(line.engine.name)
    if release.engine is not line.engine:
        raise ForgeError(
            "launch-engine-differs",
            f"The launch line starts {line.engine.title}, not {release.engine.title}.",
            f"Name {line.engine.name}, or no engine at all.",
        )
    if line.version and not release.is_named:
        return Release.parse(f"{line.engine.name}@{line.version}")
    return release


def served_drafter(line: LaunchLine) -> str:
    """Where the line's drafter is. Raises ForgeError if it names none that is here."""
    name = line.target if line.serves_speculators_model else line.speculation.drafter
    fix = "Name the drafter as well: `dflash-forge validate DRAFTER --command LINE`."
    if name is None and line.speculation.faults:
        fault = line.speculation.faults[0]
        raise ForgeError(fault.code, fault.message, fault.fix)
    if name is None:
        raise ForgeError("launch-no-drafter", "The launch line names no drafter.", fix)
    source = line.on_this_machine(name, line.speculation.drafter_revision)
    try:
        hub.locate(source)
    except ForgeError:
        raise ForgeError("file-not-found", _not_here(line, "drafter", name), fix) from None
    return source


def line_target(
    line: LaunchLine, given: files.PathLike | None
) -> tuple[TargetFacts | None, list[Finding]]:
    """The given target, or else the line's. None leaves it to the one that the config records."""
    named = None if given is None else load_target(given)
    if line.serves_speculators_model:
        return named, []
    try:
        served = _load(line)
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


def _load(line: LaunchLine) -> TargetFacts:
    if line.target is None:
        raise ForgeError("target-not-given", "The launch line names no target.", "")
    source = line.on_this_machine(line.target, line.flags.get("--revision"))
    if line.syntax.target not in line.flags:
        source = source.partition(":")[0]  # org/name:quantization
    try:
        hub.locate(source)
    except ForgeError:
        raise ForgeError("file-not-found", _not_here(line, "target", line.target), "") from None
    return load_target(source)


def _outline(target: TargetFacts) -> str:
    return f"{target.num_hidden_layers} layers of width {target.hidden_size}"


def _not_here(line: LaunchLine, role: str, name: str) -> str:
    if is_variable(name):
        cause = "depends on a variable that the line does not set"
    elif line.container and not line.container.outside(name):
        cause = "lies in the container, under no mount from this machine"
    else:
        cause = f"is not at {line.on_this_machine(name)}"
    return f"The line's {role}, {name}, {cause}."
