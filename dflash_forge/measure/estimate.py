"""What a run on the target is expected to need, said before it begins."""

from __future__ import annotations

from dataclasses import dataclass

from dflash_forge.core.resumable import in_bytes


@dataclass(frozen=True)
class Estimate:
    target_passes: int
    seconds: float  # of the target's products at the measured rate, and of reading its weights
    disk_bytes: int

    @property
    def sentence(self) -> str:
        passes = "1 pass" if self.target_passes == 1 else f"up to {self.target_passes:,} passes"
        disk = f", and up to {in_bytes(self.disk_bytes)} of disk" if self.disk_bytes else ""
        return f"the target needs {passes}, {_duration(self.seconds)}{disk}."


def _duration(seconds: float) -> str:
    if seconds < 90:
        return "about a minute or less"
    if seconds < 2 * 3600:
        return f"roughly {seconds / 60:.0f} minutes"
    return f"roughly {seconds / 3600:.0f} hours"
