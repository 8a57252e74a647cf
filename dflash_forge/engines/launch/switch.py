"""The user's line, edited in place to serve another drafter. All else stays as it was typed."""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from dflash_forge.core.findings import Finding, ForgeError, info, warning
from dflash_forge.engines.launch.line import LaunchLine, Option
from dflash_forge.engines.launch.read import launch_lines
from dflash_forge.engines.launch.scripts.nested import for_inner_shell, handed_over
from dflash_forge.engines.launch.shell import BASH, Edit, Script, unreadable
from dflash_forge.engines.launch.syntax import Switch
from dflash_forge.engines.setup import Flags, as_arguments

_CHANGED = "launch-line-changed"


def switched(
    line: LaunchLine, drafter: Path, drafts: int, target: str
) -> tuple[LaunchLine, list[Finding]]:
    """`target` is used only if the line has a drafter in its target's place."""
    findings: list[Finding] = []
    change = partial(_switched, drafter=drafter, drafts=drafts, target=target, findings=findings)
    return _with_its_copies(line, change), findings


def with_flags(line: LaunchLine, flags: Flags) -> LaunchLine:
    return _with_its_copies(line, lambda each: _set(each, flags))


def _with_its_copies(line: LaunchLine, change: Callable[[LaunchLine], LaunchLine]) -> LaunchLine:
    after = change(line)
    for index in line.copies:
        after = change(_read_again(after, after.text, index))
    return replace(_read_again(after, after.text, line.index), copies=line.copies)


def _read_again(line: LaunchLine, text: str, index: int) -> LaunchLine:
    lines = launch_lines(text, line.path)
    if index >= len(lines):
        raise unreadable("cannot be edited safely", "Give only the command that starts the server.")
    return lines[index]


def _switched(
    line: LaunchLine, drafter: Path, drafts: int, target: str, findings: list[Finding]
) -> LaunchLine:
    _refuse_second_reading(line, drafter)
    if word := line.end_of_split_json:
        cause = f"has JSON without quotes around it, at line {line.quote_word(word).line}"
        raise unreadable(cause, "Put it in single quotes, or take it out with its flag.")
    container = line.container
    path = (container and container.inside(drafter)) or str(drafter)
    switch = line.syntax.switch(line.flags, path, drafts)
    flags = dict(switch.flags)
    if line.has_drafter_for_target:
        flags[line.syntax.target] = target
    after = _set(line, flags, switch.dropped)
    if after.speculation.drafter != path:
        raise _by_hand(line, "sets its drafter in a place that wins over the line", flags)
    if container and not container.inside(drafter):
        after, finding = _mounted(after, drafter.parent if drafter.suffix == ".gguf" else drafter)
        findings.append(finding)
    findings += _changes(line, after, switch)
    return after


def _mounted(line: LaunchLine, folder: Path) -> tuple[LaunchLine, Finding]:
    container, done = line.container, info(_CHANGED, f"A mount lets the container see {folder}.")
    unseen = f"The container cannot see {folder}, and a mount could not safely be added."
    assert container
    if line.workload:
        from dflash_forge.engines.launch.manifests.rewrite import mount_in_words, with_mount

        if not (text := with_mount(line.workload, folder)):
            return line, warning(_CHANGED, unseen, f"Add {mount_in_words(line.workload, folder)}.")
        fix = "It is a hostPath: on another node, copy the folder there or to one of its volumes."
        done = done if container.is_here else replace(done, fix=fix)
        return _read_again(line, text, line.index), done
    if not container.is_new:
        message = f"The line enters a running container, which may not see {folder}."
        fix = "Copy or mount the folder there, under the same path."
        return line, warning(_CHANGED, message, fix)
    if line.outer and container.image in line.outer.command.words:
        line = replace(line, script=line.outer.script, outer=None)
    if line.script.dialect.is_windows and container.image.start < line.command.words[0].start:
        return line, warning(_CHANGED, unseen, f"Add -v {folder}:{folder}:ro before the image.")
    volume = line.script.join([f"{folder}:{folder}:ro"]) + line.script.gap_before(container.image)
    edit = Edit(container.image.start, container.image.start, f"-v {volume}")
    return _edited(line, [edit], {}), done


def _by_hand(line: LaunchLine, cause: str, flags: Flags) -> ForgeError:
    file = (not line.workload and line.settings.origin) or line.path or "The launch file"
    fix = (
        f"Run `dflash-forge export` with --for {line.engine.name} in place of --command, then set "
        f"these arguments yourself: {shlex.join(as_arguments(flags))}"
    )
    return unreadable(f"{cause}, so it was not changed", fix, subject=str(file))


def _refuse_second_reading(line: LaunchLine, drafter: Path) -> None:
    """There a shell would take our quotes off, and run what the drafter's path spells."""
    if not line.command.words:
        return
    command, script = line.command, (line.outer or line).script
    before = script.text[: (line.outer.word if line.outer else command.words[-1]).start]
    programs = {Path(word.value).name for word in command.words[: -len(line.arguments) or None]}
    fix = "Give only the command that starts the server, and wrap the printed line yourself."
    if again := programs & {"ssh", "watch"}:
        raise unreadable(f"has {min(again)}, which reads the server's words a second time", fix)
    if re.search(r"<<-? *\w", before) and re.search(r"[$`\\]", str(drafter)):
        raise unreadable(f"is in a here-document, which would expand {drafter}", fix)


