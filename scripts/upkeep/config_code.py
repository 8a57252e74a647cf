"""A release's own config code against our `read`, on the cases of tests/oracles."""

from __future__ import annotations

import os
import sys
from collections import defaultdict
from pathlib import Path
from textwrap import indent

import pytest

from tests.oracles import install

_TESTS = ("test_effective_config.py", "test_other_loaders.py")


class _Comparison:
    """A pytest plugin that keeps one engine's cases, and groups the failed ones by message."""

    def __init__(self, engine: str) -> None:
        self.engine, self.agreed = engine, 0
        self.failed: dict[str, list[str]] = defaultdict(list)

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        cases = [(item, item.callspec.params) for item in items if hasattr(item, "callspec")]
        items[:] = [
            item for item, of in cases if self.engine in (of.get("agree"), of.get("engine"))
        ]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.agreed += report.passed and report.when == "call"
        # A test whose subtests failed has no message of its own.
        if report.failed and (crash := getattr(report.longrepr, "reprcrash", None)):
            first, *rest = crash.message.splitlines()
            values = [f"ours, theirs: {line.strip()}" for line in rest if " != " in line]
            self.failed["\n".join(values) or first].append(str(report.head_line))


def config_code_agrees(engine: str, folder: Path) -> bool:
    """Prints where it does not. `folder` is the unpacked wheel or the checkout."""
    install.main()
    os.environ["ORACLE_SOURCE"] = str(folder)
    sys.path.insert(1, str(folder))
    comparison = _Comparison(engine)
    files = [str(Path(install.__file__).with_name(name)) for name in _TESTS]
    status = pytest.main(["-m", "oracle", "--quiet", "--no-summary", *files], [comparison])
    for message, cases in comparison.failed.items():
        if comparison.agreed:
            print(", ".join(cases))
        print(indent(message, "  "))
    if not comparison.agreed:
        print("No case agrees. See first whether tests/oracles still knows how to call its code.")
    return status == pytest.ExitCode.OK
