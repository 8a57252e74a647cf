"""A report's JSON as blocks, for the terminal and for the Markdown page alike.

The commands that measure share one view. Each section shows itself where a report has its keys,
so the stored reports of earlier releases need no cases of their own.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

from dflash_forge.cli import doctor_view, header_views
from dflash_forge.cli.header_views import Json, fields_table, show_value
from dflash_forge.core.advice import NextSteps, shell_path
from dflash_forge.core.blocks import (
    Block,
    Cell,
    FactList,
    FindingList,
    Heading,
    Listing,
    Paragraph,
    ShellCommand,
    Styled,
    Table,
    shortened,
)
from dflash_forge.core.files import in_bytes

_HEADER_VIEWS = {
    "doctor": doctor_view.doctor,
    "inspect": header_views.inspect,
    "infer-config": header_views.infer_config,
    "validate": header_views.validate,
    "diff": header_views.diff,
    "export": header_views.export,
}
_REPLIES_FROM = {"target": "by the target", "server": "by the server", "text": "from --text"}
_VERDICT_STYLES = {"healthy": "green", "weak": "yellow", "inconclusive": "yellow"}
_RIVAL_STYLES = {"better": "red", "undecided": "yellow"}
_BARS = "▁▂▃▄▅▆▇█"
_MOST_PROMPTS, _LONGEST_LABEL, _MOST_LAYERS = 40, 49, 12
_TAP_LABEL_WIDTH, _LAYERS_ON_A_LINE, _MOST_COLUMNS = 16, 64, 6


def view(command: str, report: Json) -> Iterator[Block]:
    if command in _HEADER_VIEWS and report.keys() - {"findings"}:  # a refusal has only those
        yield from _HEADER_VIEWS[command](report)
        return
    yield FactList(_setup(report) | _recording(report), whole=True)
    for title, section in (
        ("Prompts", _prompts),
        ("How well each target layer explains each slot of fc", _tap_chart),
        ("Fields", _fields),
        ("What differs from the given config", _changes),
        ("Steps that accepted each draft position", _positions),
        ("The best rival for each field", _rivals),
        ("The server's steps, as each reading predicts them", _parity),
        ("By part of the text", _parts),
        ("Figures", _figures),
        ("Ranking", _ranking),
        ("Why", _why),
        ("The same questions after more and more context", _long_context),
        ("Draft counts", _counts),
        ("Timings by load", _loads),
        ("Memory on each GPU", _memory),
    ):
        if blocks := list(section(report)):
            yield from (Heading(title), *blocks)
    yield FindingList(report.get("findings") or ())


def conclusion(report: Json) -> Paragraph:
    """A server's verdict is only one of its figures: a healthy one may still misuse the drafter."""
    if (verdict := report.get("verdict")) and "url" not in report:
        style, cost = _VERDICT_STYLES.get(verdict, "red"), report.get("engine_cost")
        if cost and cost["outcome"] != "as written":
            verdict += f" as written; under {cost['engine']} {cost['version']}: {cost['outcome']}"
            style = "yellow" if style == "green" else style
        verdict += _but_slow(report)
        style = "yellow" if style == "green" and _but_slow(report) else style
        return Paragraph(f"Verdict: {verdict}", f"bold {style}")
    return Paragraph(report.get("answer") or "", "bold")


def _but_slow(report: Json) -> str:
    codes = {each["code"] for each in report.get("findings") or () if each["severity"] != "info"}
    is_slow = codes & {"slow-part", "acceptance-falls-with-context", "slow-when-thinking"}
    return ", but slow on a part of the text" if is_slow and report["verdict"] == "healthy" else ""