def _set(line: LaunchLine, flags: Flags, dropped: Sequence[str] = ()) -> LaunchLine:
    if line.outer and (passed := line.outer.passed):  # each half is edited as a line of its own
        own = tuple(word for word in line.arguments if word not in passed)
        inner = replace(line, arguments=own, outer=line.outer._replace(passed=()))
        names = {option.name for option in inner.options}
        # An unknown last word may hold any flag, and $@ without quotes would split JSON.
        may_win = line.arguments[-1] not in passed and not line.arguments[-1].is_known
        is_split = re.search(r'(?<!")\$\{?[@*]', line.script.text)
        if may_win or is_split:
            names |= flags.keys()
        after = _set(inner, {name: flags[name] for name in flags if name in names}, dropped)
        line = _read_again(line, after.text, line.index)
        assert line.outer
        script, _, command, passed = line.outer
        outer = replace(line, script=script, command=command, arguments=passed, outer=None)
        left = {name: value for name, value in flags.items() if line.flags.get(name, "") != value}
        return _read_again(line, _set(outer, left, dropped).text, line.index)
    edits = [line.script.removal(o.first, o.last) for o in line.options if o.name in dropped]
    return _edited(line, [*edits, *_settings(line, flags)], flags)


def _edited(line: LaunchLine, edits: list[Edit], flags: Flags) -> LaunchLine:
    """`flags` are what the edits set."""
    if not edits:
        return line
    if line.outer:
        word, dialect = line.outer.word, line.outer.script.dialect
        literal = [edit._replace(text=for_inner_shell(edit.text)) for edit in edits]
        edits = [
            Edit(word.start, word.end, handed_over(line.script.edited(literal), word, dialect))
        ]
    text = (line.outer or line).script.edited(edits)
    if line.workload:
        from dflash_forge.engines.launch.manifests.rewrite import with_arguments

        if not (text := with_arguments(line.workload, shlex.split(text)) or ""):
            cause = "takes the server's arguments from a variable or an anchor, or in an odd form"
            raise _by_hand(line, cause, flags)
    return _read_again(line, text, line.index)


def _settings(line: LaunchLine, flags: Flags) -> Iterator[Edit]:
    """A flag that the line has keeps its place and its spelling. The others go at the end."""
    end = line.command.end
    breaks = (line.script.gap_before(word) for word in reversed(line.arguments))
    gap = next((each for each in breaks if "\n" in each), " ")
    for name, value in flags.items():
        present = [option for option in line.options if option.name == name]
        if name in line.flags and line.flags[name] == value:
            continue
        if not present:
            yield Edit(end, end, gap + line.script.join(as_arguments({name: value})))
        elif value is not None:
            yield from (line.script.removal(each.first, each.last) for each in present[:-1])
            yield _with_value(present[-1], value, line.script)


def _with_value(option: Option, value: str, script: Script) -> Edit:
    if option.is_positional or option.last != option.first:
        return Edit(option.last.start, option.last.end, script.join([value]))
    typed, equals, _ = option.first.value.partition("=")
    if equals and script.dialect is not BASH:  # there a quote must begin its word
        return Edit(option.first.start, option.first.end, script.join([f"{typed}={value}"]))
    text = f"{typed}{equals or ' '}{script.join([value])}"
    return Edit(option.first.start, option.first.end, text)


def _changes(before: LaunchLine, after: LaunchLine, switch: Switch) -> Iterator[Finding]:
    old, new, title = before.speculation, after.speculation, before.engine.title
    if old.method and not old.is_dflash:
        yield info(
            _CHANGED,
            f"The line drafted with {old.method}. {title} runs one drafter, so this replaces it.",
        )
    elif old.drafter and old.drafter != new.drafter:
        yield info(_CHANGED, f"This drafter replaces {old.drafter}.")
    elif before.serves_drafter_alone:
        yield info(_CHANGED, f"The line's model was a drafter, and is now {after.target}.")
    elif not (old.method or old.drafter or old.drafts or before.serves_speculators_model):
        for option in before.options:
            if after.flags.get(option.name) != before.flags[option.name]:
                message = f"The line's {option.name} could not be read, so none of it is kept."
                yield warning(_CHANGED, message, "Add its other settings again.")
    if old.drafts is not None and old.drafts != new.drafts and new.drafts is not None:
        count, offset = before.syntax.count, before.syntax.count_offset
        yield info(
            _CHANGED,
            f"{count} was {old.drafts + offset} and is now {new.drafts + offset}, for "
            f"{new.drafts} drafts a step from this drafter's block.",
        )
    has_json = any('"' in (value or "") for value in switch.flags.values())
    if has_json and before.script.dialect.name == "PowerShell" and '\\"' not in after.text:
        message = "The JSON is quoted for PowerShell 7.3 or later. Older ones drop its quotes."
        yield warning(_CHANGED, message, "There, put a backslash before each of its double quotes.")
    typed = [o.first.value.partition("=")[0] for o in before.options if o.name in switch.dropped]
    if kept := ", ".join(sorted({e.name for e in after.settings.entries} & {*switch.dropped})):
        message = f"{after.settings.origin} still has {kept}, for the former drafter."
        yield warning(_CHANGED, message, "Remove that there.")
    if gone := ", ".join([*dict.fromkeys(typed), *switch.dropped_settings]):
        yield info(_CHANGED, f"Left out, because they set up the former drafter: {gone}.")
