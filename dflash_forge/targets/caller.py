"""torch's settings belong to the process, which may be a trainer's."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

import torch


@contextmanager
def apart_from_the_caller() -> Iterator[None]:
    """Runs under torch's defaults, and gives back the caller's settings."""
    with ExitStack() as settings:
        settings.enter_context(torch.inference_mode(False))
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps")):
            settings.enter_context(torch.autocast(device, enabled=False))
        if torch.get_default_device().type != "cpu":
            settings.enter_context(torch.device("cpu"))
        settings.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        yield


def random_state_kept() -> AbstractContextManager[None]:
    """For the target's own code, which may draw."""
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    return torch.random.fork_rng(gpus, device_type="cuda")