def next_steps(command: str, report: Json) -> Iterator[Block]:
    """The commands to run next. They name paths on this machine, so a page leaves them out."""
    steps = NextSteps(report.get("drafter"), report.get("target"), report.get("output"))
    match command:
        case "inspect" if report["next_command"]:
            yield ShellCommand(report["next_command"], "Next:")
        case "validate" if report["next_command"]:
            lead = "No check can prove the taps, the mask or RoPE right. Measure them"
            lead += ", and what the release costs:" if len(report["engines"]) == 1 else ":"
            yield ShellCommand(report["next_command"], lead)
        case "infer-config":
            yield ShellCommand(steps.smoke(), "Next, measure it:")
            yield ShellCommand(steps.recover(), "If acceptance is low, find the true values:")
        case "recover" if report["output"]:
            yield Paragraph(f"Wrote {report['output']}", "bold green", whole=True)
            raw = " --raw-last-tap" if report["last_tap"] == "raw" else ""
            yield ShellCommand(steps.smoke() + raw, "Next, decode with it:")
            if report["only"]:
                again = steps.recover("-o", shell_path(report["output"]), "--force")
                yield ShellCommand(again, "Or measure the other values too:")
        case "tune" if report["export_command"] and report["command"]:
            is_chosen = report["recommended_drafts"] or len(report.get("loads") or ()) > 1
            served = "that" if is_chosen else "the whole block"
            yield ShellCommand(report["export_command"], f"To serve {served}, export it:")
            yield ShellCommand(report["command"], "Then start it:")
        case "trace":
            yield from map(ShellCommand, report["commands"])
        case "export":
            yield ShellCommand(report["command"], as_typed=True)


def _estimate(
    value: float | None, interval: Sequence[float] | None = None, style: str = ".2f"
) -> str:
    if value is None:
        return ""
    spread = f" (95%: {interval[0]:{style}} to {interval[1]:{style}})" if interval else ""
    return f"{value:{style}}{spread}"


def _length(measured: Json | None) -> str:
    measured = measured or {}
    return _estimate(measured.get("acceptance_length"), measured.get("acceptance_interval"))


def _gap(difference: Json) -> str:
    low, high = difference["interval"]
    figure = _estimate(difference["value"], (low, high), "+.2f")
    return f"{figure}, a tie" if low <= 0 <= high else figure


def _bar(share: float, width: int, style: str = "cyan") -> Styled:
    return Styled(_BARS[-1] * round(share * width), style)


def _setup(report: Json) -> dict[str, str | None]:
    engine = report.get("engine")
    if engine and report.get("url"):
        engine += f" {report.get('versions', {}).get(engine) or '(version unknown)'}"
    run = {**report, **(report.get("settings") or {})}
    block, passes = run.get("block_size"), run.get("target_passes")
    how = run.get("device"), run.get("dtype"), block and f"block {block}"
    timed: dict[str, set[int]] = {}
    for each in report.get("timings") or ():
        timed.setdefault(each["source"], set()).add(each["drafts"])
    return {
        "Server": report.get("url"),
        "Engine": engine,
        "Model": report.get("model"),
        "Drafter": report.get("drafter"),
        "Config": report.get("config_source") or report.get("checked_config"),
        "Started from": (report.get("start") or {}).get("source"),
        "Target": report.get("target"),
        "Run": ", ".join(filter(None, [*how, passes and f"target passes: {passes:,}"])),
        "Text": ", ".join(_about_the_text(run)),
        "Trace": run.get("trace"),
        "Timed": "; ".join(
            f"{source}, with {', '.join(map(str, sorted(counts)))} drafts"
            for source, counts in timed.items()
        ),
    }


def _about_the_text(run: Json) -> Iterator[str]:
    if "temperature" in run:
        yield f"temperature {run['temperature']:g}" if run["temperature"] else "greedy"
        yield f"thinking {run.get('reasoning_effort') or ('on' if run.get('thinking') else 'off')}"
        rows = run["prompts"] if isinstance(run.get("prompts"), list) else ()
        is_sampled = any(each["code"] == "sampled" for each in run.get("findings") or ())
        if (is_sampled and not run["temperature"]) or any(
            each.keys() & {"sampling", "chat_template_kwargs"} for each in rows
        ):
            yield "except where a row says otherwise"
    if isinstance(run.get("prompts"), int):
        yield f"{run['prompts']} prompts"
    if run.get("only"):
        yield f"the taps were read on {run['tap_tokens']:,} tokens"
    elif "search_prompts" in run:
        yield f"{run['search_prompts']} prompts to search on"
        yield f"{run['held_out_prompts']} to confirm on"
    if run.get("source") in _REPLIES_FROM:
        yield f"replies {_REPLIES_FROM[run['source']]}"
    if run.get("seconds"):
        yield f"{run['seconds']:.0f} s"
    if run.get("watched_seconds"):
        yield f"all traffic in {run['watched_seconds']:.0f} s"


def _recording(report: Json) -> dict[str, str]:
    if "layers" not in report:
        return {}
    layers = [str(layer) for layer in report["layers"] if layer >= 0]
    facts = {"Layers": ", ".join(layers) if len(layers) <= _MOST_LAYERS else f"{len(layers)} kept"}
    if report["output"]:
        facts["Text"] = (
            f"{report['conversations']:,} conversations, {report['tokens']:,} tokens, "
            f"{report['reply_tokens']:,} of them in replies"
        )
        facts["Wrote"] = f"{report['output']} ({in_bytes(report['size'])}), to replay"
    return facts


