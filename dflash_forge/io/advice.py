"""Whole commands for advice, ready to be pasted into a shell."""

from __future__ import annotations

import os
import shlex
from dataclasses import dataclass

from dflash_forge.io import files


def shell_path(path: files.PathLike) -> str:
    """A path that no command takes for an option."""
    text = os.fspath(path)
    return f"./{text}" if text.startswith("-") else text


def forge_command(*words: str) -> str:
    return shlex.join(["dflash-forge", *words])


@dataclass(frozen=True)
class NextSteps:
    """Commands about one drafter. A word in capitals stands where a name is not known."""

    weights: str | None
    target: str | None
    config: files.PathLike | None = None

    def smoke(self) -> str:
        return self._command("smoke", "--config")

    def recover(self) -> str:
        return self._command("recover", "--config")

    def recover_taps(self) -> str:
        return self._command("recover", "--config", "--only", "taps")

    def export(self, engine: str) -> str:
        return self._command("export", "--config", "--for", engine, "-o", f"drafter-for-{engine}")

    def infer_config(self, *options: str) -> str:
        """It replaces the config, if there is one, and keeps a backup."""
        return self._command("infer-config", "-o", *options, *(["--force"] if self.config else []))

    def _command(self, name: str, config_flag: str, *options: str) -> str:
        pair = [shell_path(self.weights or "WEIGHTS"), "--target", self.target or "TARGET"]
        config = [config_flag, shell_path(self.config)] if self.config else []
        return forge_command(name, *pair, *config, *options)
