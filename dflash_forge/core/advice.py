"""Whole commands for advice, ready to be pasted into a shell, or into Python."""

from __future__ import annotations

import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

from dflash_forge.core import files

RECOVERED_NAME = "config.recovered.json"  # where recover writes, if config.json exists
_KEYWORDS = {"o": "output", "for": "engine", "tp": "tensor_parallel", "set": "overrides"}


def shell_path(path: files.PathLike) -> str:
    """A path that no command takes for an option."""
    text = files.path_text(path)
    return f"./{text}" if text.startswith("-") else text


def forge_command(*words: str) -> str:
    """No shell can name what is in memory, so a command about that is given as a call."""
    if any(map(files.is_in_memory, words)):
        return _python_call(*words)
    return shlex.join(["dflash-forge", *words])


def _python_call(command: str, *words: str) -> str:
    given: dict[str, list[str]] = {(key := ""): []}
    for word in words:
        if word.startswith("-"):
            key = _KEYWORDS.get(name := word.lstrip("-"), name.replace("-", "_"))
            given.setdefault(key, [])
        elif files.is_in_memory(word):
            given[key].append(word[1:-1])
        else:
            given[key].append(word if word.isdecimal() and key else repr(word))
    arguments = given.pop("")
    for key, values in given.items():
        value = ", ".join(values) or "True"
        arguments.append(
            f"{key}=[{value}]" if key in ("overrides", "timings") else f"{key}={value}"
        )
    call = f"dflash_forge.{command.replace('-', '_')}({', '.join(arguments)})"
    call = call.replace("no_references=True", "use_references=False")
    return call.replace(", json=True)", ").to_json()")


def flag_words(options: Mapping[str, object]) -> list[str]:
    """A flag stands alone for True, and is left out for a value that is false."""
    pairs = ([flag] if x is True else [flag, str(x)] for flag, x in options.items() if x)
    return [word for pair in pairs for word in pair]


def free_folder(stem: str, suffix: str = "") -> Path:
    """`stem`, or `stem-2` and so on: a pasted command must not stop at what is already there."""
    paths = (Path(f"{stem}{suffix}" if n == 1 else f"{stem}-{n}{suffix}") for n in count(1))
    return next(path for path in paths if not files.occupied(path))


@dataclass(frozen=True)
class NextSteps:
    """Commands about one drafter. A word in capitals stands where a name is not known."""

    weights: str | None
    target: str | None
    config: files.PathLike | None = None

    def smoke(self, *options: str) -> str:
        return self._command("smoke", "--config", *options)

    def recover(self, *options: str) -> str:
        """It replaces what an earlier recover wrote, and keeps a backup."""
        weights = Path(self.weights or "")
        folder = weights.parent if os.path.isfile(weights) else weights  # noqa: PTH113
        has_run = files.occupied((folder if files.occupied(weights) else Path()) / RECOVERED_NAME)
        force = ["--force"] if has_run and "--force" not in options else []
        return self._command("recover", "--config", *options, *force)

    def recover_taps(self) -> str:
        return self.recover("--only", "taps")

    def export(self, engine: str, *options: str) -> str:
        folder = free_folder(f"drafter-for-{engine}")
        return self._command("export", "--config", "--for", engine, "-o", str(folder), *options)

    def infer_config(self, *options: str) -> str:
        """It replaces the config, if there is one, and keeps a backup."""
        steps = replace(self, config=None) if files.is_in_memory(self.config) else self
        return steps._command(
            "infer-config", "-o", *options, *(["--force"] if steps.config else [])
        )

    def validate(self, engine: str | None) -> str:
        drafter, named = (
            shell_path(self.weights or "DRAFTER"),
            ["--engine", engine] if engine else [],
        )
        return forge_command("validate", drafter, "--target", self.target or "TARGET", *named)

    def parity(self, url: str) -> str:
        drafter = shell_path(self.weights or "DRAFTER")
        return forge_command(
            "probe", url, "--config", drafter, "--target", self.target or "TARGET", "--parity"
        )

    def repair(self) -> str:
        weights, target = shell_path(self.weights or "WEIGHTS"), self.target or "TARGET"
        options = "--weights", weights, "--target", target, "--fix"
        return forge_command("validate", shell_path(self.config or "CONFIG"), *options)

    def _command(self, name: str, config_flag: str, *options: str) -> str:
        pair = [shell_path(self.weights or "WEIGHTS"), "--target", self.target or "TARGET"]
        config = [config_flag, shell_path(self.config)] if self.config else []
        return forge_command(name, *pair, *config, *options)
