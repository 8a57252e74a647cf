"""Noticing a config that recover wrote, while the one that it mends is still in use."""

from __future__ import annotations

import shlex
from collections.abc import Sequence

from dflash_forge.checkpoint.table import Checkpoint
from dflash_forge.commands.inputs import CONFIG_NAME, ConfigFile, require_config
from dflash_forge.config.compare import comparable, same
from dflash_forge.core import files
from dflash_forge.core.advice import RECOVERED_NAME, forge_command, shell_path
from dflash_forge.core.findings import Finding, ForgeError, listed, warning
from dflash_forge.core.redaction import without_secrets
from dflash_forge.drafters.registry import FIELDS


def unused_recovered(
    in_use: ConfigFile | None, checkpoint: Checkpoint | None, command: Sequence[str]
) -> list[Finding]:
    """`command` is what to run instead, up to its last word, which is the recovered config.

    A config under another name than config.json was chosen on purpose, and draws no warning.
    """
    if in_use and in_use.path:
        folder = in_use.path.parent if in_use.path.name == CONFIG_NAME else None
    else:
        folder = checkpoint.folder if checkpoint else None
    if folder is None or not files.occupied(path := folder / RECOVERED_NAME):
        return []
    try:
        recovered = require_config(path).usable().resolved
    except ForgeError:
        return []  # a damaged file is no better than the one in use
    message = f"recover wrote {path}, which is not in use."
    if in_use:
        old, new = comparable(in_use.examined().resolved), comparable(recovered)
        changed = [
            name
            for name, field in FIELDS.items()
            if field.rating != "none" and not same(old[name], new[name])
        ]
        if not changed:
            return []
        message += f" It differs from {in_use.origin} in {listed(changed, 6)}."
    fix = f"Use it: `{forge_command(*command, shell_path(path))}`"
    if without_secrets(list(command)) != list(command):  # it would not work without them
        fix = f"Use it: repeat this command with {shlex.quote(shell_path(path))} as its config."
    return [warning("recovered-config-unused", message, fix)]
