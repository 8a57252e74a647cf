"""From a command's options to a call of its job."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import cache
from inspect import signature
from typing import Any, TypeVar

from dflash_forge.cli.progress import shown_progress

R = TypeVar("R")


def bind(
    job: Callable[..., R], options: Mapping[str, Any], *, log: bool = False
) -> Callable[[], R]:
    """The job with each option as the argument of the same name, and with a progress bar."""
    parameters = signature(job).parameters
    for_the_cli = {"as_json", "report", "include_prompts", "force"} - parameters.keys()
    arguments = {name: value for name, value in options.items() if name not in for_the_cli}

    def call() -> R:
        with ExitStack() as stack:
            # Opened on first use, so that a job that reports no progress loads no bar.
            bar = cache(lambda: stack.enter_context(shown_progress(log=log)))
            if "progress" in parameters:
                arguments["progress"] = lambda *step: bar()(*step)
            return job(**arguments)

    return call
