"""`Evaluator`: smoke inside a training loop, on weights in memory and one pass of the target."""

from __future__ import annotations

import logging
import os
import shutil
import tempfile
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from inspect import signature
from pathlib import Path
from typing import Any

from dflash_forge.checkpoint.memory import Source
from dflash_forge.commands.smoke import SmokeReport, run_smoke
from dflash_forge.commands.trace import trace as record_trace
from dflash_forge.core import files
from dflash_forge.core.extra import require_run_extra
from dflash_forge.core.findings import Finding, ForgeError
from dflash_forge.core.options import called_with
from dflash_forge.core.progress import Progress, silent
from dflash_forge.measure.prompt_files import Prompts
from dflash_forge.measure.texts import TextOptions
from dflash_forge.rules.case import Case
from dflash_forge.rules.gates import Gates
from dflash_forge.targets.load import TargetLike, load_target

logger = logging.getLogger("dflash_forge")
# A trainer may look at the length alone.
_LOGGED = ("taps-differ", "verdict-misconfigured", "config-inferred")
_RECORDING = signature(record_trace).parameters.keys() - {"output", "states", "context"}


class Evaluator:
    """Measures a drafter while it trains. Needs the `run` extra; raises ForgeError on bad input.

    `target` is a path, a hub id, or a loaded model with its `tokenizer`. It runs now, and never
    again; given a `trace`, not at all. `recording` takes the other keywords of `trace()` but
    `states` and `context`, such as `text` and `max_new_tokens`. `device` and `dtype` may be
    names, or torch's own objects.

    Unless `save_trace` names a file, the trace is removed by `close()`, at the end of a `with`
    block, or with the evaluator. An evaluator cannot be pickled, so keep it out of checkpoints.
    """

    def __init__(
        self,
        target: TargetLike,
        tokenizer: Any = None,
        *,
        prompts: Prompts | None = None,
        trace: files.PathLike | None = None,
        save_trace: files.PathLike | None = None,
        layers: Sequence[int] | None = None,
        gpus: int | str | Sequence[int] | None = None,
        device: Any = None,
        dtype: Any = None,
        max_memory: str | None = None,
        progress: Progress = silent,
        **recording: Any,
    ) -> None:
        if unknown := recording.keys() - _RECORDING:
            raise TypeError(f"Evaluator() got an unexpected keyword argument {min(unknown)!r}")
        require_run_extra()
        from dflash_forge.search.rematches import Rematches
        from dflash_forge.targets.caller import apart_from_the_caller, random_state_kept
        from dflash_forge.targets.loaded import open_target
        from dflash_forge.targets.machine import PlacementOptions

        facts = load_target(target, tokenizer)
        self._placement = called_with(PlacementOptions.parse, locals())
        self._target, self._progress = open_target(facts, progress), progress
        self._rematches = Rematches()
        self._findings: tuple[Finding, ...] = ()
        self._passes = 0
        folder = Path(tempfile.mkdtemp(prefix="dflash-forge-"))
        self._remove = weakref.finalize(self, _remove, folder, os.getpid())
        with ExitStack() as on_failure, apart_from_the_caller(), random_state_kept():
            on_failure.callback(self._remove)
            if trace is None:
                trace = folder / "trace.safetensors" if save_trace is None else save_trace
                recorded = called_with(
                    record_trace, locals(), target=facts, output=trace, **recording
                )
                self._passes, self._findings = recorded.target_passes, recorded.findings
            else:
                TextOptions.parse(prompts, trace=trace, save_trace=save_trace, **recording)
            self._trace = files.as_path(trace).absolute()  # a trainer may change its directory
            self._options = TextOptions.parse(trace=self._trace)
            assert self._options.recorded
            self._options.recorded.require_target(self._target)  # now, not hours into a run
            on_failure.pop_all()

    @property
    def target_passes(self) -> int:
        """How many times the target's layers were run through. `score` adds none."""
        return self._passes

    @property
    def trace(self) -> Path:
        """The file that is replayed, which smoke and compare take too."""
        return self._trace

    def score(
        self,
        weights: Source,
        config: Source | None = None,
        *,
        rivals: bool | None = None,
        raw_last_tap: bool = False,
    ) -> SmokeReport:
        """smoke's report on a state dict, a module or a path, under a config as a dict or a path.

        Rival configs are raced at a config's first evaluation, and again when the weights give
        cause. `rivals` forces or forbids that. Without a race, no verdict is healthy or weak.
        """
        from dflash_forge.measure.runner import Runner
        from dflash_forge.targets.caller import apart_from_the_caller

        if not self._remove.alive:
            raise ForgeError("option-invalid", "This Evaluator is closed.", "Make a new one.")
        # It draws from no global generator. Restoring one would rewind a trainer in another thread.
        with apart_from_the_caller():
            (case,) = Case.open_each([weights], self._target.facts, config=config, download=True)
            reading = case.reading(raw_last_tap)
            # A new one plans for the memory that is free now, and holds none between calls.
            runner = Runner(self._target, self._options, self._placement, self._progress)
            contest = partial(self._rematches.contest, wanted=rivals)
            report = run_smoke(runner, [case], [reading], contest, Gates())
        findings = dict.fromkeys([*self._findings, *report.findings])
        for each in findings:
            if each.code in _LOGGED:
                logger.warning("%s %s", each.message, each.fix)
        return replace(report, findings=tuple(findings))

    def close(self) -> None:
        """Remove the temporary trace, and let go of the target."""
        if self._remove.alive:
            del self._target, self._rematches
        self._remove()

    def __enter__(self) -> Evaluator:
        return self

    def __exit__(self, *failure: object) -> None:
        self.close()


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked worker has a copy of the evaluator
        shutil.rmtree(folder, ignore_errors=True)
