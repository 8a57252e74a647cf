"""Why a server does not get the flags that its line seems to give it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path

from dflash_forge.core import files
from dflash_forge.core.findings import Finding, listed
from dflash_forge.engines.launch.line import LaunchLine
from dflash_forge.engines.launch.servers import syntaxes
from dflash_forge.engines.launch.shell import BASH
from dflash_forge.engines.launch.syntax import refused

_ALIKE = 0.9  # a letter or two apart; an engine's own flags differ by more
_TYPED = (
    " If you typed it so, your shell took them: save the line in a file, and give that file's path."
)


def refusals(line: LaunchLine) -> Iterator[Finding]:
    """The engine's, of the flags on drafting."""
    for fault in line.speculation.faults:
        is_typed = "quotes" in fault.fix and not (line.path or line.workload or line.echo)
        yield replace(fault, fix=fault.fix + _TYPED * is_typed)


def mistakes(line: LaunchLine) -> Iterator[Finding]:
    yield from _mangled(line)
    yield from _misspelled(line)
    yield from _unexpanded(line)


def reasons_for_no_drafter(line: LaunchLine) -> list[Finding]:
    """Any of them says more than that the line has none."""
    forks = [each for each in of_a_fork(line) if re.search("dflash|draft-model", each.message)]
    return [*refusals(line), *mistakes(line), *forks]


def _mangled(line: LaunchLine) -> Iterator[Finding]:
    if option := line.ignored_settings:
        message = f"{line.engine.title} ignores {option.name}=FILE, so it never reads that file."
        fix = f"Give {option.name} and the file as two arguments."
        yield refused(message, fix, line.quote(option.name))
    for word in line.arguments if line.workload else ():
        if spaced := re.match(r"\s+(--?[A-Za-z][\w.-]*)|(--[\w.-]+) ", word.value):
            cause, fix = (
                ("with white space before it", "Remove the backslash that ends the line before.")
                if spaced[1]
                else ("and what follows it as one word", "Make each word an item of the list.")
            )
            message = f"The server gets {spaced[1] or spaced[2]} {cause}."
            yield refused(message, fix, line.quote_word(word))
            return
    if (end := line.end_of_split_json) and not line.speculation.faults:
        message = "The server gets the pieces of a JSON value as arguments of their own."
        yield refused(message, "Put all of that JSON in single quotes.", line.quote_word(end))


def _misspelled(line: LaunchLine) -> Iterator[Finding]:
    """Looked for only where a flag that brings in a drafter is missing."""
    said, own, title = line.speculation, line.syntax.flags, line.engine.title
    if said.faults or (said.is_dflash and said.drafter):
        return
    needed = [name for name in line.syntax.switch({}, "", 1).flags if name.startswith("--spec")]
    missing = [name for name in needed if name not in (*line.flags, line.syntax.count)]
    for flag in line.flags:
        if (name := flag.partition(".")[0]) in own:
            continue
        owners = [engine.title for engine, syntax in syntaxes() if name in syntax.flags]
        if owners and name.startswith("--spec"):
            message = f"{name} is a flag of {listed(owners)}, which {title} does not have."
            yield refused(message, f"Use {listed(needed)} instead.", line.quote(flag))
            return
        if meant := get_close_matches(name, missing, 1, _ALIKE):
            yield refused(f"{title} has no flag {name}.", f"Write {meant[0]}.", line.quote(flag))


def _unexpanded(line: LaunchLine) -> Iterator[Finding]:
    drafter = line.speculation.drafter or ""
    is_real = "$" in drafter and files.occupied(Path(line.on_this_machine(drafter)))
    for option in () if line.echo or is_real else line.options:
        word, is_literal = option.last, option.last.is_known and line.script.dialect is BASH
        if not line.reads(option.name):
            continue
        names = re.findall(r"\$\{?(\w+)", word.value) if is_literal else ()
        if name := next((each for each in names if each in line.command.variables), None):
            message = (
                f"In single quotes ${name} is not expanded, so {option.name} gets it as typed."
            )
            fix = f"Close the quotes around it: '\"${name}\"'."
            yield refused(message, fix, line.quote(option.name))
        if drafter.startswith("~") and f'"{drafter}' in word.text and not line.container:
            message = f'Neither the shell nor {line.engine.title} expands the ~ in "{drafter}".'
            yield refused(message, "Write the whole path.", line.quote(option.name))


def of_a_fork(line: LaunchLine) -> Iterator[Finding]:
    """An error only in the engine's own image."""
    spellings = {  # by what was typed: its flag, and the engine's own spelling if it has one
        typed: (flag, own)
        for flag, value in line.flags.items()
        for typed in (flag, *(f"{flag} {each}" for each in (value or "").split(",")))
        for pattern, own in line.syntax.forks.items()
        if re.fullmatch(pattern, typed) and (" " in pattern) == (" " in typed)
    }
    if not spellings:
        return
    title, (flag, _) = line.engine.title, next(iter(spellings.values()))
    steps = [f"{own} for {typed}" for typed, (_, own) in spellings.items() if own]
    steps += [f"no {typed}" for typed, (_, own) in spellings.items() if not own]
    finding = refused(
        f"The launch line has a fork's spelling, which {title} refuses: {listed([*spellings])}.",
        f"For {title} itself, write {', and '.join(steps)}.",
        line.quote(flag),
    )
    fix = f"{finding.fix} If you run that fork, keep the line; its own faults are not checked."
    yield finding if line.has_own_image else replace(finding, severity="warning", fix=fix)
