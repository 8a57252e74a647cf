"""The drafter, the target and the config that recover was given, and where its result goes."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dflash_forge.commands.inputs import (
    CONFIG_NAME,
    ConfigFile,
    embedded_config,
    find_config,
    require_config,
    require_target,
)
from dflash_forge.commands.new_config import (
    build_config,
    config_output,
    config_path,
    loading_advice,
)
from dflash_forge.commands.running import open_local
from dflash_forge.config.model import ResolvedConfig
from dflash_forge.config.provenance import Sourced
from dflash_forge.core import files, hub, jsontext
from dflash_forge.core.advice import RECOVERED_NAME
from dflash_forge.core.findings import Finding, ForgeError
from dflash_forge.core.progress import Progress
from dflash_forge.core.writing import Output


class Inputs:
    def __init__(
        self,
        drafter: files.PathLike,
        target: files.PathLike | None,
        config: files.PathLike | None,
        progress: Progress,
    ) -> None:
        self.name = os.fspath(drafter)
        self.given = None if config is None else require_config(config)
        self.checkpoint = open_local(drafter, progress)
        self.facts = require_target(target, None if target else self.config_in_use())
        self.findings: list[Finding] = [*self.facts.findings]
        self.output: Output | None = None

    def config_in_use(self) -> ConfigFile | None:
        """The given one, or else the one that an engine would find with the weights."""
        return self.given or find_config(self.name) or embedded_config(self.checkpoint)

    def write_to(self, output: files.PathLike | None, *, force: bool) -> None:
        """Checked now, so that minutes of work are not lost to an unwritable path."""
        if output is None and not isinstance(hub.locate(self.name), Path):
            path = Path(CONFIG_NAME)  # the weights are in the hub's cache, which is not ours
        else:
            path = config_path(output, self.checkpoint)
        if output is None and files.occupied(path):
            path = path.with_name(RECOVERED_NAME)
        self.output = config_output(path, self.checkpoint, self.facts, force=force)
        self.output.require_writable()

    def publish(
        self, spec: ResolvedConfig, fields: Mapping[str, Sourced]
    ) -> tuple[dict[str, Any], Path | None]:
        """The config, and where it was written."""
        config = build_config(spec.as_stated(), fields, self.checkpoint, self.facts, recovered=True)
        path = self._write(jsontext.dump_json(config))
        self.findings += loading_advice(self.checkpoint, path)
        return config, path

    def _write(self, text: str) -> Path | None:
        """A failure here must not cost the result, which the report holds too."""
        if self.output is None:
            return None
        try:
            self.output.write_text(text)
        except ForgeError as failure:
            self.findings.append(failure.finding)
            return None
        self.findings += self.output.findings
        return self.output.path
