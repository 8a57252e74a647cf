"""Options and progress for the commands that run models."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from dflash_forge.cli.output import console

Gpus = Annotated[
    str | None,
    typer.Option(
        "--gpus", metavar="0,1", help="Shard the target over these GPUs. Default: the best present."
    ),
]
Device = Annotated[
    str | None, typer.Option("--device", metavar="DEVICE", help="cpu, cuda, cuda:N or mps.")
]
Dtype = Annotated[
    str | None,
    typer.Option(
        "--dtype",
        metavar="DTYPE",
        help="float32, bfloat16 or float16. Default: as stored; float32 on a CPU if it fits.",
    ),
]
MaxMemory = Annotated[
    str | None,
    typer.Option(
        "--max-memory",
        metavar="SIZE",
        help="The most of the target to put on each device, such as 20GiB; the rest is offloaded.",
    ),
]
Thinking = Annotated[
    bool, typer.Option("--thinking/--no-thinking", help="The chat template's thinking switch.")
]


@contextmanager
def stages() -> Iterator[Callable[[str, int, int], None]]:
    """Yield `progress(stage, done, total)`: a bar on a terminal, else a line for each stage."""
    from rich import progress as rich

    errors, seen = console(stderr=True), set()
    label = rich.TextColumn("{task.description}", markup=False)
    columns = label, rich.BarColumn(), rich.TaskProgressColumn(), rich.TimeRemainingColumn()
    bar = rich.Progress(*columns, console=errors, transient=True, redirect_stdout=False)
    task = bar.add_task("")

    def draw(stage: str, done: int, total: int) -> None:
        if stage != bar.tasks[0].description:
            bar.reset(task, description=stage)
        bar.update(task, completed=done, total=max(total, 1))

    def log(stage: str, done: int, total: int) -> None:
        if stage not in seen:
            seen.add(stage)
            errors.print(f"{stage}...")

    if errors.is_terminal:
        with bar:
            yield draw
    else:
        yield log
