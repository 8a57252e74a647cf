# forwarder
# ruff: noqa
# mypy: ignore-errors
from dflash_forge.drafters.scan import _MOST_READERS as _MOST_READERS
from dflash_forge.drafters.scan import scan_checkpoint as scan_checkpoint
from dflash_forge.drafters.scan import _findings as _findings
from dflash_forge.drafters.scan import _untrained_findings as _untrained_findings

__all__ = ["_MOST_READERS", "scan_checkpoint", "_findings", "_untrained_findings"]
