"""Wall time and peak memory of a command, as a user would run it."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass

FORGE = (sys.executable, "-m", "dflash_forge")

# A child starts with its parent's peak memory, so a small process does the launching.
_LAUNCHER = """
import json, resource, subprocess, sys, time
start = time.perf_counter()
done = subprocess.run(sys.argv[1:], capture_output=True, text=True)
seconds = time.perf_counter() - start
used = resource.getrusage(resource.RUSAGE_CHILDREN)
megabytes = used.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
print(json.dumps([seconds, megabytes, done.returncode, done.stdout, used.ru_utime + used.ru_stime]))
"""


@dataclass(frozen=True)
class Measurement:
    seconds: float  # the median
    megabytes: float  # the highest resident size
    status: int
    stdout: str
    cpu_seconds: float  # the median


def measure(command: Sequence[object], runs: int = 1, **environment: str) -> Measurement:
    """With several runs, one more comes first to warm the caches."""
    # An installed package has its bytecode compiled; a checkout gets it on the first run.
    inherited = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    results = [
        json.loads(
            subprocess.check_output(
                [sys.executable, "-S", "-c", _LAUNCHER, *map(str, command)],
                env={**inherited, **environment},
            )
        )
        for _ in range(runs + (runs > 1))
    ][-runs:]
    seconds, megabytes, statuses, outputs, cpu = zip(*results, strict=True)
    wall, cpu = statistics.median(seconds), statistics.median(cpu)
    return Measurement(wall, max(megabytes), statuses[-1], outputs[-1], cpu)