def _prompts(report: Json) -> Iterator[Block]:
    prompts, rows = report.get("prompts") or (), []
    headings = ["prompt", "length", "steps"]
    if len({each.get("kind") for each in prompts}) > 1:
        headings.append("kind")
    for each in prompts:
        label, steps, length = each["label"], each.get("steps"), each.get("acceptance_length")
        shown = f"{length:.2f}" if steps and length else "-"
        row = shortened(label, _LONGEST_LABEL), shown, str(steps or 0), each.get("kind") or ""
        rows.append(row[: len(headings)])
    if rows:
        yield Table(headings, rows, _MOST_PROMPTS)


def _positions(report: Json) -> Iterator[Block]:
    if shares := report.get("per_position"):
        yield Listing([[f"{at:>3} {s:.2f} ", _bar(s, 40)] for at, s in enumerate(shares, 1)])


def _parts(report: Json) -> Iterator[Block]:
    rows = [
        (f"{x['by']}: {x['name']}", _length(x), str(x["steps"]), f"{x['share']:.0%}")
        for x in _varied(report)
    ]
    if rows:
        yield Table(("part", "acceptance length", "steps", "share"), rows)


def _varied(measured: Json) -> list[Json]:
    """A dimension with one part tells nothing."""
    parts = measured.get("breakdown") or ()
    counts = Counter(each["by"] for each in parts)
    return [each for each in parts if counts[each["by"]] > 1]


def _rivals(report: Json) -> Iterator[Block]:
    best: dict[str, Json] = {}
    for each in report.get("rivals") or ():
        best.setdefault(each["field"], each)
    rows = [
        (
            field,
            ", ".join(map(show_value, each["changes"].values())),
            f"{'' if each['replayed'] else '~'}{each['acceptance_length']:.2f}",
            Styled(each["outcome"], _RIVAL_STYLES.get(each["outcome"], "dim")),
        )
        for field, each in best.items()
    ]
    if rows:
        yield Table(("field", "rival", "length", ""), rows)
        yield Paragraph("~ a rough estimate, from a sample of blocks", "dim")


def _tap_chart(report: Json) -> Iterator[Block]:
    """A row of bars for each tap, with a column for each of the target's layers."""
    slots = [slot for slot in report.get("taps") or () if slot.get("peak")]
    if not slots:
        return
    depth = len(slots[0]["peak"]["scores"])
    lines: list[Sequence[Cell]] = []
    for first in range(0, depth, _LAYERS_ON_A_LINE):
        layers = range(first, min(first + _LAYERS_ON_A_LINE, depth))
        axis = " " * (-first % 5) + "".join(f"{layer:<5}" for layer in layers if layer % 5 == 0)
        lines.append([Styled(" " * _TAP_LABEL_WIDTH + axis.rstrip(), "dim")])
        lines += [list(_tap_row(slot, slot["peak"], layers)) for slot in slots]
    legend = f"{_BARS[0]} as by chance, {_BARS[-1]} the peak; ? in doubt"
    yield Listing([*lines, [Styled(legend, "dim")]])


def _tap_row(slot: Json, peak: Json, layers: range) -> Iterator[Cell]:
    stands_out, scores = peak["score"] > peak["bar"], peak["scores"]
    layer = f"{len(scores) - 1} normed" if slot["layer"] == "normed" else f"at {slot['layer']}"
    is_read = not peak["doubt"] and slot["layer"] in (peak["tap"], "normed")
    label = f"tap {layer}{'' if slot['measured'] or is_read else '?'}"
    yield (label if stands_out or slot["rivals"] else "no peak").ljust(_TAP_LABEL_WIDTH)
    for at in layers:
        share = (scores[at] - peak["null"]) / (max(peak["score"], peak["bar"]) - peak["null"])
        # Rounded down, so that only the peak has the full bar.
        bar = _BARS[max(0, int(share * (len(_BARS) - 1)))]
        is_peak = stands_out and at == peak["tap"]
        yield Styled(bar, "yellow" if peak["doubt"] else "green") if is_peak else bar


def _fields(report: Json) -> Iterator[Block]:
    """What the shapes and the target settle needs no discussion."""
    fields = (report.get("fields") or {}).items()
    if unsettled := {name: f for name, f in fields if f["source"] not in ("shape", "target")}:
        yield fields_table(unsettled)


