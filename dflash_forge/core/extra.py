"""The packages of the `run` extra. This module itself needs none of them."""

from __future__ import annotations

import shlex
import sys
from collections.abc import Iterable
from importlib import import_module
from importlib.util import find_spec

from dflash_forge import __version__
from dflash_forge.core.findings import ForgeError

REQUIREMENTS = {"accelerate": "1.10", "psutil": "5.9", "torch": "2.11", "transformers": "5.17"}


def require_packages(names: Iterable[str], purpose: str) -> None:
    missing = [name for name in names if not find_spec(name)]
    if not missing:
        return
    # The packages are named, not the extra, because no index holds dflash-forge itself.
    pip = [sys.executable, "-m", "pip", "install"]
    installer = pip if find_spec("pip") else ["uv", "pip", "install", "--python", sys.executable]
    raise ForgeError(
        "run-extra-missing",
        f"{purpose} needs dflash-forge[run]; not installed: {', '.join(missing)}.",
        shlex.join([*installer, *(f"{name}>={least}" for name, least in REQUIREMENTS.items())]),
    )


def require_run_extra() -> None:
    require_packages(REQUIREMENTS, "Running models")


def versions() -> dict[str, str]:
    """What a measurement ran on. This imports torch and transformers."""
    libraries = {name: str(import_module(name).__version__) for name in ("torch", "transformers")}
    return {"dflash-forge": __version__, "python": sys.version.split()[0], **libraries}
