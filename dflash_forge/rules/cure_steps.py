"""A finding's cure as lines to paste into a shell."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from dflash_forge.core import hub
from dflash_forge.core.advice import free_folder, shell_path
from dflash_forge.core.blocks import printable
from dflash_forge.core.findings import Cure, Finding
from dflash_forge.drafters.drafter import CONFIG_NAME
from dflash_forge.engines.release import Release
from dflash_forge.engines.setup import as_arguments
from dflash_forge.rules.case import Case
from dflash_forge.rules.check import NOT_JSON, findings_alone

IF_ALIKE = "If it fails alike"  # what follows in a fix is not to be run yet
_COMMAND = re.compile(r"""`(dflash-forge (?:'[^']*'|"'"|[^`'"])+)`\.?""")
_FOR_AN_ENGINE = re.compile(r"\(For \S+: .*\)$")  # a command makes it needless
_PLACEHOLDER = re.compile(r"\b(WEIGHTS|DRAFTER|TARGET|CONFIG|URL|ENGINE|LINE|FILE|VERSION)\b")


def steps_of(case: Case, cause: Finding, repairs: Sequence[Cure]) -> list[str]:
    """Lines for a shell. All that is not a command to run is a comment."""
    fix, way = cause.fix, cause.cure.ways[0] if cause.cure else Cure()
    if case.release and "`dflash-forge export`" in fix and not way.flags:
        fix += f" Run `{_exporting(case, case.release)}`, and serve as its last line does."
    if way.release:
        advice = way.advice if way.advice in fix else ""
        steps = [advice, *_installing(case, Release.parse(way.release)), fix.replace(advice, "")]
    elif cause.code == "config-not-dflash" and (path := _config_in_the_way(case)):
        aside = shlex.join(["mv", shell_path(path), shell_path(free_folder(str(path), ".other"))])
        steps = ["Nothing replaces another model's config, so put it aside:", _Command(aside)]
        steps += _parted(case, fix)
    elif _is_repaired(case, cause, repairs):
        steps = [_FOR_AN_ENGINE.sub("", fix), *_repairing(case)]
    else:
        steps = list(_parted(case, fix))
        if len(steps) > 1 and case.next_steps.config and not case.drafter.name:
            steps.insert(0, "On the machine that has the drafter's files:")
    if way.keys and case.config and case.config.file.from_gguf:
        steps.append("A GGUF file holds its own config: export it again from the original weights")
    if (flags := shlex.join(as_arguments(way.flags))) not in fix:
        steps.append(f"Add to the launch line: {flags}")
    sentences = (each if isinstance(each, _Command) else each.strip(" .;,") for each in steps)
    return [str(x) if isinstance(x, _Command) else f"# {printable(x)}" for x in sentences if x]


class _Command(str):
    """A step to run, as opposed to one to read."""


def _parted(case: Case, fix: str) -> Iterator[str]:
    """Its first whole command, and each that follows from that. Any other is an alternative."""
    at = 0
    for found in _COMMAND.finditer(fix):
        lead = fix[at : found.start()]
        is_due = IF_ALIKE not in lead and (not at or re.search(r"\b[Tt]hen\b", lead))
        if is_due and _can_be_pasted(found[1]):
            yield from (lead, _Command(_in_place(case, found[1])))
            at = found.end()
    yield _FOR_AN_ENGINE.sub("", fix[at:]) if at else fix


def _in_place(case: Case, command: str) -> str:
    """recover would write beside the config, where no engine looks. It keeps a backup."""
    words, config = shlex.split(command), case.next_steps.config
    if words[1] != "recover" or "-o" in words or not config:
        return command
    return shlex.join([*(x for x in words if x != "--force"), "-o", shell_path(config), "--force"])


def _can_be_pasted(command: str) -> bool:
    """Whole, and with nothing that a shell would act on: a stored report may say anything."""
    try:
        words = shlex.split(command)
    except ValueError:
        return False
    return len(words) > 2 and shlex.join(words) == command and not _PLACEHOLDER.search(command)


def _is_repaired(case: Case, cause: Finding, repairs: Sequence[Cure]) -> bool:
    """Whether the repairs that `validate --fix` makes would end it."""
    if not (case.config and (repairs or cause.code in NOT_JSON)) or case.config.file.from_gguf:
        return False
    before, after = (
        sum(f.code == cause.code and f.severity != "info" for f in findings_alone(each))
        for each in (case, case.cured(*repairs))
    )
    return cause.code in NOT_JSON or after < before


def _repairing(case: Case) -> Iterator[str]:
    steps, place = case.next_steps, hub.locate(case.drafter.name)
    if isinstance(place, hub.Repo) and not steps.config:
        copy = str(free_folder(place.id.partition("/")[2]))
        revision = ["--revision", place.revision] if place.revision else []
        only = ["--include", f"{place.folder}/*"] if place.folder else []  # and not its target
        yield "It is on the hub, so mend a copy, and serve that folder:"
        yield _Command(
            shlex.join(["hf", "download", place.id, *revision, *only, "--local-dir", copy])
        )
        folder = Path(copy, place.folder)
        steps = replace(steps, weights=str(folder), config=folder / CONFIG_NAME)
    else:
        yield "This does so, and keeps a backup:"
    yield _Command(steps.repair())


def _config_in_the_way(case: Case) -> Path | None:
    """Another model's config, beside the weights of a DFlash drafter alone."""
    is_alone = case.checkpoint and not case.checkpoint.is_inside_target
    is_dflash = is_alone and case.drafter.variant.is_dflash
    return (
        case.config.path if is_dflash and case.config and not case.config.bundles_drafter else None
    )


def _exporting(case: Case, release: Release) -> str:
    given = case.launch.as_argument if case.launch else None
    return case.next_steps.export(release.option, *(("--command", given) if given else ()))


def _installing(case: Case, release: Release) -> Iterator[str]:
    if case.launch and case.launch.image:
        tag = release.version if release.engine.commits else f"v{release.version}"
        yield f"Change the tag of the image {case.launch.image.shown} to one of {tag}"
    elif release.engine.classes and not release.engine.commits:  # its releases are on PyPI
        yield "In a container, change the image's tag. Else, in the server's environment:"
        yield _Command(f"pip install {release.engine.name}=={release.version}")