def _changes(report: Json) -> Iterator[Block]:
    rows: list[Sequence[Cell]] = []
    for change in report.get("changes") or ():
        is_free = change["cost"]["interval"][0] <= 0
        wrong = Styled("wrong, at no clear cost" if is_free else "wrong", "red")
        verdict = wrong if change.get("wrong") else Styled("cannot tell", "yellow")
        shared: list[Cell] = [_estimate(**change["cost"]), verdict]
        for name, given in change["given"].items():
            rows.append((name, show_value(given), show_value(change["found"][name]), *shared))
            shared = []
    if rows:
        yield Table(("field", "given", "found", "cost in acceptance length", ""), rows)


def _parity(report: Json) -> Iterator[Block]:
    parity = report.get("parity") or {}
    if not parity.get("steps"):
        return
    written = {"name": "as-written", "changes": {}, "agreement": parity["agreement"]}
    tried = [each for each in (parity["reading"], parity["runner_up"]) if each]
    rows = [
        (x["name"], ", ".join(map(show_value, x["changes"].values())), f"{x['agreement']:.1%}")
        for x in (tried if written in tried else [*tried, written])
    ]
    yield Table(("reading", "changes to", f"of {parity['steps']} steps"), rows)
    if parity["outcome"] == "unexplained":
        parts = (*parity["by_position"], *parity["by_context"], *parity["by_prompt"])
        rows = [(x["label"], str(x["steps"]), f"{x['agreement']:.1%}") for x in parts]
        yield Table(("where", "steps", "predicted as written"), rows)


def _figures(report: Json) -> Iterator[Block]:
    length, smoke, rate = _length(report), report.get("smoke"), report.get("acceptance_rate")
    if length and report.get("steps"):
        length += f" in {report['steps']} steps"
    if length and report.get("start"):
        length += ", on prompts that the search did not use"
    speed = _estimate(report.get("tokens_per_second"))
    if speed and "url" in report:
        speed += ", of all traffic" if report.get("watched_seconds") else ", with prefill"
    memory = (report.get("peak_memory") or {}).items()
    lossless = {True: "yes", False: "NO", None: "not checked"}[report.get("lossless")]
    facts = {
        "Acceptance length": length and Styled(length, "bold"),
        "Mean over prompts": _suite_means(report),
        "With its default thinking": _length(report.get("default_thinking")),
        "Acceptance length before the search": _length(report.get("start")),
        "Gain": report.get("gain") and _estimate(**report["gain"]),
        "Search": "stopped before its end" if report.get("complete") is False else None,
        "Drafts accepted": None if rate is None else f"{rate:.1%}, logged as {report['logged_as']}",
        "Verdict": report.get("verdict", "") + _but_slow(report) if "url" in report else None,
        "In smoke": smoke and f"{_length(smoke)}, {smoke.get('verdict')}",
        "Parity": (report.get("parity") or {}).get("outcome"),
        "Diagnosis": report.get("diagnosis"),
        **_against(report.get("against")),
        "Tokens per second": speed,
        "Without the drafter": _estimate(report.get("baseline_tokens_per_second")),
        "Speed-up": _estimate(report.get("speedup"), report.get("speedup_interval")),
        "Lossless": lossless if "lossless" in report else None,
        "Peak memory": ", ".join(f"{size / 2**30:.1f} GiB on {name}" for name, size in memory),
    }
    if any(facts.values()):
        yield FactList(facts)


def _suite_means(report: Json) -> str | None:
    """The figure that cards give, where the prompts are a suite's."""
    from dflash_forge.measure.suites import suite_of

    entries = report.get("ranking") or report.get("counts") or [report]
    prompts = report["prompts"] if isinstance(report.get("prompts"), list) else []
    kinds = entries[0].get("by_kind") or [each.get("kind", "") for each in prompts]
    if not (entries[0].get("mean_acceptance_length") and (suite := suite_of(kinds))):
        return None
    means = (
        f"{each['mean_acceptance_length']:.2f}"
        + ("" if each is report else f" ({each.get('name') or str(each['drafts']) + ' drafts'})")
        for each in entries
    )
    return f"{', '.join(means)} on {suite.name}"


