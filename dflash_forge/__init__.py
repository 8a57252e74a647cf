"""Write, check and measure the config.json of a DFlash drafter.

The names in `__all__` are the public API. Everything else may change between releases.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dflash_forge.checkpoint.anatomy import Geometry
    from dflash_forge.commands.compare.job import compare
    from dflash_forge.commands.compare.report import CompareReport
    from dflash_forge.commands.diff.difference import Difference
    from dflash_forge.commands.diff.job import diff
    from dflash_forge.commands.diff.report import DiffReport
    from dflash_forge.commands.export.job import export
    from dflash_forge.commands.export.report import ExportReport
    from dflash_forge.commands.infer_config.job import infer_config
    from dflash_forge.commands.infer_config.report import InferReport
    from dflash_forge.commands.inspect.job import inspect
    from dflash_forge.commands.inspect.report import InspectReport
    from dflash_forge.commands.markdown import markdown_report
    from dflash_forge.commands.probe.job import probe
    from dflash_forge.commands.probe.report import ProbeReport
    from dflash_forge.commands.recover.job import recover
    from dflash_forge.commands.recover.report import RecoverReport
    from dflash_forge.commands.smoke.job import smoke
    from dflash_forge.commands.smoke.report import SmokeReport
    from dflash_forge.commands.trace.job import trace
    from dflash_forge.commands.trace.report import TraceReport
    from dflash_forge.commands.tune.job import tune
    from dflash_forge.commands.tune.report import TuneReport
    from dflash_forge.commands.validate.job import validate
    from dflash_forge.commands.validate.report import ValidateReport
    from dflash_forge.config.provenance import Sourced
    from dflash_forge.core.findings import Finding, ForgeError
    from dflash_forge.measure.statistics import Acceptance

__version__ = "0.3.0"

__all__ = [
    "Acceptance",
    "CompareReport",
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
    "TraceReport",
    "TuneReport",
    "ValidateReport",
    "compare",
    "diff",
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
    "Acceptance": "measure.statistics",
    "CompareReport": "commands.compare.report",
    "DiffReport": "commands.diff.report",
    "Difference": "commands.diff.difference",
    "ExportReport": "commands.export.report",
    "Finding": "core.findings",
    "ForgeError": "core.findings",
    "Geometry": "checkpoint.anatomy",
    "InferReport": "commands.infer_config.report",
    "InspectReport": "commands.inspect.report",
    "ProbeReport": "commands.probe.report",
    "RecoverReport": "commands.recover.report",
    "SmokeReport": "commands.smoke.report",
    "Sourced": "config.provenance",
    "TraceReport": "commands.trace.report",
    "TuneReport": "commands.tune.report",
    "ValidateReport": "commands.validate.report",
    "compare": "commands.compare.job",
    "diff": "commands.diff.job",
    "export": "commands.export.job",
    "infer_config": "commands.infer_config.job",
    "inspect": "commands.inspect.job",
    "markdown_report": "commands.markdown",
    "probe": "commands.probe.job",
    "recover": "commands.recover.job",
    "smoke": "commands.smoke.job",
    "trace": "commands.trace.job",
    "tune": "commands.tune.job",
    "validate": "commands.validate.job",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


# shims
import sys  # noqa: E402


class _Package(type(sys)):  # type: ignore[misc]
    export = property(lambda self: __getattr__("export"), lambda self, folder: None)


sys.modules[__name__].__class__ = _Package
