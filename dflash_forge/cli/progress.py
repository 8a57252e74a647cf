"""Progress on stderr: a bar on a terminal, and elsewhere at most a line for each stage."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from dflash_forge.cli.output import console, plain
from dflash_forge.progress import Progress, silent


@contextmanager
def shown_progress(*, log: bool = False) -> Iterator[Progress]:
    """`log` is for work that takes minutes, where silence in a log file looks like a hang."""
    errors = console(stderr=True)
    if not errors.is_terminal:
        seen: set[str] = set()

        def announce(stage: str, done: int, total: int) -> None:
            if stage not in seen:
                seen.add(stage)
                errors.print(f"{plain(stage)}...")

        yield announce if log else silent
        return

    from rich import progress as rich

    label = rich.TextColumn("{task.description}", markup=False)
    columns = label, rich.BarColumn(), rich.TaskProgressColumn(), rich.TimeRemainingColumn()
    with rich.Progress(*columns, console=errors, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("")

        def draw(stage: str, done: int, total: int) -> None:
            if plain(stage) != bar.tasks[0].description:
                bar.reset(task, description=plain(stage))
            bar.update(task, completed=done, total=max(total, 1))

        yield draw
