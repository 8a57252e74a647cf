"""A user who knows no command but the first, and runs only what the tool prints."""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

_COMMAND = re.compile(r"(?:^\s*|`|(?<!Usage): |; )(dflash-forge [a-z-]+ [^`;\n]+)", re.MULTILINE)
_MOST_STEPS = 12


@dataclass(frozen=True)
class Step:
    words: Sequence[str]  # after the program's name
    status: int
    stdout: str
    stderr: str

    @property
    def name(self) -> str:
        return self.words[0]

    @property
    def launch_line(self) -> str:
        """What an export prints last."""
        return self.stdout.rstrip("\n").rpartition("\n\n")[2]


def printed_commands(text: str) -> Iterator[str]:
    """Those that can be pasted: a bare name, or a name with only a flag, is a mention."""
    for command in _COMMAND.findall(text):
        if not all(word.startswith("-") for word in command.split()[2:]):
            yield command


@dataclass
class Follower:
    run: Callable[[Sequence[str]], tuple[int, str, str]]
    known: Mapping[str, str]  # what the user can put for a word in capitals, such as DRAFTER
    folder: Path = Path()  # that the commands run in
    steps: list[Step] = field(default_factory=list)

    def type(self, command: str) -> Step:
        line, _, redirection = command.partition(" > ")
        words = [self.known.get(word, word) for word in shlex.split(line)[1:]]
        step = Step(words, *self.run(words))
        if redirection:
            self.folder.joinpath(*shlex.split(redirection)).write_text(
                step.stdout, encoding="utf-8"
            )
        self.steps.append(step)
        return step

    def until_exported(self, first: str) -> Step:
        """Run the first new command of the latest output that has one, until an export succeeds."""
        pending, typed = [first], set()
        while pending and len(self.steps) < _MOST_STEPS:
            typed.add(command := pending.pop(0))
            step = self.type(command)
            if step.name == "export" and step.status == 0:
                return step
            if step.name in ("recover", "infer-config"):  # a new config is worth measuring again
                typed = {each for each in typed if each.split()[1] != "smoke"}
            advice = "" if " > " in command else step.stdout + step.stderr
            pending = [each for each in (*printed_commands(advice), *pending) if each not in typed]
        raise RuntimeError(f"The advice led to no export:\n{self.transcript}")

    @property
    def transcript(self) -> str:
        return "\n".join(
            f"$ dflash-forge {shlex.join(step.words)}\n{step.stdout[-3000:]}{step.stderr[-1000:]}"
            for step in self.steps
        )