def _against(other: Json | None) -> dict[str, Cell]:
    if not other:
        return {}

    def judged(figure: str, outcome: str | None) -> Cell:
        verdict = f"this one is {outcome}" if outcome in ("better", "worse") else outcome
        return Styled(f"{figure}: {verdict}", "bold") if figure else "not compared"

    difference = _estimate(other.get("difference"), other.get("difference_interval"), "+.2f")
    facts = {
        "Against": other.get("name", ""),
        "Its acceptance length": _length(other),
        "Difference": judged(difference, other.get("outcome")),
    }
    if "speed_ratio" in other:
        ratio = _estimate(other["speed_ratio"], other.get("speed_interval"))
        facts["Speed ratio"] = judged(ratio, other.get("speed_outcome"))
    return facts


def _ranking(report: Json) -> Iterator[Block]:
    if not (ranking := report.get("ranking")):
        return
    is_open = len(ranking) > 1 and all(each["tied_with_best"] for each in ranking)
    gaps = ["a tie" if is_open else "best", *(_gap(each["against_best"]) for each in ranking[1:])]
    rows = [
        (each["name"], str(each["drafts_per_step"]), _length(each), gap)
        for each, gap in zip(ranking, gaps, strict=True)
    ]
    yield Table(("drafter", "drafts", "acceptance length", "against the best"), rows)
    kinds, depths, trees = {}, {}, {}
    for each in ranking:
        name = each["name"]
        kinds[name] = each["by_kind"]
        depths[name] = {f"< {d['below']:,}": d["acceptance_length"] for d in each["by_depth"]}
        trees[name] = {f"{t['nodes']} nodes": t["acceptance_length"] for t in each["trees"]}
    yield _breakdown("By kind of prompt", kinds, least=2)
    yield _breakdown("By tokens of context", depths, least=2)
    for by in ("phase", "content", "script", "temperature", "group"):
        lengths = {
            each["name"]: {
                x["name"]: x["acceptance_length"] for x in _varied(each) if x["by"] == by
            }
            for each in ranking
        }
        yield _breakdown(f"By {by}", lengths, least=2)
    yield _breakdown("Under tree verification", trees, least=1)
    for target, costs in groupby(report.get("other_targets") or (), key=lambda c: c["target"]):
        # On its own line: two columns of paths leave no room for the figures.
        yield Heading(f"Other target: {target}", level=3)
        changes = [(cost["name"], _length(cost), _gap(cost["difference"])) for cost in costs]
        yield Table(("drafter", "length", "against the first target"), changes)


def _why(report: Json) -> Iterator[Block]:
    """The evidence and the next steps are among the findings."""
    for each in report.get("why") or ():
        is_behind, title = each["cannot_tell"] is not None, each["name"]
        if is_behind:
            title += f" is {_estimate(**each['gap'])} behind {each['against']}"
        yield Heading(title, level=3)
        rows: list[Sequence[Cell]] = [
            (x["area"], x["cause"], _share(x["share"], x["share_interval"])) for x in each["causes"]
        ]
        rows += [("", "cannot tell", f"{each['cannot_tell']:.0%}")] if each["cannot_tell"] else []
        yield Table(("area", "cause", "share of the gap"), rows)
        if not rows:
            yield Paragraph("No clear gap, so no cause." if each["against"] else "No cause found.")
        facts = {
            "Training": each["training"] and each["training"]["trend"],
            "Possible, but not shown": ", ".join(dict.fromkeys(x["cause"] for x in each["hints"])),
            **{f"Not shown: {cause}": figures for cause, figures in each["checked"].items()},
            "Not checked": ", ".join(each["unchecked"]),
        }
        yield FactList(facts)


def _share(share: float | None, interval: Sequence[float]) -> str:
    if share is None:
        return "not measured"
    return _estimate(share, interval if interval[1] - interval[0] >= 0.01 else None, ".0%")


def _long_context(report: Json) -> Iterator[Block]:
    for each in report.get("ranking") or [report]:
        if not (found := each.get("long_context")) or not found["rungs"]:
            continue
        if "name" in each:
            yield Heading(each["name"], level=3)
        rows = [
            (f"{x['tokens']:,}", _length(x), _gap(x["difference"]) if x["difference"] else "")
            for x in found["rungs"]
        ]
        yield Table(("tokens", "acceptance length", "against no context"), rows)
        if windows := found["windows"]:
            longest = f"at {rows[-1][0]} tokens"
            tried = [
                (f"{x['tokens']:,}", _length(x), _gap(x["difference"]), x["outcome"])
                for x in windows
            ]
            yield Table(("window", longest, "against none", ""), tried)


