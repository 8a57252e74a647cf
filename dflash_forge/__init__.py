"""Write, check and measure the config.json of a DFlash drafter.

The names in `__all__` are the public API. Everything else may change between releases.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dflash_forge.checkpoint.anatomy import Geometry
    from dflash_forge.cli.page import markdown_report
    from dflash_forge.commands.compare import CompareReport, compare
    from dflash_forge.commands.diff import DiffReport, diff
    from dflash_forge.commands.doctor import DoctorReport, doctor
    from dflash_forge.commands.evaluator import Evaluator
    from dflash_forge.commands.export import ExportReport, export
    from dflash_forge.commands.infer_config import InferReport, infer_config
    from dflash_forge.commands.inspect import InspectReport, inspect
    from dflash_forge.commands.probe import ProbeReport, probe
    from dflash_forge.commands.recover import RecoverReport, recover
    from dflash_forge.commands.smoke import SmokeReport, smoke
    from dflash_forge.commands.trace import TraceReport, trace
    from dflash_forge.commands.tune import TuneReport, tune
    from dflash_forge.commands.validate import ValidateReport, validate
    from dflash_forge.config.provenance import Sourced
    from dflash_forge.core.findings import Finding, ForgeError
    from dflash_forge.measure.score import Acceptance
    from dflash_forge.rules.differences import Difference

__version__ = "0.3.0"

__all__ = [
    "Acceptance",
    "CompareReport",
    "DiffReport",
    "Difference",
    "DoctorReport",
    "Evaluator",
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
    "TraceReport",
    "TuneReport",
    "ValidateReport",
    "compare",
    "diff",
    "doctor",
    "export",
    "infer_config",
    "inspect",
    "markdown_report",
    "probe",
    "recover",
    "smoke",
    "trace",
    "tune",
    "validate",
]

# Each name is imported on first use, so that one command does not pay for all the others.
_HOMES = {
    "checkpoint.anatomy": "Geometry",
    "cli.page": "markdown_report",
    "commands.compare": "compare CompareReport",
    "commands.diff": "diff DiffReport",
    "commands.doctor": "doctor DoctorReport",
    "commands.evaluator": "Evaluator",
    "commands.export": "export ExportReport",
    "commands.infer_config": "infer_config InferReport",
    "commands.inspect": "inspect InspectReport",
    "commands.probe": "probe ProbeReport",
    "commands.recover": "recover RecoverReport",
    "commands.smoke": "smoke SmokeReport",
    "commands.trace": "trace TraceReport",
    "commands.tune": "tune TuneReport",
    "commands.validate": "validate ValidateReport",
    "config.provenance": "Sourced",
    "core.findings": "Finding ForgeError",
    "measure.score": "Acceptance",
    "rules.differences": "Difference",
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names.split():
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
