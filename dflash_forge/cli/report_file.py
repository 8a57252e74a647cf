"""The --report option of the commands that measure."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Annotated, Any, TypeVar

import typer

from dflash_forge.commands.markdown import markdown_report
from dflash_forge.commands.replaceable import MARKDOWN_REPORT
from dflash_forge.commands.report import Report
from dflash_forge.commands.tune.chart import CHART
from dflash_forge.core import files
from dflash_forge.core.findings import ForgeError
from dflash_forge.core.writing import Output

R = TypeVar("R", bound=Report)

ReportOption = Annotated[
    str | None,
    typer.Option("--report", metavar="FILE", help="Also write a one-page Markdown report."),
]
IncludePrompts = Annotated[
    bool, typer.Option("--include-prompts", help="Show your own prompts in the --report page.")
]


def with_markdown(
    job: Callable[[], R],
    command: str,
    path: str | None,
    *,
    force: bool,
    inputs: Iterable[str | None],
    include_prompts: bool = False,
    chart: Callable[[dict[str, Any]], str] | None = None,
) -> Callable[[], R]:
    """The job, followed by writing its page. A failure to write never costs the measurement."""
    if path is None:
        return job

    def job_and_page() -> R:
        read = [files.as_path(each) for each in inputs if each]
        page = Output(files.as_path(path), MARKDOWN_REPORT, force=force, inputs=read)
        picture = chart and Output(
            page.path.with_suffix(".svg"), CHART, force=force, inputs=[*read, page.path]
        )
        report = job()
        figures, written = report.to_json(), []
        try:
            if chart and picture and (drawn := chart(figures)):
                picture.write_text(drawn)
                figures["chart"], written = picture.path.name, picture.findings
            page.write_text(markdown_report(command, figures, include_prompts=include_prompts))
        except ForgeError as failure:
            return replace(report, findings=(*report.findings, failure.finding))
        return replace(report, findings=(*report.findings, *written, *page.findings))

    return job_and_page
