"""Write, check and measure the config.json of a DFlash drafter.

The names in `__all__` are the public API. Everything else may change between releases.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dflash_forge.checkpoint.anatomy import Geometry
    from dflash_forge.findings import Finding, ForgeError
    from dflash_forge.jobs.infer_config import InferReport, infer_config
    from dflash_forge.jobs.inspect import InspectReport, inspect
    from dflash_forge.spec.provenance import Sourced

__version__ = "0.1.0"

__all__ = [
    "Finding",
    "ForgeError",
    "Geometry",
    "InferReport",
    "InspectReport",
    "Sourced",
    "infer_config",
    "inspect",
]

# Each name is imported on first use, so that one command does not pay for all the others.
_HOMES = {
    "checkpoint.anatomy": ("Geometry",),
    "findings": ("Finding", "ForgeError"),
    "jobs.infer_config": ("InferReport", "infer_config"),
    "jobs.inspect": ("InspectReport", "inspect"),
    "spec.provenance": ("Sourced",),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
