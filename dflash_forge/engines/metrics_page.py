"""One model's counters on a /metrics page."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

from dflash_forge.engines.server import LARGEST_COUNT, Counters, Counts, Rounding, ServerApi

# vLLM and llama.cpp use the same names.
_PER_POSITION = "spec_decode_num_accepted_tokens_per_pos_total"
_TOTALS = tuple(
    f"spec_decode_num_{name}_total" for name in ("drafts", "accepted_tokens", "draft_tokens")
)
_FINISHED = "request_success_total"  # vLLM's; the others count a request only once it has ended
_PROCESS_START = "process_start_time_seconds"
_MODEL_LABEL = re.compile(r'[{,]model_name="((?:[^"\\]|\\.)*)"')
_LONGEST_LINE = 4096


def part_on(model: str | None, page: str, other_models: Collection[str]) -> str | None:
    """The page without other models' lines. None if it cannot tell which lines are this one's.

    An alias or an adapter is counted under its base's name, so a lone name that is not known to be
    another model's will do.
    """
    named = set(_MODEL_LABEL.findall(page))
    if not named:
        return page
    own = named & {_as_label(model or "")} or named - set(map(_as_label, other_models))
    if len(own) != 1:
        return None
    lines = page.splitlines(keepends=True)
    return "".join(line for line in lines if own.issuperset(_MODEL_LABEL.findall(line)))


def read_counters(page: str, api: ServerApi, started: str | None = None) -> Counters | None:
    """None unless the page has every speculation counter for each engine.

    `started` is the process's start, where a header gives it.
    """
    series: defaultdict[str, list[float]] = defaultdict(list)
    positions: defaultdict[int, float] = defaultdict(float)
    for sample in _samples(page, (api.owner, _PROCESS_START)):
        # After the prefix comes a colon, or an underscore where an exporter has replaced it.
        name = re.sub(f"^{api.owner}[:_]", "", sample.name)
        series[name].append(sample.value)
        position = sample.labels.get("position", "")
        if name == _PER_POSITION and position.isdecimal() and len(position) <= 3:
            positions[int(position)] += sample.value
    totals = {name: round(sum(values)) for name, values in series.items()}
    marks = sorted({*series[_PROCESS_START], *series[api.start_metric or ""]})
    process = (started, *marks) if started or marks else None
    if api.request_counters:
        if not all(name in totals for name in api.request_counters):
            return None
        steps, generated, finished = (totals[name] for name in api.request_counters)
        drafts = max(round(max(series["spec_num_draft_tokens"], default=0)) - 1, 0)
        # Each step commits one token of the target's own, and the prefill gives a request's first.
        counts = Counts(steps, max(generated - finished - steps, 0), steps * drafts)
        return Counters(counts, generated, finished, process, is_derived=True)
    engines = len(series[_TOTALS[0]])
    if not engines or any(len(series[name]) != engines for name in _TOTALS):
        return None
    steps, accepted, drafted = (totals[name] for name in _TOTALS)
    tokens, requests = totals.get(api.token_counter), totals.get(_FINISHED)
    reached = tuple(round(positions[i]) for i in range(max(positions, default=-1) + 1))
    rounding = Rounding(
        *(_rounding(n, api.digits) for n in (steps, accepted, drafted, tokens or 0))
    )
    if abs(sum(reached) - accepted) <= rounding.accepted:  # positions are printed in full
        accepted, rounding = sum(reached), rounding._replace(accepted=0)
    return Counters(Counts(steps, accepted, drafted, reached), tokens, requests, process, rounding)


def read_gauge(page: str, api: ServerApi, name: str) -> float | None:
    """Summed over its engines. None if the page lacks it."""
    names = (f"{api.owner}:{name}", f"{api.owner}_{name}")
    values = [each.value for each in _samples(page, names) if each.name in names]
    return sum(values) if values else None


def lacks_counters(page: str, api: ServerApi) -> bool:
    """Whether the page goes on past the place where the speculation counters would stand.

    vLLM lists them before its token counter, and before its web server's metrics, which are all
    that --disable-log-stats leaves.
    """
    is_past = api.token_counter in page or "http_request" in page
    return is_past and not re.search(r"(?m)^\w+[:_]spec_decode_num_", page)


def _as_label(name: str) -> str:
    return json.dumps(name, ensure_ascii=False)[1:-1]


def _rounding(value: int, digits: int | None) -> float:
    """Half a unit of the last digit that was printed."""
    unit = 10 ** max(len(str(value)) - digits, 0) if digits else 1
    return unit / 2 if unit > 1 and value % unit == 0 else 0


def _samples(page: str, prefixes: tuple[str, ...]) -> Iterator[Any]:
    """Line by line, so that one that is damaged, or someone else's, costs no other."""
    from prometheus_client.parser import text_string_to_metric_families

    for line in page.splitlines():
        if line.startswith(prefixes) and len(line) <= _LONGEST_LINE:
            with suppress(ValueError, IndexError):
                for family in text_string_to_metric_families(line):
                    yield from (each for each in family.samples if 0 <= each.value < LARGEST_COUNT)
