"""The commands that serve a drafter at the chosen count."""

from __future__ import annotations

import shlex

from dflash_forge.commands.entries import Entry
from dflash_forge.commands.inputs import CONFIG_NAME
from dflash_forge.commands.runnable import Runnable
from dflash_forge.core.advice import forge_command, free_folder, shell_path
from dflash_forge.engines.registry import Release
from dflash_forge.export.folder import GGUF_NAME
from dflash_forge.export.launch import plan_launch
from dflash_forge.targets.facts import TargetFacts


def serving_commands(
    release: Release,
    entry: Entry,
    ready: Runnable,
    target: TargetFacts,
    drafts: int,
    tensor_parallel: int,
) -> tuple[str, str]:
    """The export that writes a folder for the engine, and the line that then serves that folder."""
    engine = release.engine
    folder = free_folder("served").absolute()
    words = ["export", shell_path(ready.checkpoint.source), "--target", target.name]
    config = entry.config and entry.config.path
    if config and (config.parent, config.name) != (ready.checkpoint.folder, CONFIG_NAME):
        words += ["--config", shell_path(config)]
    words += [
        "--for",
        engine.name if release.version == engine.version else f"{engine.name}@{release.version}",
    ]
    if not engine.serving.shards:
        tensor_parallel = 1
    if tensor_parallel > 1:
        words += ["--tp", str(tensor_parallel)]
    served = folder / GGUF_NAME if engine.serving.layout == "gguf" else folder
    deployment, _ = plan_launch(
        release, ready.checkpoint, ready.spec, target, str(served),
        drafts=drafts, tensor_parallel=tensor_parallel, original=ready.config,
    )  # fmt: skip
    export = forge_command(*words, "--drafts", str(drafts), "-o", str(folder))
    return export, shlex.join(engine.serving.command(deployment))
