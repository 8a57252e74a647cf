"""The --report option of the commands that measure."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, TypeVar

import typer

from dflash_forge import files
from dflash_forge.findings import ForgeError
from dflash_forge.jobs.report import Report
from dflash_forge.markdown import markdown_report

R = TypeVar("R", bound=Report)

ReportOption = Annotated[
    str | None,
    typer.Option("--report", metavar="FILE", help="Also write a one-page Markdown report."),
]


def with_markdown(
    job: Callable[[], R], command: str, path: str | None, *, force: bool = False
) -> Callable[[], R]:
    """The job, followed by writing its page. A failure to write never costs the measurement."""
    if path is None:
        return job

    def job_and_page() -> R:
        page = files.as_path(path)
        files.refuse_overwrite(page, force=force)
        report = job()
        try:
            files.write_text(page, markdown_report(command, report.to_json()), force=force)
        except ForgeError as failure:
            return replace(report, findings=(*report.findings, failure.finding))
        return report

    return job_and_page
