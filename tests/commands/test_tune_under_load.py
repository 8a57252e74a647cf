import json
import shlex
from dataclasses import replace

import pytest

from dflash_forge import tune
from dflash_forge.engines.client import Client
from dflash_forge.measure.score import Score
from tests.commands.test_tune import probe_into, tuned
from tests.support.cli import forge, refusal
from tests.support.engine_servers import LlamaCpp, Sglang, Vllm, finding
from tests.support.validate import TARGET, write_drafter

KEY = "num_speculative_tokens_per_batch_size"
# A step's seconds by load and draft count: drafts are free, dear past two, and dear at any count.
FREE, DEAR, LOSING = {0: 1, 1: 1, 5: 1}, {0: 2, 1: 2, 2: 2, 3: 19, 5: 19}, {0: 3, 1: 21, 5: 24}
RISING = {1: FREE, 4: FREE, 8: DEAR, 32: LOSING}


def stored(folder, seconds, **more):
    timings = [
        {"drafts": drafts, "step_seconds": step, "concurrency": load, "source": "", **more}
        for load, steps in seconds.items()
        for drafts, step in steps.items()
    ]
    report = {"format": "dflash-forge-tune", "version": 1, "timings": timings}
    (folder / "timings.json").write_text(json.dumps(report))
    return "--timings", folder / "timings.json"


def schedule_in(command):
    return json.loads(shlex.split(command)[-1]).get(KEY)


def test_each_load_has_its_own_count_break_even_and_speed(run, tmp_path):
    outcome = tuned(run, *stored(tmp_path, RISING))
    loads, lengths = outcome.json["loads"], [x["acceptance_length"] for x in outcome.json["counts"]]
    assert [(x["concurrency"], x["best_drafts"]) for x in loads] == [
        (1, 5),
        (4, 5),
        (8, 2),
        (32, 0),
    ]
    assert [x["break_even_length"] for x in loads[:3]] == [1, 1, 1]
    assert [x["break_even_length"] for x in loads[3]["counts"]] == [7, 7.25, 7.5, 7.75, 8]
    assert [x["speedup"] for x in loads[:3]] == pytest.approx([lengths[4], lengths[4], lengths[1]])
    assert "between 8 and 32" in finding(outcome, "stops-paying")["message"]
    assert "load-not-timed" not in outcome.codes
    assert "break-even" in forge("tune", run.late, *run.traced, *stored(tmp_path, RISING)).text


@pytest.mark.parametrize(
    ("engine", "has_schedule"),
    [("vllm", 1), ("vllm@0.24.0", 1), ("vllm@0.23.0", 0), ("sglang", 0), ("llama.cpp", 0)],
)
def test_the_schedule_is_written_where_the_release_has_it(
    run, tmp_path, monkeypatch, engine, has_schedule
):
    monkeypatch.chdir(tmp_path)
    outcome = tuned(run, *stored(tmp_path, RISING), "--engine", engine)
    command = outcome.json["command"]
    assert outcome.json["schedule"] == [[1, 4, 5], [5, 8, 2], [9, 32, 0]] * has_schedule
    assert schedule_in(command) == outcome.json["schedule"] if has_schedule else KEY not in command
    assert ("engine-will-ignore" in outcome.codes) == (engine == "vllm@0.24.0")
    assert (
        forge(*shlex.split(outcome.json["export_command"])[1:], "--json").json["command"] == command
    )


@pytest.mark.parametrize(
    ("seconds", "best", "drafts", "code"),
    [
        ({1: FREE, 8: FREE}, [5, 5], 5, "load-not-timed"),
        ({1: LOSING, 8: LOSING}, [0, 0], None, "do-not-speculate"),
        ({1: {0: 1, 3: 1}, 8: {0: 1, 3: 9}}, [3, 0], 3, "stops-paying"),
        ({1: {3: 1}, 8: DEAR}, [None, 2], 2, "steps-not-timed"),
        ({1: FREE, 4: {0: 1, 5: 9}, 8: DEAR}, [5, None, 2], 5, "steps-not-timed"),
        ({1: FREE, 8: {1: 9, 5: 90}}, [5, 1], 5, "steps-not-timed"),
    ],
)
def test_no_more_is_said_than_was_timed(run, tmp_path, seconds, best, drafts, code):
    outcome = tuned(run, *stored(tmp_path, seconds))
    assert [each["best_drafts"] for each in outcome.json["loads"]] == best
    command = outcome.json["command"]
    assert (command and json.loads(shlex.split(command)[-1])["num_speculative_tokens"]) == drafts
    assert code in outcome.codes and ("stops-paying" in outcome.codes) == (code == "stops-paying")


