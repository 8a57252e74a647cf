"""Any number of drafters, configs or checkpoints, ranked on the same tokens."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Sequence

from dflash_forge.commands.compare.report import CompareReport
from dflash_forge.commands.text_source import Conversations, Prompts, TextSource
from dflash_forge.core import files
from dflash_forge.core.findings import ForgeError
from dflash_forge.core.progress import Progress, silent
from dflash_forge.core.run_extra import require_run_extra
from dflash_forge.measure.minimum import check_minimum

USUAL_BUDGET = 60.0
MOST_TREE_NODES = 4096


def compare(
    drafters: Sequence[files.PathLike],
    target: files.PathLike | Sequence[files.PathLike] | None = None,
    *,
    prompts: Prompts | None = None,
    text: Conversations | None = None,
    server: str | None = None,
    trace: files.PathLike | None = None,
    max_new_tokens: int | None = None,
    thinking: bool = False,
    temperature: float = 0.0,
    top_p: float = 1.0,
    top_k: int = 0,
    seed: int = 0,
    tree: str | Sequence[int] | None = None,
    budget: float = USUAL_BUDGET,
    min_acceptance: float | None = None,
    fail_on_loss: bool = False,
    raw_last_tap: bool = False,
    save_trace: files.PathLike | None = None,
    force: bool = False,
    gpus: str | Sequence[int] | None = None,
    device: str | None = None,
    dtype: str | None = None,
    max_memory: str | None = None,
    progress: Progress = silent,
) -> CompareReport:
    """Rank drafters by acceptance length. Needs the `run` extra; raises ForgeError on bad input.

    An entry is a drafter, a config for the weights before it, or "mtp" for the target's own head.
    Targets after the first show what another copy costs. Within `budget` seconds, more built-in
    prompts are taken until the best is clear.
    """
    require_run_extra()
    names, targets = _several(drafters), _several(target)
    if not names:
        raise ForgeError("option-invalid", "There is nothing to compare.", "Name the drafters.")
    if not 0 <= budget < math.inf:
        raise ForgeError("option-invalid", f"Cannot use --budget {budget}.", "Give seconds, or 0.")
    check_minimum(min_acceptance)
    source = TextSource.parse(
        prompts=prompts, text=text, server=server, trace=trace, max_new_tokens=max_new_tokens,
        thinking=thinking, temperature=temperature, top_p=top_p, top_k=top_k, seed=seed,
    )  # fmt: skip
    if len(targets) > 1 and (source.kind in ("server", "trace") or save_trace):
        message = "--server, --trace and --save-trace belong to one target, and several were given."
        raise ForgeError("option-invalid", message, "Use --prompts or --text, or one --target.")
    source.refuse(save_trace=bool(source.trace and save_trace))
    budgets = _tree_budgets(tree)

    progress("Starting torch", 0, 1)
    from dflash_forge.commands.compare.run import Comparison
    from dflash_forge.measure.trace import trace_output
    from dflash_forge.targets.devices import Request, out_of_memory_advice

    request = Request.parse(gpus=gpus, device=device, dtype=dtype, max_memory=max_memory)
    save = None if save_trace is None else trace_output(save_trace, force=force)
    with out_of_memory_advice():
        comparison = Comparison(names, targets, request, budgets, raw_last_tap, progress)
        comparison.measure(source, save, budget)
    return comparison.report(min_acceptance, fail_on_loss)


def _several(given: files.PathLike | Sequence[files.PathLike] | None) -> list[files.PathLike]:
    return [given] if isinstance(given, str | os.PathLike) else list(given or ())


def _tree_budgets(tree: str | Sequence[int] | None) -> tuple[int, ...]:
    words = tree.replace(",", " ").split() if isinstance(tree, str) else list(map(str, tree or ()))
    if not all(
        re.fullmatch("[0-9]{1,4}", word) and 0 < int(word) <= MOST_TREE_NODES for word in words
    ):
        fix = f"Give node budgets from 1 to {MOST_TREE_NODES}, such as --tree 8,16,32."
        raise ForgeError("option-invalid", f"Cannot use --tree {tree}.", fix)
    return tuple(sorted(set(map(int, words))))
