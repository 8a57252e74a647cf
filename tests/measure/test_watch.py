"""--watch: which reads of a server's counters may be subtracted."""

from itertools import cycle

import pytest

from dflash_forge.engines import client
from tests.support.engine_servers import (
    ENGINES,
    LENGTH,
    LlamaCpp,
    Sglang,
    Vllm,
    run_probe,
    warned,
    with_traffic,
)

DEAD = (0,) * 20


def watch(server, *options):
    return run_probe(server, "--watch", 0.01, *options)


@pytest.mark.parametrize("name", ENGINES)
def test_watching_counts_the_traffic_and_sends_nothing(name):
    report = watch(server := with_traffic(ENGINES[name]())).json
    assert (report["acceptance_length"], report["steps"], server.bodies) == (LENGTH, 64, [])
    assert (report["verdict"], report["acceptance_rate"]) == ("healthy", 18 / 56)


def test_watching_says_why_there_is_no_figure():
    codes = [watch(server).codes for server in (Vllm(), LlamaCpp(metrics=False))]
    assert codes == [["no-traffic"], ["no-counters"]]


@pytest.mark.parametrize(
    ("accepted", "verdict"), [((3,) * 999, "inconclusive"), (DEAD * 5, "broken")]
)
def test_one_burst_of_traffic_can_condemn_but_not_clear(accepted, verdict):
    assert watch(with_traffic(Vllm(accepted), requests=1)).json["verdict"] == verdict


def test_one_long_reply_is_one_observation():
    class Unfinished(Vllm):
        def count(self, accepted):
            super().count(accepted)
            self.totals["requests"] = 0

    report = watch(with_traffic(Unfinished())).json
    assert (report["acceptance_length"], report["acceptance_interval"]) == (LENGTH, [1, 8])


def restarting(server, started):
    def restart():
        server.totals.clear()
        server.count([7] * 1000)  # past all of the old totals
        server.started, server.accepted = started, DEAD

    return with_traffic(server, requests=16, before_10=restart)


@pytest.mark.parametrize("name", ENGINES)
def test_a_restart_is_seen_though_the_counters_have_passed_their_old_values(name):
    outcome = watch(restarting(ENGINES[name](), 1.8e9), "--min-acceptance", 1.2)
    report = outcome.json
    assert (report["steps"], report["verdict"]) == (64 + 7 * 20, "broken")
    assert report["acceptance_length"] == 1 + 8 * 18 / report["steps"]
    assert {"counters-reset", "acceptance-too-low"} <= set(outcome.codes)


def test_unmarked_counters_are_not_subtracted_across_an_outage():
    server = restarting(Sglang(started=None), None)
    traffic = server.override
    server.override = lambda h: (traffic(h), server.requests.count("/metrics") == 10)[1]
    report = watch(server).json
    assert report["acceptance_length"] == 1 + 8 * 18 / (64 + 6 * 20)


def balanced(*replicas):
    turns = cycle(replicas)

    def next_replica(handler):
        if handler.path == "/metrics":
            (replica := next(turns)).count(replica.accepted)
            return handler.send(200, replica.answer("/metrics", None), **replica.headers())
        return False

    replicas[-1].count([7] * 1000)
    return type(replicas[0])(override=next_replica)


@pytest.mark.parametrize("engine", ENGINES.values())
def test_each_replica_is_subtracted_from_itself_alone(engine):
    outcome = watch(balanced(engine(), engine(started=1.8e9)))
    assert (outcome.json["acceptance_length"], warned(outcome)) == (LENGTH, ["counters-reset"])


def test_a_good_replica_does_not_hide_a_dead_one():
    outcome = watch(balanced(Vllm((7,) * 99), Vllm(DEAD, started=1.8e9)))
    assert (outcome.json["verdict"], outcome.status) == ("broken", 1)


@pytest.mark.parametrize("started", [None, 1.7e9])
def test_replicas_that_cannot_be_told_apart_give_no_figure(started):
    outcome = watch(balanced(Vllm(started=started), Vllm(started=started)))
    assert (outcome.json["acceptance_length"], outcome.codes) == (None, ["counters-reset"])


@pytest.mark.parametrize(
    ("failing", "verdict", "codes"),
    [(range(3, 4), "healthy", []), (range(12, 99), "inconclusive", ["watch-cut-short"])],
)
def test_reads_that_fail_do_not_cost_what_was_counted(monkeypatch, failing, verdict, codes):
    monkeypatch.setattr(client, "RETRY_PAUSES", ())
    server = with_traffic(Vllm())
    traffic = server.override
    server.override = lambda h: (
        traffic(h) or (server.requests.count("/metrics") in failing and h.send(503, "Busy"))
    )
    outcome = watch(server)
    assert (outcome.json["steps"], outcome.json["verdict"], warned(outcome)) == (64, verdict, codes)


@pytest.mark.parametrize("repeats", [1, 2500])
def test_rounded_counters_count_only_where_the_traffic_dwarfs_the_rounding(repeats):
    server = LlamaCpp((0, 1, 3, 7, 0, 2, 5, 0) * repeats)
    server.totals.update(tokens=87_654_321, steps=12_345_678, drafted=86_419_746)
    outcome = watch(with_traffic(server))
    length = pytest.approx(LENGTH, rel=0.001) if repeats > 1 else None
    assert outcome.json["acceptance_length"] == length
    assert ("counters-rounded" in warned(outcome)) == (repeats == 1)
    assert "counters-rounded" in outcome.codes


class Gateway(Vllm):
    """Its page holds two models' counters."""

    cards = ({"id": "good"}, {"id": "dead"})

    def answer(self, path, body):
        if path == "/v1/models":
            return {"data": [card | {"owned_by": "vllm"} for card in self.cards]}
        return super().answer(path, body)

    def metric_lines(self):
        for each in self.models:
            each.count(each.accepted)
            yield from each.metric_lines()


@pytest.mark.parametrize(
    ("options", "length", "codes"),
    [
        (("--model", "dead"), 1, ["verdict-broken"]),
        (("--model", "good"), LENGTH, []),
        ((), LENGTH, ["other-models"]),
        (("--model", "typo"), None, ["no-counters"]),
    ],
)
def test_only_one_models_counters_are_watched(options, length, codes):
    outcome = watch(Gateway(models=[Vllm(model="good"), Vllm(DEAD, model="dead")]), *options)
    assert (outcome.json.get("acceptance_length"), warned(outcome)) == (length, codes)


@pytest.mark.parametrize(("link", "status"), [("root", 0), ("parent", 0), ("unrelated", 2)])
def test_a_lone_name_on_the_page_serves_for_an_alias_or_an_adapter_alone(link, status):
    cards = ({"id": "base", "root": "base"}, {"id": "mine", link: "base"})
    server = Gateway(models=[Vllm(model="base")], cards=cards)
    assert watch(server, "--model", "mine").status == status
