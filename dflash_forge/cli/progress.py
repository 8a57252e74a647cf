"""Progress on stderr: a bar on a terminal, and elsewhere at most a line for each stage."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from dflash_forge.cli.output import console, plain, styled
from dflash_forge.core.progress import Countdown, Notice, Progress

_ESTIMATE_FROM_SECONDS = 300  # the past that a speed is averaged over


@contextmanager
def shown_progress(*, log: bool = False) -> Iterator[Progress]:
    """`log` is for work that takes minutes, where silence in a log file looks like a hang."""
    from rich import progress as rich

    errors = console(stderr=True)
    bar = rich.Progress(
        rich.TextColumn("{task.description}", markup=False),
        rich.BarColumn(),
        rich.TaskProgressColumn(),
        rich.TextColumn("{task.fields[left]}", style="progress.remaining"),
        console=errors,
        speed_estimate_period=_ESTIMATE_FROM_SECONDS,
        transient=True,
        redirect_stdout=False,
    )
    task_id, logged = bar.add_task("", left=""), set()
    (task,) = bar.tasks

    def show(stage: str, done: int, total: int) -> None:
        if isinstance(stage, Notice):
            errors.print(styled(stage), soft_wrap=True)
            return
        # Stages that go on counting share one bar, and so one estimate.
        if done < task.completed:
            bar.reset(task_id)
        bar.update(task_id, description=plain(stage), completed=done, total=max(total, 1))
        left = total - done if isinstance(stage, Countdown) else task.time_remaining
        bar.update(task_id, left="" if left is None else timedelta(seconds=round(left)))
        if log and not errors.is_terminal and stage not in logged:
            logged.add(stage)
            errors.print(f"{task.description}..." + (f" about {left:.0f} s left" if left else ""))

    if errors.is_terminal:
        with bar:
            yield show
    else:
        yield show