@pytest.mark.parametrize(
    ("engine", "version", "named", "release"),
    [
        ("vllm", "0.23.0", (), "vllm@0.23.0"),
        ("vllm", "0.23.0", ("--engine", "vllm"), "vllm@0.23.0"),
        ("vllm", "0.23.0", ("--engine", "vllm@0.36.0"), "vllm@0.36.0"),
        ("sglang", None, (), "sglang"),
    ],
)
def test_the_line_is_for_the_release_that_was_timed(run, tmp_path, engine, version, named, release):
    flags = stored(tmp_path, RISING, server={"engine": engine, "version": version})
    report = tuned(run, *flags, *named).json
    assert f"--for {release} " in report["export_command"]
    assert bool(report["schedule"]) == (release == "vllm@0.36.0")


def test_only_the_faults_that_remain_in_the_printed_line_are_told(drafter, tmp_path):
    flags = stored(tmp_path, {1: FREE}, server={"engine": "vllm", "version": "0.22.0"})
    for way in (flags, ("--engine", "vllm@0.22.0")):
        outcome = forge("tune", drafter, "-t", TARGET, "--memory-only", *way, "--json")
        assert "--max-num-batched-tokens" in outcome.json["command"]
        assert [x for x in outcome.codes if x.startswith("engine-")] == ["engine-sliding-ignored"]


def test_between_two_loads_the_smaller_count_is_served(run, tmp_path):
    report = tuned(run, *stored(tmp_path, {2: LOSING, 8: FREE, 32: DEAR})).json
    assert report["schedule"] == [[1, 7, 0], [8, 8, 5], [9, 32, 2]]


@pytest.mark.slow
def test_the_command_for_a_lacking_timing_takes_it(run, tmp_path):
    flags = stored(tmp_path, {1: FREE, 3: {1: 1, 5: 1}})
    advice = finding(tuned(run, *flags), "steps-not-timed")["fix"].split("`")[1]
    with Vllm(speculating=False) as server:
        saved = forge(*shlex.split(advice.replace("URL", server.url))[1:])
    (tmp_path / "plain.json").write_text(saved.stdout)
    outcome = tuned(run, *flags, "--timings", tmp_path / "plain.json")
    assert len(outcome.json["timings"]) == 6 and "steps-not-timed" not in outcome.codes


def test_looping_text_gives_no_count(run, tmp_path, monkeypatch):
    monkeypatch.setattr(Score, "is_void", True)
    report = tuned(run, *stored(tmp_path, RISING)).json
    assert (report["recommended_drafts"], report["loads"], report["schedule"]) == (None, [], [])
    assert not any(each["speedup"] for each in report["counts"])


@pytest.fixture(scope="module")
def drafter(tmp_path_factory):
    return write_drafter(tmp_path_factory.mktemp("paper"))


def timed(drafter, server, *flags):
    return forge(
        "tune", drafter, "-t", TARGET, "--server", server.url, "--time-only", *flags, "--json"
    )


@pytest.mark.parametrize("speculating", [True, False])
@pytest.mark.parametrize("engine", [Vllm, Sglang, LlamaCpp])
def test_only_the_full_and_warm_batch_is_timed(drafter, monkeypatch, engine, speculating):
    def chat(client, question, *rest, real=Client.chat, **options):
        """A step takes a second, but the first and the last reply to a prompt take ten."""
        seen.append(text := json.dumps(question.messages))
        is_timed = seen.count(text) == 2 + (text in seen[:8])
        steps = 1 + len(server.accepted) if speculating else server.tokens
        return replace(
            real(client, question, *rest, **options), seconds=steps * (10 - 9 * is_timed)
        )

    seen = []
    monkeypatch.setattr(Client, "chat", chat)
    with engine(speculating=speculating) as server:
        report = tune(drafter, TARGET, server=server.url, concurrency=[12], time_only=True)
    (timing,) = report.timings
    assert (timing.concurrency, timing.drafts, len(set(seen))) == (12, 7 * speculating, 12)
    assert timing.step_seconds == pytest.approx(1)


class Queueing(Vllm):
    def metric_lines(self):
        yield from super().metric_lines()
        yield f'vllm:num_requests_waiting{{model_name="{self.model}"}} {self.waiting}'
        yield f'vllm:num_requests_waiting_by_reason{{model_name="{self.model}"}} 9'


@pytest.mark.parametrize(("waiting", "loads"), [(0, [1, 4]), (2, [1])])
def test_a_load_that_the_server_queues_is_left_out(drafter, waiting, loads):
    with Queueing(waiting=waiting) as server:
        outcome = timed(drafter, server, "--concurrency", "4, 1")
    assert [each["concurrency"] for each in outcome.json["timings"]] == loads
    assert ("load-not-reached" in outcome.codes) == bool(waiting)


@pytest.mark.parametrize(("drafts_alone", "loads"), [(True, [1]), (False, [4])])
def test_a_server_under_a_schedule_gives_no_timing_where_it_drafts_less(
    drafter, drafts_alone, loads
):
    class Scheduled(Vllm):
        def count(self, accepted):
            if drafts_alone == (len(self.bodies) <= 8):
                return super().count(accepted)
            return self.totals.update(tokens=self.tokens)

    with Scheduled() as server:
        outcome = timed(drafter, server, "--concurrency", "1,4")
    assert [(x["concurrency"], x["drafts"]) for x in outcome.json["timings"]] == [(*loads, 7)]
    assert "drafted 0.0" in finding(outcome, "load-not-reached")["message"]


