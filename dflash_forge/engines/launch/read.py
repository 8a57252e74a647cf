"""From a text of any format to the servers that it starts."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from dflash_forge.core import files, limits
from dflash_forge.core.findings import listed
from dflash_forge.engines.launch.line import LaunchLine
from dflash_forge.engines.launch.scripts.bash import parse_script
from dflash_forge.engines.launch.servers import our_environment, servers_in, syntaxes
from dflash_forge.engines.launch.shell import LONGEST_SCRIPT, Script, unreadable

_LONGEST_YAML = 500_000
_FENCE = re.compile(r"(?m)^[ \t]*```\w*[ \t]*$")
_FIRST_WORD = re.compile(r"(?m)^[ \t]*(?!#|---|%|\.\.\.|\{\{)(?=\S)")
_KEY = re.compile(r"""(- +)?["']?[\w.-]+["']? *:(\s|$)|(\[\s*)?\{\s*["\w]+\s*:""")
# A line copied from a Compose file, with the program that it starts.
_LONE_COMMAND = re.compile(r"command: +(?=\S*(vllm|sglang|llama-server|python))(.|\\\n)*")
_YAML_KEY = re.compile(
    r"""(?m)(^[ \t-]*|[{,]\s*)["']?(kind|services|image|command|args|entrypoint|model(.path)?"""
    r"""|speculative[\w.-]+)["']? *:"""
)
_BASH = re.compile(r"\A\s*#!.*\b(ba|z|da)?sh\b|<<-? *['\"]?\w|\s\\\n")
_UNIT = re.compile(r"(?m)^[ \t]*ExecStart *=")
_CMD = re.compile(
    r'(?im)\s\^[ \t]*\n[ \t"-]|^@echo |%~dp0|^ *set "?(\w+)=(?s:.*)%\1%|^[A-Z]:\\[^>\n]*>'
)
_POWERSHELL = re.compile(
    r"(?im)\s`[ \t]*\n|^[ \t]*(\$env:|\$\w+ *\+?=|& |\.\\|PS [^>\n]*>"
    r"|if *\(\$.*\{|param *\(|Start-Process )|\s[\"']?[A-Z]:\\\w|\s\.\\\w"
)


def read_launch_line(source: files.PathLike) -> LaunchLine:
    """From a text, or the file that it names. Raises ForgeError unless one server is meant."""
    path = files.as_path(source)
    if os.path.isfile(path):  # noqa: PTH113  Path.is_file raises on a long name
        return meant(launch_lines(files.read_text(path, limits.CONFIG_BYTES), path))
    if re.fullmatch(r"\S+\.(ya?ml|json|sh|ps1|bat|service)", str(source)):
        files.read_start(path, 1)  # says why it is not a file
    return meant(launch_lines(str(source)))


def meant(lines: Sequence[LaunchLine]) -> LaunchLine:
    """The only server, or the only one that speculates. Raises ForgeError if there is none such."""
    if not lines:
        known = ", ".join(syntax.programs[0] for _, syntax in syntaxes())
        raise unreadable(
            f"starts none of {known}",
            "Give the whole command in quotes, or the path of the file that holds it, such as the "
            "script that a container runs.",
        )
    lines = [line for line in lines if line.speculates] or lines
    first, *others = [line for line in lines if line.target] or lines
    if any(_essence(other) != _essence(first) for other in others):
        places = listed([str(line.quote().line) for line in (first, *others)])
        raise unreadable(
            f"starts {len(others) + 1} servers that differ (at lines {places})",
            "Give one of them at a time.",
        )
    return replace(first, copies=tuple(other.index for other in others))


def _essence(line: LaunchLine) -> object:
    """All that the checks look at."""
    models = filter(None, (line.target, line.speculation.drafter))
    return line.release, line.speculation, line.read_flags, [*map(line.on_this_machine, models)]


def launch_lines(text: str, path: Path | None = None) -> list[LaunchLine]:
    """Every server that a text of any format starts. `path` is the file that it came from."""
    text = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))
    bare = _FENCE.sub("", text)
    is_yaml = _is_yaml(bare, path)
    mentions = [word for engine, syntax in syntaxes() for word in (engine.name, *syntax.programs)]
    if is_yaml:
        mentions += ["speculative", "model", "${"]
    if not any(word in text for word in mentions):
        return []
    if len(text) > (longest := _LONGEST_YAML if is_yaml else LONGEST_SCRIPT):
        raise unreadable(
            f"is longer than {longest:,} characters",
            "Give only the part that starts the server.",
        )
    try:
        if is_yaml:  # that loads PyYAML
            from dflash_forge.engines.launch.manifests.manifest import servers_in_yaml

            text, lines = bare, servers_in_yaml(bare, path)
        else:
            lines = servers_in(_script(text, bare, path))
    except RecursionError:
        raise files.past_limit("The script is nested too deeply.") from None
    read = partial(replace, text=text, path=path, origin=str(path or LaunchLine.origin))
    return [
        line if line.settings.is_alone else _with_settings(read(line, index=index))
        for index, line in enumerate(lines)
    ]


def _script(text: str, bare: str, path: Path | None) -> Script:
    """`bare` is without Markdown's fences, by which bash's reader tells prose from code."""
    suffix = path.suffix.lower() if path else ""
    if _UNIT.search(text):  # perhaps in the here-document that installs it
        from dflash_forge.engines.launch.scripts.systemd import parse_unit

        return parse_unit(bare)
    may_be_windows = suffix not in (".sh", ".ps1") and not _BASH.search(text)
    if suffix in (".bat", ".cmd") or (may_be_windows and _CMD.search(text)):
        from dflash_forge.engines.launch.scripts.cmd import parse_batch

        return parse_batch(bare, our_environment(), path)
    if suffix == ".ps1" or (may_be_windows and _POWERSHELL.search(text)):
        from dflash_forge.engines.launch.scripts.powershell import parse_powershell

        return parse_powershell(bare, our_environment(), path)
    return parse_script(text, our_environment(), path=path, is_here=True)


def _is_yaml(text: str, path: Path | None) -> bool:
    """JSON counts as YAML. So does a manifest after other words, unless it is a here-document."""
    is_named_so = path is not None and path.suffix in (".yaml", ".yml")
    if _LONE_COMMAND.fullmatch(text.strip()) and not is_named_so:
        return False
    first = _FIRST_WORD.search(text)
    if first and _KEY.match(text, first.end()):
        return is_named_so or bool(_YAML_KEY.search(text))
    has_container = all(
        re.search(rf"(?m)^[ -]*({key}):\s", text) for key in ("image", "command|args")
    )
    return has_container and not re.search(r"<<-? *\\?['\"]?\w", text)


def _with_settings(line: LaunchLine) -> LaunchLine:
    """With the flags of the file that it names, as the server would find that file."""
    name = line.flags.get(line.syntax.settings_file or "")
    if not name or line.ignored_settings:
        return line
    container = line.container
    text = container.contents.get(container.place(name)) if container else None
    path = container.outside(name) if container else Path(line.on_this_machine(name))
    is_written = re.search(rf"(>|tee) *[\"']?{re.escape(name)}", line.script.text)
    if text is None and path and os.path.isfile(path) and not is_written:  # noqa: PTH113
        text = files.read_text(path, _LONGEST_YAML)
    if text is None:
        return replace(line, unread=(*line.unread, f"the flags in {name}"))

    from dflash_forge.engines.launch.manifests.document import Document
    from dflash_forge.engines.launch.manifests.manifest import read_settings

    document = Document(text, name=str(path or name))
    return replace(line, settings=read_settings(document, line.syntax))