def _breakdown(title: str, lengths: Mapping[str, Mapping[str, float]], least: int) -> Table:
    columns = list(dict.fromkeys(column for row in lengths.values() for column in row))
    if len(columns) > max(_MOST_COLUMNS, len(lengths)):
        turned = {x: {name: row[x] for name, row in lengths.items() if x in row} for x in columns}
        return _breakdown(title, turned, least=1)
    rows = [
        (name, *(_estimate(row.get(column)) or "-" for column in columns))
        for name, row in lengths.items()
        if row and len(columns) >= least
    ]
    return Table((title, *columns), rows)


def _counts(report: Json) -> Iterator[Block]:
    if not (counts := report.get("counts")):
        return
    best, load = report["recommended_drafts"], report.get("concurrency")
    longest = max(count["acceptance_length"] for count in counts)
    fastest = max(count["tokens_per_second"] or 0 for count in counts)
    rows = []
    for count in counts:
        style = "bold green" if count["drafts"] == best else "cyan"
        length, interval = count["acceptance_length"], count.get("acceptance_interval")
        spread = "{:.2f}-{:.2f}".format(*interval) if interval else ""
        row: list[Cell] = [str(count["drafts"]), f"{length:.2f}", spread]
        row.append(_bar(length / longest, 12, style))
        if fastest:
            row += [_speed(count), _bar((count["tokens_per_second"] or 0) / fastest, 12, style)]
        else:
            row.append(f"{count['break_even_cost']:.2f} plain steps a step")
        rows.append(row)
    pace = ("speed", "") if fastest else ("pays below",)
    yield Table(("drafts", "length", "95%", "", *pace), rows)
    if any(count["step_seconds"] and not count["timed"] for count in counts):
        yield Paragraph("~ the cost of this count lies on the line through the timed ones", "dim")
    kinds = [f"{kind} {count}" for kind, count in report["recommended_by_kind"].items()]
    yield FactList(
        {
            "Requests at once": str(load) if len(report.get("loads") or ()) > 1 else None,
            "Recommended": {None: None, 0: "do not speculate"}.get(best, f"{best} drafts"),
            "By kind of prompt": ", ".join(kinds) if len(kinds) > 1 else None,
        }
    )


def _loads(report: Json) -> Iterator[Block]:
    loads = report.get("loads") or ()
    rows = [
        (
            str(load["concurrency"]),
            {None: "cannot tell", 0: "none"}.get(load["best_drafts"], str(load["best_drafts"])),
            str(load["fastest_drafts"] or "-"),
            *(_estimate(load[key]) or "-" for key in ("acceptance_length", "break_even_length")),
            f"{load['speedup']:.2f}x" if load["speedup"] else "-",
        )
        for load in loads
    ]
    steps = [
        (str(each["concurrency"]), str(each["drafts"]), f"{each['step_seconds'] * 1000:.1f} ms")
        for each in report.get("timings") or ()
    ]
    if any(load["fastest_drafts"] for load in loads):
        headings = "drafts to serve", "fastest count", "its length", "break-even length", "speed"
        yield Table(("requests", *headings), rows)
    elif steps:
        yield Table(("requests", "drafts", "a step"), steps)


def _speed(count: Json) -> str:
    if count["tokens_per_second"] is None:
        return "-"
    ratio = f", {count['speedup']:.2f}x" if count["speedup"] else ""
    return f"{'' if count['timed'] else '~'}{count['tokens_per_second']:.1f} tokens/s{ratio}"


def _memory(report: Json) -> Iterator[Block]:
    if not (memory := report.get("memory")):
        return
    state, lost = memory["state_bytes_per_draft"], memory["target_tokens_lost"]
    padding = memory.get("padding_bytes") or 0
    displaced = f"{lost:,} tokens of" if lost else "cannot tell how much of"
    yield FactList(
        {
            "In all": f"{in_bytes(memory['total_bytes'])}, at --tp {memory['tensor_parallel']}",
            "Weights": in_bytes(memory["weights_bytes"]),
            "Cache": f"{in_bytes(memory['cache_bytes'])} for a request of "
            f"{memory['context']:,} tokens",
            "Target's states": state
            and f"{in_bytes(state)} for each of {memory['drafts']} drafts, for a request",
            "Padding": f"{in_bytes(padding)}, as {memory['laid_out_as']} lays out its cache"
            if padding > 0
            else None,
            "In place of": f"{displaced} the target's cache",
        }
    )
