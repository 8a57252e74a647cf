import html
import json
import re
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from dflash_forge import markdown_report
from tests.support.cli import forge

STORED = sorted(Path(__file__).parents[1].glob("release/*/files/*.json"))
RENDER = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render


def report_with(text):
    return {
        "drafter": text,
        "versions": {"torch": text},
        "acceptance_length": 2.5,
        "prompts": [{"label": text, "acceptance_length": None, "steps": 0}],
        "fields": {"mask_token_id": {"value": text, "source": "measured", "reason": text}},
        "config": {text: text},
        "findings": [{"code": "c", "severity": "info", "message": text, "fix": text}],
    }


def tags(page):
    return re.findall(r"</?\w+", RENDER(page))


@settings(max_examples=30, deadline=None)
@given(st.text("ab_*`|<>[]()!#&;~\\:-", min_size=1))
@example("</details><script>x</script> ![i](u) __b__ ``` &lt;")
def test_a_reports_text_renders_as_itself(text):
    page = markdown_report("smoke", report_with(text), include_prompts=True)
    assert tags(page) == tags(markdown_report("smoke", report_with("plain")))
    assert html.unescape(re.search("Drafter</td>\n<td>(.*)</td>", RENDER(page))[1]) == text


def test_line_breaks_and_escapes_stay_on_their_line():
    page = markdown_report("smoke", report_with("a\n```\n# b\x1b[2J"))
    assert tags(page) == tags(markdown_report("smoke", report_with("plain")))
    assert "\x1b" not in page


def test_the_config_can_be_copied_out():
    config = {"rope_theta": 1e7, "dflash_config": {"target_layer_ids": [1, 9]}}
    page = markdown_report("recover", {"config": config})
    assert json.loads(page.split("```json")[1].split("```")[0]) == config


def test_a_long_report_still_fits_a_page_with_errors_first():
    report = report_with("x")
    worst = {"code": "worst", "severity": "error", "message": "m", "fix": ""}
    long = {
        **report,
        "prompts": report["prompts"] * 500,
        "findings": [*report["findings"] * 99, worst],
    }
    page = markdown_report("smoke", long)
    assert len(page.splitlines()) < 80
    assert "## Findings\n\n- **error** worst: m\n" in page
    assert "488 more" in page


def test_recovers_changes_are_shown_with_their_cost():
    cost = {"value": 0.5, "interval": [0.25, 0.75]}
    change = {"given": {"mask_token_id": 0}, "found": {"mask_token_id": 11}, "cost": cost}
    page = markdown_report("recover", {"changes": [change], "start": {"acceptance_length": 1.25}})
    assert "| mask_token_id | 0 | 11 | 0.50 (95%: 0.25 to 0.75) |" in page
    assert "| Acceptance length before the search | 1.25 |" in page


@pytest.mark.parametrize("path", STORED, ids=lambda path: f"{path.parts[-3]}-{path.stem}")
def test_a_stored_report_gives_a_page_without_its_prompts_or_folders(path):
    page = markdown_report(path.stem, json.loads(path.read_text()))
    assert [
        word for word in ("river", "QdxUU", "/models", "planted/drafter/") if word in page
    ] == []


@pytest.mark.parametrize(
    "line", ["inspect . --tensors", "validate . -e vllm", "diff", "diff no/a/b"]
)
def test_a_header_command_or_a_refusal_gives_a_page_too(qwen36_weights, monkeypatch, line):
    monkeypatch.chdir(qwen36_weights.parent)
    forge("infer-config", qwen36_weights, "-t", "Qwen/Qwen3.6-27B")
    page = markdown_report(line.split()[0], forge(*line.split(), "--json").json)
    assert "## Findings" in page
    assert str(qwen36_weights.parent) not in page


def stored(command, **changes):
    path = Path(__file__).parents[1] / f"release/v0.2.0/files/{command}.json"
    return json.loads(path.read_text()) | changes


def test_each_draft_count_has_its_interval():
    report = stored("tune")
    page = markdown_report("tune", report)
    for count in report["counts"]:
        assert "{:.2f}-{:.2f}".format(*count["acceptance_interval"]) in page


def test_a_watched_speed_is_that_of_all_traffic():
    assert "with prefill" in markdown_report("probe", stored("probe"))
    assert "with prefill" not in markdown_report("probe", stored("probe", watched_seconds=30.0))


def test_a_trace_that_recover_may_have_written_is_not_said_to_be_replayed():
    assert "replayed" not in markdown_report("recover", stored("recover"))