def test_a_probe_and_a_server_under_load_go_together(drafter, tmp_path):
    with Vllm() as server:
        outcome = timed(drafter, server, *probe_into(tmp_path / "a", server), "--concurrency", 2)
    assert [each["concurrency"] for each in outcome.json["timings"]] == [1, 2]


def test_the_next_server_is_asked_the_prompts_of_a_stored_timing(drafter, tmp_path):
    (tmp_path / "own.txt").write_text("\n".join(f"Question {n}?" for n in range(20)))
    with Vllm(speculating=False) as plain, Vllm() as drafting:
        first = timed(drafter, plain, "--prompts", tmp_path / "own.txt", "--concurrency", 12)
        (tmp_path / "a.json").write_text(first.stdout)
        second = timed(drafter, drafting, "--timings", tmp_path / "a.json", "--concurrency", 12)
    assert [each["drafts"] for each in second.json["timings"]] == [0, 7]
    asked = [{str(body["messages"]) for body in each.bodies} for each in (plain, drafting)]
    assert asked[0] == asked[1] and len(asked[0]) == 12
    assert second.json["command"] is None


@pytest.mark.slow
def test_the_command_for_another_count_asks_as_this_run_did(run, tmp_path):
    with Vllm() as server:
        flags = "--server", server.url, "--thinking", "--limit", 2, "--json"
        first = forge("tune", run.late, *run.live, *flags)
        second = forge(*shlex.split(finding(first, "steps-not-timed")["fix"].split("`")[1])[1:])
    (one,), (other,) = first.json["timings"], second.json["timings"]
    assert one | {"step_seconds": 0} == other | {"step_seconds": 0}


def test_prompts_that_differ_only_in_their_options_are_other_prompts(drafter, tmp_path):
    digests = []
    with Vllm() as server:
        for own in ({}, {"temperature": 1.0}, {"chat_template_kwargs": {"style": "brief"}}):
            row = {"messages": [{"role": "user", "content": "one"}], **own}
            (tmp_path / "rows.jsonl").write_text(json.dumps(row))
            (timing,) = timed(drafter, server, "--prompts", tmp_path / "rows.jsonl").json["timings"]
            digests.append(timing["prompts_digest"])
    assert len(set(digests)) == 3
    assert digests[0].startswith("8e7bc47b523413ad")  # as stored reports have it


@pytest.mark.parametrize("loads", ["0", "1,513", "1,,8", "many", "2.5", ""])
def test_a_load_is_a_small_whole_number(drafter, loads):
    flags = ("-t", TARGET, "--server", "localhost:1", "--concurrency", loads)
    assert refusal("tune", drafter, *flags)["code"] == "option-invalid"


def exporting(run, tmp_path):
    return "export", run.late, "-t", run.target, "-o", tmp_path / "out"


@pytest.mark.parametrize(
    ("engine", "schedule", "code"),
    [
        *(
            ("vllm", x, "option-invalid")
            for x in ("2-8:3", "1-8:3,8-9:1", "1-8:6", "1-8:0", "8", "")
        ),
        ("vllm@0.23.0", "1-8:3,9-16:0", "launch-flag-refused"),
        ("sglang", "1-8:3,9-16:0", "engine-cannot-express"),
    ],
)
def test_a_schedule_that_would_not_start_is_not_exported(run, tmp_path, engine, schedule, code):
    assert (
        refusal(*exporting(run, tmp_path), "--for", engine, "--schedule", schedule)["code"] == code
    )


def test_a_users_line_takes_a_schedule_and_passes_validate_and_doctor(run, tmp_path):
    flags = (
        "--command",
        shlex.join(["vllm", "serve", str(run.target), "--port", "9"]),
        "--schedule",
        "1-8:3,9-16:0",
        "--json",
    )
    line = forge(*exporting(run, tmp_path), *flags).json["command"]
    assert schedule_in(line) == [[1, 8, 3], [9, 16, 0]] and "--port 9" in line
    line = forge(*exporting(run, tmp_path), "--for", "vllm", *flags[2:], "--force").json["command"]
    steady = line.replace(f', "{KEY}": [[1, 8, 3], [9, 16, 0]]', "")
    for words in (("validate", tmp_path / "out", "--command"), ("doctor",)):
        before, after = (forge(*words, each, "--json").json["findings"] for each in (steady, line))
        assert before == after and steady != line
    old = forge(
        "validate", tmp_path / "out", "--command", line, "--engine", "vllm@0.23.0", "--json"
    )
    assert KEY in finding(old, "launch-flag-refused")["message"]
