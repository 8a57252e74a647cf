"""Record which model classes a release of an engine has, and which can be tapped.

    python -m scripts.add_engine_release vllm 0.36.0
    python -m scripts.add_engine_release llama.cpp COMMIT --source CHECKOUT

The wheel is downloaded unless --source holds its files. The source is parsed, never run.
The result goes into engines/catalog/NAME_classes.json, which `ModelClasses` reads.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from dflash_forge.engines.engine import engine_named
from scripts.upkeep.classes import READERS, path_of, record


def download(requirement: str, folder: Path) -> Path:
    """Unpack the Python files of a wheel, without its GPU libraries."""
    with tempfile.TemporaryDirectory() as scratch:
        options = ["--quiet", "--no-deps", "--only-binary", ":all:", "--dest", scratch]
        subprocess.run([sys.executable, "-m", "pip", "download", *options, requirement], check=True)
        with zipfile.ZipFile(next(Path(scratch).iterdir())) as wheel:
            wanted = [name for name in wheel.namelist() if name.endswith((".py", "/METADATA"))]
            wheel.extractall(folder, wanted)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=READERS)
    parser.add_argument("version")
    parser.add_argument("--source", type=Path, help="the unpacked wheel, or llama.cpp's checkout")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root = given.source or download(f"{given.engine}=={given.version}", Path(scratch))
        marks = READERS[given.engine](root)
    record(path_of(engine_named(given.engine)), given.version, marks)


if __name__ == "__main__":
    main()
