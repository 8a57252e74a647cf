"""Keeping transformers' own logs and bars out of the report."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from transformers.utils import logging

from dflash_forge.progress import Progress, silent


@contextmanager
def quiet_transformers(progress: Progress = silent) -> Iterator[None]:
    """Callers raise what matters in those logs as errors. The loading bar goes to `progress`."""

    def counted(items: Any) -> Iterator[Any]:
        for done, item in enumerate(items):
            progress("Loading the target", done, len(items))
            yield item

    def bar(factory: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if args and kwargs.get("desc") == "Loading weights":
            return counted(args[0])
        return factory(*args, **{**kwargs, "disable": True})

    verbosity, hook = logging.get_verbosity(), logging.set_tqdm_hook(bar)
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)
