"""Take in a release of an engine, and list what our tables must be checked for.

    python -m scripts.add_engine_release vllm 0.37.0
    python -m scripts.add_engine_release llama.cpp b12700 --source CHECKOUT

This records the release's model classes, runs its config code on the cases of tests/oracles, and
lists the rows whose cited code has changed. It exits with 1 if there is anything to look at.

Then mend the rows, raise `version` in the engine's table, and run it with --reviewed, which only
records the hashes. `make test` fails until then. Do the same after giving a row new `cites`.
"""

from __future__ import annotations

import argparse
import shlex
import subprocess
import sys
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path

from dflash_forge.engines.engine import ENGINE_NAMES, Engine, engine_named
from dflash_forge.engines.versions import version_numbers
from scripts.upkeep import classes
from scripts.upkeep.citations import Record, all_citations, diff, rows_citations, rules_citations
from scripts.upkeep.config_code import config_code_agrees
from tests.oracles import install

REPOSITORY = Path(__file__).parents[1]
DIFFS = REPOSITORY / "build"
# The name on PyPI, where it is not the engine's. llama.cpp is not there.
_PACKAGES = {"z-lab": "dflash", "mlx": "dflash"}


@dataclass(frozen=True)
class Source:
    """The files of one release."""

    engine: Engine
    version: str
    folder: Path  # an unpacked wheel, or llama.cpp's checkout

    @classmethod
    def open(cls, engine: Engine, version: str, folder: Path | None = None) -> Source:
        package = _PACKAGES.get(engine.name, engine.name)
        if not version_numbers(version):
            sys.exit(f"{version} has no place in the order. Give a number like {engine.version}.")
        if folder is None and not _is_on_pypi(engine):
            sys.exit(f"{engine.title} has no wheel. Give its checkout as --source.")
        try:
            source = cls(engine, version, (folder or install.unpacked(package, version)).resolve())
        except subprocess.CalledProcessError:
            sys.exit(f"pip could not fetch {package}=={version}. Give its files as --source.")
        for found in distributions(name=package, path=[str(source.folder)]):
            if found.version != version:
                sys.exit(f"{source.folder} holds {package} {found.version}, not {version}.")
        if not source.record().hashes:
            sys.exit(f"{source.folder} holds none of the code that is cited of {engine.title}.")
        return source

    @property
    def root(self) -> Path:
        """Where the paths in the engine's table start."""
        inside = self.folder / self.engine.name.replace("-", "_")
        return inside if inside.is_dir() and self.engine.name not in _PACKAGES else self.folder

    def record(self) -> Record:
        return Record.of(self.version, self.root, all_citations(self.engine))


def _is_on_pypi(engine: Engine) -> bool:
    return engine.name != "llama.cpp"


def record_classes(source: Source) -> None:
    if source.engine.classes:
        print("== Model classes", flush=True)
        marks = classes.READERS[source.engine.name](source.folder)
        news = classes.record(classes.path_of(source.engine), source.version, marks)
        print(*news or ["None differs from the release before."], sep="\n")


def list_changes(source: Source, old: Record) -> list[str]:
    """Print the rows and rules to look at again, and return the citations behind them."""
    new, cited = source.record(), set[str]()
    for kind, citations_of in (("rows", rows_citations), ("other rules", rules_citations)):
        citers = citations_of(source.engine)
        changes = old.changes(new, citers)
        print(f"\n== {len(changes)} of {len(citers)} {kind} to look at again since {old.release}")
        for citer, fates in changes.items():
            print(citer)
            for citation, fate in fates.items():
                print(f"  {fate}: {citation.removesuffix('::')}")
            cited |= fates.keys()
    return sorted(cited)


def show_diff(source: Source, old_version: str, citations: list[str]) -> None:
    if not _is_on_pypi(source.engine):
        files = sorted({citation.partition("::")[0] for citation in citations})
        command = ["git", "-C", str(source.folder), "diff", old_version, "--", *files]
        print(f"\nTo see the changes: {shlex.join(command)}")
        return
    old = Source.open(source.engine, old_version)
    path = DIFFS / f"{source.engine.name}-{old_version}-{source.version}.diff"
    path.write_text("".join(diff(each, old.root, source.root) for each in citations))
    print(f"\nThe changes, without comments and formatting, are in {path}")


def record_review(source: Source) -> None:
    engine, record = source.engine, source.record()
    if source.version != engine.version:
        sys.exit(f"{engine.title}'s table is of {engine.version}. Mend it, then set its version.")
    if missing := [each for each in all_citations(engine) if each not in record.hashes]:
        sys.exit(f"{source.version} has no {', '.join(missing)}. Cite what took its place.")
    record.write(engine)
    print(f"Recorded {len(record.hashes)} hashes of {engine.title} {source.version}.")


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("engine", choices=ENGINE_NAMES)
    parser.add_argument("version")
    parser.add_argument("--source", type=Path, help="the unpacked wheel, or llama.cpp's checkout")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--since", metavar="VERSION", help="compare with it, not the recorded hashes")
    mode.add_argument("--reviewed", action="store_true", help="the table is true of this release")
    given = parser.parse_args(arguments)
    engine = engine_named(given.engine)
    source = Source.open(engine, given.version, given.source)
    if given.reviewed:
        record_review(source)
        return 0
    old = Source.open(engine, given.since).record() if given.since else Record.read(engine)
    record_classes(source)
    print(f"\n== Its config code against our `read`, which follows {engine.version}", flush=True)
    agrees = config_code_agrees(engine.name, source.folder)
    if changed := list_changes(source, old):
        show_diff(source, old.release, changed)
    return 0 if agrees and not changed else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except SyntaxError as error:
        sys.exit(f"This Python cannot parse {error.filename}: {error.msg}. Use a newer one.")
