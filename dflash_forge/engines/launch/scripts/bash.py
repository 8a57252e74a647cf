"""The commands of a bash script, with its variables and branches followed where that is certain."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import reduce
from pathlib import Path
from typing import NamedTuple

from dflash_forge.core import files
from dflash_forge.core.findings import ForgeError
from dflash_forge.engines.launch.scripts.bash_tree import DECLARING, Node, parse
from dflash_forge.engines.launch.scripts.conditions import holds, matches
from dflash_forge.engines.launch.scripts.expansion import (
    ARGUMENTS,
    NOWHERE,
    Expander,
    State,
    merged,
)
from dflash_forge.engines.launch.scripts.pasted import mended
from dflash_forge.engines.launch.scripts.printing import output_of
from dflash_forge.engines.launch.shell import (
    Command,
    Script,
    Text,
    Value,
    Variables,
    Word,
    after_last_flag,
    as_environment,
    included_text,
    inherited,
    unreadable,
)
from dflash_forge.engines.launch.syntax import whole_number

_TYPOGRAPHY = re.compile("^[\u2013\u2014\u2018\u2019\u201c\u201d]|=[\u2018\u201c]")
# These set up a toolchain, and none of a script's own variables.
_SET_UP = re.compile(
    r"activate|conda|mamba|bashrc|profile($|\.d/)|setvars|set_env|cargo/env|pyenv init|shellenv"
    "|/etc/(os-release|network_turbo)"
)
_SUCCEED = (":", "true", "echo", "printf", "mkdir", "sleep", "ulimit", "umask", "trap")
_READ_VARIABLES = ("read", "getopts", "mapfile", "readarray")
_READ_SCRIPTS = {"bash", "sh", "zsh", "ssh", "sbatch"}
_MOST_CALLS = 16  # within one another
_COST_OF_A_STEP = 10  # so that the limit on expansion also ends calls that multiply


def parse_script(
    text: str,
    environment: Mapping[str, str],
    *,
    outer: Variables | None = None,
    arguments: tuple[Word, ...] = (),
    path: Path | None = None,
    is_here: bool = False,
) -> Script:
    """Only a script that `is_here` has the files of this machine. `path` is its own."""
    own = dict.fromkeys(("0", "BASH_SOURCE"), Text.typed(str(path.absolute()))) if path else {}
    given = {ARGUMENTS: arguments} if arguments else {}
    state = State({**inherited(environment), **own, **given})
    text, rejoined = mended(text)
    script = Script(text, rejoined=rejoined)
    reader = _Reader(script, state, text, outer, path=path, is_here=is_here)
    reader.read()
    return script


class _Outcome(NamedTuple):
    """What holds if a command succeeds, and if it fails."""

    success: State
    failure: State

    @classmethod
    def of(cls, state: State, succeeds: bool | None = True) -> _Outcome:
        other = state if succeeds is None else state.off_course()
        return cls(other, state) if succeeds is False else cls(state, other)

    @classmethod
    def any_of(cls, outcomes: Sequence[_Outcome]) -> _Outcome:
        return cls(*(merged(*states) for states in zip(*outcomes, strict=True)))


class _Function(NamedTuple):
    body: Node
    text: str
    host: Word | None


@dataclass
class _Reader(Expander):
    functions: dict[str, _Function] = field(default_factory=dict)
    called: set[str] = field(default_factory=set)
    calls: tuple[tuple[str, int], ...] = ()  # the functions and files that are being read
    returns: list[_Outcome] = field(default_factory=list)
    jumps: list[State] = field(default_factory=list)  # out of the loop that is being read
    printed: list[tuple[int, Text | None]] = field(default_factory=list)  # each with its detours
    local: set[str] = field(default_factory=set)
    exports_all: bool = False
    found: dict[object, Command] = field(default_factory=dict)

    def read(self) -> None:
        end = merged(*self.run(parse(self.text), self.state))
        for name in list(self.functions):
            if name not in self.called:
                self._call(name, 0, None, end.off_course())
        self.script.commands = list(self.found.values())

    def run(self, node: Node, state: State) -> _Outcome:
        self.spend(_COST_OF_A_STEP if node.kind != "list" else 0)
        self.state = state
        match node.kind:
            case "simple":
                return self._simple(node)
            case "list":
                return reduce(self._after, node.parts, _Outcome.of(state))
            case "!":
                success, failure = self.run(node.parts[0], state)
                return _Outcome(failure, success)
            case "if":
                outcomes = []
                for condition, body in zip(node.parts[::2], node.parts[1::2], strict=True):
                    taken, state = self.run(condition, state)
                    outcomes.append(self.run(body, taken))
                return _Outcome.any_of([*outcomes, _Outcome.of(state)])
            case "for" | "while":
                return self._loop(node, state)
            case "test":
                return self._decided(holds(self, node.parts))
            case "match":
                return self._decided(matches(self, *node.parts))
            case "function":
                self.functions[node.value] = _Function(node.parts[0], self.text, self.host)
                return _Outcome.of(state)
            case "arithmetic":
                self.calculate(node)
                return self._decided(None)
        for part in node.parts:  # each in a shell of its own
            self.run(part, state)
        self.state = state
        return _Outcome.of(state) if node.kind == "&" else self._decided(None)

    def _after(self, last: _Outcome, node: Node) -> _Outcome:
        """The next of a list."""
        if node.kind == "&&":
            outcome = self.run(node.parts[0], last.success)
            return _Outcome(outcome.success, merged(last.failure, outcome.failure))
        if node.kind == "||":
            outcome = self.run(node.parts[0], last.failure)
            return _Outcome(merged(last.success, outcome.success), outcome.failure)
        return self.run(node, merged(*last))

    def _loop(self, node: Node, state: State) -> _Outcome:
        *head, body = node.parts
        if node.kind == "for":
            is_over_arguments = all(re.fullmatch(r'"?\$@"?', self.spelling(w)) for w in head)
            if is_over_arguments and self._has_no_arguments():
                return _Outcome.of(state)
            state = state.setting({node.value: None})
        self._print(None)
        with self.using(jumps=[]):
            while True:  # until another round would leave nothing more in doubt
                enters, leaves = self.run(head[0], state) if node.kind == "while" else [state] * 2
                again = merged(state, *self.run(body, enters), *self.jumps)
                if again == state:
                    return _Outcome.of(merged(leaves, *self.jumps))
                state = again

    def _has_no_arguments(self) -> bool:
        return self.is_here and ARGUMENTS not in self.state.variables

    def _decided(self, is_true: bool | None) -> _Outcome:
        self.script.chose_branch |= is_true is not None
        if is_true is None:
            self._print(None)
        return _Outcome.of(self.state, is_true)

    def _print(self, text: Text | None) -> None:
        self.printed.append((self.state.detours, text))

    # Simple commands

    def _simple(self, node: Node) -> _Outcome:
        typed, assignments, redirections = (
            [part for part in node.parts if part.kind == kind]
            for kind in ("word", "assignment", "redirection")
        )
        program = self.spelling(typed[0]) if typed else ""
        if len(typed) == 1 and self.outer and self.text[typed[0].start] == "$":
            whole = self.outer.get(program.strip("${}"))
            if isinstance(whole, Text):  # as in bash -c "$COMMAND"
                return self._include(whole.value, self.placed(typed[0], whole), self.state)
        if program in DECLARING:
            return self._declare(program, typed[1:], assignments)
        if program in ("[", "test"):
            operands = typed[1 : -1 if program == "[" else None]
            return self._decided(holds(self, operands, is_command=True))
        if program == "let":
            self.calculate(node)
        words = self.words(typed)
        before, prefix = self.state, [self._assign(each) for each in assignments]
        if not words:
            is_sure = not (redirections or re.search(r"\$\(|`", self.spelling(node)))
            return _Outcome.of(self.state) if is_sure else self._decided(None)
        name, arguments = words[0].value, words[1:]
        if any(">" in each.operator and each.value in ("", "1") for each in redirections):
            self._print(None)
        if name in self.functions:
            names = [each.value for each in assignments]
            given = self.state.exporting(*names)
            outcome = self._call(name, node.start, arguments, given)
            return _Outcome(*(_restored(each, before, names) for each in outcome))
        self.state = before
        documents = [each for each in redirections if each.parts[1:]]
        if done := self._builtin(name, arguments, documents):
            return done
        self._record(typed[-1], (*prefix, *words))
        self._print(output_of(self, name, arguments, documents))
        for document in documents:
            if _READ_SCRIPTS.intersection(Path(word.value).name for word in words):
                self._run_document(document, before)
            elif re.search(r"\.(sh|sbatch|slurm)\b", self.spelling(node)):  # it is saved as one
                self._run_document(document, before.off_course())
        if name == "exec" and arguments:
            return _Outcome.of(before.off_course())
        return _Outcome.of(before, name in _SUCCEED or (False if name == "false" else None))

    def _record(self, last: Node, words: tuple[Word, ...]) -> None:
        for word in () if words[0].value in _SUCCEED else words:
            if _TYPOGRAPHY.search(word.text):
                place = after_last_flag(
                    self.script.text[: word.start] + word.text.partition("=")[0]
                )
                raise unreadable(
                    f"has a typographic dash or quote, which a shell takes as a letter, {place}",
                    "Type it again with -- and straight quotes.",
                )
        state = self.state
        # Nothing can be added to a command in other text: an edit there falls within its host.
        end = self.host.end - 1 if self.host else last.end
        exported = as_environment(state.variables, state.exported)
        # A loop's last round replaces the others, since it holds only what they agree on.
        self.found[self.calls, last.start] = Command(
            words, end, exported, state.folder, state.variables, state.detours
        )

    def _assign(self, node: Node) -> Word:
        (name, is_element, _), (right,) = node.value.partition("["), node.parts
        is_array, is_added = right.kind == "array", node.operator == "+="
        value = self.string([] if is_array else right.parts)
        old = self.state.variables.get(name, () if is_array else Text("", ""))
        new: Value = value
        if is_array:
            new = self.words(right.parts)
            if is_added:
                new = (*([Word.unknown_rest(name)] if isinstance(old, Text | None) else old), *new)
        elif is_added:
            new = Text.joined([old, value]) if isinstance(old, Text) else None
        if self.host and self.host.value != self.host.shown and isinstance(new, Text):
            new = inherited({name: new.value})[name]
        if is_element or (is_array and any(self.text[w.start] == "[" for w in right.parts)):
            new = None
        self.state = self.state.setting({name: new}).exporting(*[name] * self.exports_all)
        return self.placed(node, Text.joined([Text.typed(f"{name}="), value]))

    def _declare(self, program: str, typed: list[Node], assignments: list[Node]) -> _Outcome:
        words = self.words(typed)
        options = "".join(word.value for word in words if word.value.startswith("-"))
        exports = program == "export" or "x" in options or self.exports_all
        before, names = self.state, list[str]()
        for each in assignments:  # all are expanded before any is set
            with self.using(state=before):
                names.append(self._assign(each).value.partition("=")[0])
                new = self.state.variables[names[-1]]
            self.state = self.state.setting({names[-1]: new})
        for word in words:
            name, equals, _ = word.value.partition("=")
            if file := not word.is_known and re.search(r"[\w./-]*\.env\b", word.value):
                with self.using(exports_all=exports):  # as in export $(cat .env | xargs)
                    self.state = merged(*self._source(word._replace(value=file[0], is_known=True)))
            elif name.isidentifier():
                names.append(name)
                text = word.content.changed(lambda each: each.partition("=")[2])
                if equals or program == "local":
                    self.state = self.state.setting({name: () if "a" in options else text})
        if program not in ("export", "readonly") and "g" not in options:
            self.local.update(names)
        if re.search("[Ailnu]", options):  # their values are not what was typed
            self.state = self.state.setting(dict.fromkeys(names))
        return _Outcome.of(self.state.exporting(*names) if exports else self.state)

    def _builtin(
        self, name: str, words: tuple[Word, ...], documents: list[Node]
    ) -> _Outcome | None:
        """Those that change what later commands see."""
        state, values = self.state, [word.value for word in words]
        names = [each for each in values if each.isidentifier()]
        if name in ("cd", "pushd") and words:
            return _Outcome.of(replace(state, folder=state.folder / files.as_path(values[-1])))
        if name in ("cd", "popd"):
            return _Outcome.of(replace(state, folder=NOWHERE))
        if name in ("source", ".") and words:
            return self._source(words[0])
        if name == "eval" and words:
            if values[0].startswith(("$", "`")) and not words[0].is_known:
                return _Outcome.of(state) if _SET_UP.search(values[0]) else self._unread(words[0])
            host = words[0]._replace(end=max(word.end for word in words))
            with suppress(ForgeError):
                shown = " ".join(word.shown for word in words)
                host = host._replace(value=" ".join(values), shown=shown)
                return self._include(host.value, host, state)
        if name in ("exit", "return", "break", "continue"):
            status = {"0": True, "1": False}.get(values[0]) if values else None
            self.returns += [_Outcome.of(state, status)] * (name == "return")
            self.jumps += [state] * (name in ("break", "continue"))
            return _Outcome.of(state.off_course())
        if name == "unset":
            return _Outcome.of(state.without(*names))
        if name == "shift" and ARGUMENTS in state.variables:
            given, count = state.variables[ARGUMENTS], whole_number("".join(values) or 1)
            if isinstance(given, Text | None) or count is None:
                return _Outcome.of(state.setting({ARGUMENTS: None}))
            is_clear = all(word.is_known for word in given[:count])
            return _Outcome.of(state.setting({ARGUMENTS: given[count:] if is_clear else None}))
        if name == "set":
            if options := re.search(r"([-+])(?:[a-z]*a[a-z]*\b|o allexport)", " ".join(values)):
                self.exports_all = options[1] == "-"
            if "--" in values:
                state = state.setting({ARGUMENTS: words[values.index("--") + 1 :]})
            return _Outcome.of(state)
        if name == "getopts" and self._has_no_arguments():
            return self._decided(False)
        if name == "read" and documents and "" in values and re.search("-[rd]*r", " ".join(values)):
            text = self.document(documents[0]).changed(str.strip)  # read -r -d '' takes all of it
            return _Outcome.of(state.setting(dict.fromkeys(names[-1:], text)), None)
        if name in _READ_VARIABLES or (name == "printf" and "-v" in values):
            self.state = state.setting(dict.fromkeys(names))
            return self._decided(None)
        return None

    # Text that is read from elsewhere

    def _call(self, name: str, at: int, words: tuple[Word, ...] | None, state: State) -> _Outcome:
        if any(name == caller for caller, _ in self.calls):
            return _Outcome.of(state, None)
        self.called.add(name)
        body, text, host = self.functions[name]
        is_passed_on = words is None or [word.value for word in words] == ["$@"]
        inside = state.without(ARGUMENTS) if is_passed_on else state.setting({ARGUMENTS: words})
        calls = (*self.calls, (name, at))
        with self.using(text=text, host=host, calls=calls, returns=[], local={ARGUMENTS}):
            outcome = _Outcome.any_of([self.run(body, inside), *self.returns])
            return _Outcome(*(_restored(each, state, [*self.local]) for each in outcome))

    def _include(self, text: str, host: Word, state: State) -> _Outcome:
        if len(self.calls) > _MOST_CALLS:
            raise RecursionError
        self.spend(len(text) + 100 * _COST_OF_A_STEP)
        host = self.host._replace(value=host.value, shown="") if self.host else host
        commands, calls = parse(text), (*self.calls, (text, host.start))
        with self.using(text=text, host=host, calls=calls, returns=[], outer=None):
            return _Outcome.any_of([self.run(commands, state), *self.returns])

    def _source(self, word: Word) -> _Outcome:
        state = self.state
        if _SET_UP.search(word.value):
            return _Outcome.of(state)
        text = included_text(self.file(word.value)) if self.is_here and word.is_known else None
        if text is not None and all(text != caller for caller, _ in self.calls):
            with suppress(ForgeError):
                return self._include(text, word._replace(shown=""), state)
        self.state = state
        return self._unread(word)

    def _unread(self, word: Word) -> _Outcome:
        """What the word brings in may set any variable."""
        state = self.state
        self.script.unread += [] if state.detours else [word.text if self.host else word.shown]
        kept = ("HOME", "USER", "0", "BASH_SOURCE", ARGUMENTS)
        forgotten = dict.fromkeys(name for name in state.variables if name not in kept)
        return _Outcome.of(replace(state.setting(forgotten), is_open=True))

    def _run_document(self, document: Node, state: State) -> None:
        """A script in a here-document can be edited in place if it arrives as it is typed."""
        body, node = self.document(document), document.parts[1]
        typed = self.text[node.start : node.end]
        with suppress(ForgeError):
            if body.value.replace("\\\n", "") != typed.replace("\\\n", "") or self.host:
                self._include(body.value, self.placed(node, body), state)
            else:
                self.spend(len(typed))
                with self.using(returns=[]):
                    self.run(parse(self.text, node.start, node.end), state)

    def substitute(self, commands: Node) -> Text | None:
        state = self.state
        with self.using(printed=[], state=state, returns=[], jumps=[], local=set()):
            self.run(commands, state)
            texts = [text for detours, text in self.printed if detours == state.detours]
        if not commands.parts:  # a comment in backquotes
            return Text("", "")
        text = texts[0] if len(texts) == 1 else None
        return text and text.changed(lambda each: each.rstrip("\n"))


def _restored(state: State, like: State, names: Sequence[str]) -> State:
    old = {name: like.variables[name] for name in names if name in like.variables}
    exported = state.exported.difference(names) | like.exported.intersection(names)
    return replace(state.without(*names).setting(old), exported=exported)
