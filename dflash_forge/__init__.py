"""Write, check and measure the config.json of a DFlash drafter.

The names in `__all__` are the public API. Everything else may change between releases.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dflash_forge.acceptance import Acceptance
    from dflash_forge.checkpoint.anatomy import Geometry
    from dflash_forge.checks.diff.difference import Difference
    from dflash_forge.findings import Finding, ForgeError
    from dflash_forge.jobs.diff import DiffReport, diff
    from dflash_forge.jobs.export import ExportReport, export
    from dflash_forge.jobs.infer_config import InferReport, infer_config
    from dflash_forge.jobs.inspect import InspectReport, inspect
    from dflash_forge.jobs.probe import ProbeReport, probe
    from dflash_forge.jobs.recover import recover
    from dflash_forge.jobs.recover_report import RecoverReport
    from dflash_forge.jobs.smoke import smoke
    from dflash_forge.jobs.smoke_report import SmokeReport
    from dflash_forge.jobs.validate import ValidateReport, validate
    from dflash_forge.markdown import markdown_report
    from dflash_forge.spec.provenance import Sourced

__version__ = "0.1.0"

__all__ = [
    "Acceptance",
    "DiffReport",
    "Difference",
    "ExportReport",
    "Finding",
    "ForgeError",
    "Geometry",
    "InferReport",
    "InspectReport",
    "ProbeReport",
    "RecoverReport",
    "SmokeReport",
    "Sourced",
    "ValidateReport",
    "diff",
    "export",
    "infer_config",
    "inspect",
    "markdown_report",
    "probe",
    "recover",
    "smoke",
    "validate",
]

# Each name is imported on first use, so that one command does not pay for all the others.
_HOMES = {
    "acceptance": ("Acceptance",),
    "checkpoint.anatomy": ("Geometry",),
    "checks.diff.difference": ("Difference",),
    "findings": ("Finding", "ForgeError"),
    "jobs.diff": ("DiffReport", "diff"),
    "jobs.export": ("ExportReport", "export"),
    "jobs.infer_config": ("InferReport", "infer_config"),
    "jobs.inspect": ("InspectReport", "inspect"),
    "jobs.probe": ("ProbeReport", "probe"),
    "jobs.recover": ("recover",),
    "jobs.recover_report": ("RecoverReport",),
    "jobs.smoke": ("smoke",),
    "jobs.smoke_report": ("SmokeReport",),
    "jobs.validate": ("ValidateReport", "validate"),
    "markdown": ("markdown_report",),
    "spec.provenance": ("Sourced",),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
