"""Each measuring command says where it is slow, and a page keeps the user's values to itself."""

import json
import shutil

import pytest

from dflash_forge import markdown_report
from tests.support.cli import forge
from tests.support.engine_servers import CHAT, Sglang

TENANT = 'Maison "[b]Dupont"'


class Picky(Sglang):
    """Slow on a question that says so. It answers in the question's words."""

    def answer(self, path, body):
        if path == CHAT:
            self.text = body["messages"][-1]["content"]
            self.accepted = (0, 1, 0, 0) * 8 if "slow" in self.text else (3, 5) * 8
        return super().answer(path, body)


def probed(tmp_path, slow, *flags, **fields):
    rows = [{"prompt": f"Question {n}", "tenant": "acme"} for n in range(16)]
    rows += [{"prompt": f"{slow} {n}", "tenant": "acme", **fields} for n in range(4)]
    (path := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with Picky() as server:
        return forge("probe", server.url, "--prompts", path, "--by", "tenant", *flags)


def parts(report, by):
    return {each["name"]: each["steps"] for each in report["breakdown"] if each["by"] == by}


@pytest.mark.parametrize(
    ("slow", "fields", "by", "name"),
    [
        ("slow 这是一个关于天气和四季变化的问题", {}, "script", "Han"),
        ("slow", {"temperature": 0.7}, "temperature", "0.7"),
        ("slow", {"tenant": "initech"}, "group", "initech"),
    ],
)
def test_a_healthy_server_has_its_slow_part_named(tmp_path, slow, fields, by, name):
    outcome = probed(tmp_path, slow, "--json", **fields)
    (found,) = (each for each in outcome.json["findings"] if each["code"] == "slow-part")
    assert (outcome.status, outcome.json["verdict"], found["severity"]) == (0, "healthy", "warning")
    assert name in found["message"] and parts(outcome.json, by)[name] == 4 * 32


def test_a_page_names_a_group_only_with_the_prompts(tmp_path):
    report = probed(tmp_path, "slow", "--json", tenant=TENANT).json
    page = markdown_report("probe", report)
    assert "healthy, but slow" in page and "script" not in page
    assert not any(value in page for value in ("Dupont", "acme"))
    assert markdown_report("probe", report, include_prompts=True).count("Dupont") == 2
    (path := tmp_path / "probe.json").write_text(json.dumps(report))
    diagnosis = forge("doctor", path, "--json").json
    assert diagnosis["cause"]["code"] == "slow-part"
    assert "Dupont" not in markdown_report("doctor", diagnosis)


def test_smoke_compare_and_tune_split_a_trace_alike(run):
    (ranked,) = forge("compare", run.late, *run.traced, "--json").json["ranking"]
    tuned = forge("tune", run.late, *run.traced, "--json").json
    assert ranked["breakdown"] == tuned["breakdown"] == run.smoke["breakdown"]
    assert parts(ranked, "phase") == {"answer": run.smoke["steps"]}


def test_a_trace_is_still_replayed_without_a_tokenizer(run, tmp_path):
    bare = shutil.copytree(run.target, tmp_path / "bare", ignore=shutil.ignore_patterns("token*"))
    outcome = forge("compare", run.late, "-t", bare, "--device", "cpu", *run.trace, "--json")
    (ranked,) = outcome.json["ranking"]
    assert (parts(ranked, "phase"), parts(ranked, "temperature")) == ({}, {"0": run.smoke["steps"]})
