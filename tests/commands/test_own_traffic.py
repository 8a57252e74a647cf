"""Rows that state how they are sampled, logs that were, and rows that a server refuses."""

import pytest
import torch

import dflash_forge
from dflash_forge.core.sampling import Sampling
from dflash_forge.measure.trace import Trace
from tests.support.engine_servers import Vllm, run_probe
from tests.support.traces import NEW, PROMPTS, Serving

WARM = 0.7


def asking(prompt, **settings):
    return {"messages": [{"role": "user", "content": prompt}], **settings}


def codes(report):
    return {each.code for each in report.findings}


@pytest.fixture(scope="module")
def sampled(pair):
    """Conversations whose replies transformers' own sampler drew from the target."""
    torch.manual_seed(0)
    how = {"do_sample": True, "temperature": WARM, "top_k": 0, "num_return_sequences": 3}
    rows = []
    for prompt, ids in zip(PROMPTS, pair.ids, strict=True):
        drawn = pair.model.generate(
            torch.tensor([ids]), max_new_tokens=NEW, suppress_tokens=[95, pair.stop], **how
        )
        for tokens in drawn.tolist():
            reply = {"role": "assistant", "content": pair.decode(tokens[len(ids) :])}
            rows.append({"messages": [*asking(prompt)["messages"], reply]})
    return rows


def as_a_request_log(row):
    *asked, reply = row["messages"]
    return {"request": {"messages": asked}, "response": {"choices": [{"message": reply}]}}


@pytest.mark.parametrize(
    ("logged", "options"),
    [
        (lambda row: row | {"temperature": WARM}, {}),
        (lambda row: row, {"temperature": WARM}),
        (as_a_request_log, {}),
    ],
)
def test_a_sampled_log_is_the_targets_own_also_in_its_trace(
    pair, sampled, logged, options, tmp_path
):
    text, trace = list(map(logged, sampled)), tmp_path / "trace"
    report = dflash_forge.trace(pair.target, trace, text=text, **options)
    assert report.own_share < 0.9
    for each in (report, dflash_forge.compare([pair.drafter], pair.target, trace=trace)):
        assert codes(each) & {"sampled", "text-foreign"} == {"sampled"}


def test_a_sampled_log_that_says_nothing_is_not_taken_on_trust(pair, sampled, tmp_path):
    assert "text-foreign" in codes(dflash_forge.trace(pair.target, tmp_path / "t", text=sampled))


def test_a_stated_temperature_does_not_excuse_another_models_text(pair):
    reply = {"role": "assistant", "content": "Not mine, and none of it would be. " * 3}
    rows = [asking(prompt, temperature=0.2) for prompt in PROMPTS]  # this target is nearly flat
    text = [row | {"messages": [*row["messages"], reply]} for row in rows]
    report = dflash_forge.smoke(pair.drafter, pair.target, text=text)
    assert (report.verdict, "text-foreign" in codes(report)) == ("inconclusive", True)


MIXED = [asking(PROMPTS[0]), asking(PROMPTS[1], temperature=5.0, top_k=50, min_p=0.01)]


def test_each_row_is_decoded_as_it_says_live(pair):
    report = dflash_forge.smoke(pair.drafter, pair.target, prompts=MIXED, max_new_tokens=NEW)
    are_greedy = [
        each.text == live["text"]
        for each, live in zip(report.prompts, pair.live["prompts"], strict=False)
    ]
    assert (are_greedy, report.lossless) == ([True, False], True)


@pytest.mark.parametrize(("temperature", "are_greedy"), [(None, [True, False]), (0, [True, True])])
def test_each_row_is_traced_as_it_says_unless_the_option_is_given(
    pair, temperature, are_greedy, tmp_path
):
    options = {"prompts": MIXED, "max_new_tokens": NEW, "temperature": temperature}
    dflash_forge.trace(pair.target, tmp_path / "trace", **options)
    texts = Trace.open(tmp_path / "trace").texts
    assert [x.reply == reply for x, reply in zip(texts, pair.replies, strict=False)] == are_greedy
    stated = None if are_greedy[1] else Sampling(5.0, top_k=50, min_p=0.01)
    assert texts[1].prompt.sampling == stated


def test_a_server_samples_each_row_as_it_says(pair, tmp_path):
    with Serving(pair=pair, owner="vllm") as server:
        dflash_forge.trace(pair.target, tmp_path / "trace", prompts=MIXED, server=server.url)
    assert [(x["temperature"], x.get("min_p")) for x in server.bodies] == [(0, None), (5, 0.01)]


class Refusing(Serving):
    def answer(self, path, body):
        if body and body["messages"][0]["content"] in self.refused:
            return 400, {"error": {"message": "Too long."}}
        return super().answer(path, body)


def test_a_prompt_that_the_server_refuses_costs_no_other(pair):
    with Refusing(pair=pair, owner="vllm", refused=PROMPTS[1:2]) as server:
        outcome = pair.smoke(*pair.asked, "--server", server.url)
    assert "prompt-failed" in outcome.codes
    kept = [(x["label"], x["steps"]) for x in pair.live["prompts"] if x["label"] != PROMPTS[1]]
    assert [(x["label"], x["steps"]) for x in outcome.json["prompts"]] == kept


def test_a_server_that_refuses_most_prompts_stops_the_run(pair):
    with Refusing(pair=pair, owner="vllm", refused=PROMPTS[1:]) as server:
        outcome = pair.smoke(*pair.asked, "--server", server.url)
    assert (outcome.status, outcome.codes) == (2, ["server-error"])


@pytest.mark.parametrize(("on_code", "verdict"), [((3, 4, 5), "weak"), ((0,) * 9, "broken")])
def test_a_server_that_works_on_code_is_not_broken_on_other_text(on_code, verdict, tmp_path):
    class Server(Vllm):
        def answer(self, path, body):
            self.accepted = on_code if "Python" in str(body) else (0,) * 19 + (1,)
            return super().answer(path, body)

    (prompts := tmp_path / "prompts.txt").write_text("\n".join(PROMPTS))
    assert run_probe(Server(), "--prompts", prompts).json["verdict"] == verdict
