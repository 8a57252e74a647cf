"""--context: the ladder's prompts, and what smoke, compare, trace and probe make of it."""

import json
import random
import re
import shlex
import shutil
from dataclasses import replace
from itertools import groupby, pairwise

import pytest
import torch

from dflash_forge.core.findings import ForgeError
from dflash_forge.engines.server import Counts
from dflash_forge.measure.ladder import ladder
from dflash_forge.measure.prompts import BUILT_IN_PROMPTS, Prompt, WrittenReply
from dflash_forge.measure.score import Score
from dflash_forge.measure.trace import Trace
from dflash_forge.rules.context import long_context
from tests.support.cli import forge
from tests.support.engine_servers import CHAT, LlamaCpp, Vllm, finding, run_probe
from tests.support.reciting import reciting_target, save_reciting_target, trained_drafter
from tests.support.targets import save_config, save_drafter

FALLS = "acceptance-falls-with-context"
TEMPLATE = "{% for m in messages[:-1] %}{{ m.content }}{% endfor %}{{ messages[-1].content[:24] }}"


def words(prompt):
    return sum(len(text.split()) for text in prompt.texts)


def rungs_of(made):
    return {rung: list(each) for rung, each in groupby(made.prompts, lambda x: x.rung)}


@pytest.mark.parametrize("context", [400, 5000, 130_000])
def test_each_rung_has_the_same_questions_after_more_of_one_background(context):
    made = ladder(BUILT_IN_PROMPTS, context, 48, words, questions=8)
    alone, *rungs = rungs_of(made).values()
    assert [x.messages for x in alone] == [x.messages for x in BUILT_IN_PROMPTS]
    assert 0.95 * (context - 48) <= max(map(words, rungs[-1])) == rungs[-1][0].rung <= context - 48
    for rung in rungs:
        assert [x.messages[2:] for x in rung] == [x.messages for x in alone]
        assert len({x.texts[0] for x in rung}) == 1
    assert all(high[0].texts[0].startswith(low[0].texts[0]) for low, high in pairwise(rungs))
    paragraphs = rungs[-1][0].texts[0].split("\n\n")[:-1]
    assert len(set(paragraphs)) == len(paragraphs) and not made.findings


def test_the_users_text_comes_first_and_holds_no_answer_to_a_question():
    document = "\n\n".join(f"Clause {n} of the lease says this and that." for n in range(100))
    asked = replace(Prompt.from_text("Name a bird."), reply=WrittenReply("A wren."), conversation=0)
    later = replace(Prompt.from_text(f"A wren. {'Why? ' * 900}"), conversation=0)
    prompts = asked, later, Prompt.from_text(document)
    made = ladder(prompts, 4000, 48, words)
    last = [*rungs_of(made).values()][-1]
    assert last[0].texts[-1] == "Name a bird." and len(last) == 16
    assert last[0].texts[0].startswith(document) and "wren" not in last[0].texts[0]
    assert [each.code for each in made.findings] == ["context-filled"]
    assert not ladder(prompts, 800, 48, words).findings


def test_a_refused_question_is_left_out_and_a_refused_length_ends_the_ladder():
    def count(prompt):
        if words(prompt) > 1500 or prompt.tools:
            raise ForgeError("server-error", "Too long.", "")
        return words(prompt)

    made = ladder([replace(BUILT_IN_PROMPTS[0], tools=({},))], 8000, 48, count)
    assert 950 < max(rungs_of(made)) <= 1000
    assert made.findings[0].code == "context-unmeasured" and "Too long" in made.findings[0].message
    assert not any(each.tools for each in made.prompts)


def counting(engine, chance, card=(), **options):
    """A server that accepts each draft by `chance(tokens of context)`. Questions differ in ease."""

    class Server(engine):
        def answer(self, path, body):
            if path != CHAT:
                page = super().answer(path, body)
                if path == "/v1/models":
                    page["data"][0].update(card)
                return page
            tokens = sum(len(each["content"].split()) for each in body["messages"])
            ease = random.Random(body["messages"][-1]["content"]).uniform(-0.15, 0.1)
            rng, rate = random.Random(f"{tokens} {self.seed}"), chance(tokens) + ease
            runs = ([rng.random() < rate for _ in range(7)] + [False] for _ in range(16))
            self.accepted = tuple(each.index(False) for each in runs)
            reply = super().answer(path, body)
            reply["usage"]["prompt_tokens"] = tokens
            return reply

    return Server(**{"seed": 0} | options)


@pytest.mark.parametrize("engine", [Vllm, LlamaCpp])
def test_probe_names_the_fall_and_keeps_its_verdict(engine):
    outcome = run_probe(counting(engine, lambda n: 0.8 if n < 1500 else 0.5), "--context", 4096)
    plain = run_probe(counting(engine, lambda n: 0.8))
    for key in ("verdict", "acceptance_length", "steps"):
        assert outcome.json[key] == plain.json[key]
    found = outcome.json["long_context"]
    assert 1900 < found["falls_from"] <= 2048 and found["window_outcome"] == "cannot tell"
    assert re.search(
        "dflash-forge smoke .* --server .* --context 4096", finding(outcome, FALLS)["fix"]
    )


@pytest.mark.parametrize("seed", range(2))
def test_probe_finds_no_fall_where_there_is_none(seed):
    outcome = run_probe(counting(Vllm, lambda n: 0.75, seed=seed), "--context", 1024)
    assert len(outcome.json["long_context"]["rungs"]) == 4 and FALLS not in outcome.codes


def test_only_the_ladder_lets_llama_cpp_use_its_prefix_cache():
    server = counting(LlamaCpp, lambda n: 0.8)
    run_probe(server, "--context", 400)
    assert server.bodies[0]["cache_prompt"] is False and "cache_prompt" not in server.bodies[-1]


@pytest.mark.parametrize(
    ("engine", "card"), [(Vllm, {"max_model_len": 2048}), (LlamaCpp, {"meta": {"n_ctx": 2048}})]
)
def test_a_context_past_the_servers_is_refused_before_any_prompt(engine, card):
    server = counting(engine, lambda n: 0.8, card)
    outcome = run_probe(server, "--context", 4096)
    assert outcome.status == 2 and "2,048" in finding(outcome, "option-invalid")["message"]
    assert not server.bodies


def test_a_server_that_cannot_be_filled_gives_no_figure_for_long_context():
    outcome = run_probe(Vllm(), "--context", 4096)  # it counts nine tokens in any prompt
    assert "context-unmeasured" in outcome.codes and FALLS not in outcome.codes


@pytest.fixture(scope="module")
def short_trained(tmp_path_factory):
    """A drafter that has seen 128 tokens at most, and a trace of 1,200."""
    root = tmp_path_factory.mktemp("context")
    target = save_reciting_target(root / "target")
    (target / "chat_template.jinja").write_text(TEMPLATE)
    config = json.loads((target / "config.json").read_text())
    (target / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 1200}))
    drafter = trained_drafter()
    save_drafter(drafter, root / "drafter")
    window = {"layer_types": ("sliding_attention",), "sliding_window": 64, "is_causal": False}
    save_config(drafter.config, root / "window.json", **window)
    where = "-t", target, "--device", "cpu", "--json"
    assert forge("trace", *where, "-o", root / "trace", "--context", 1200).status == 0
    return root, where


@pytest.mark.slow
def test_a_trace_holds_the_background_once_and_gives_each_texts_own_states(short_trained):
    trace, (model, _) = Trace.open(short_trained[0] / "trace"), reciting_target()
    assert trace.stored["hidden.1"].shape[0] < trace.texts.capacity / 3
    for index, text in enumerate(trace.texts):
        states = model(torch.tensor([text.tokens[:-1]]), output_hidden_states=True).hidden_states
        torch.testing.assert_close(trace.hidden(index, 1), states[2][0], atol=1e-3, rtol=1e-4)


@pytest.mark.slow
def test_smoke_names_the_fall_and_its_command_gives_the_window(short_trained, tmp_path):
    root, where = short_trained
    drafter = tmp_path / "drafter"
    shutil.copytree(root / "drafter", drafter)
    outcome, plain = (forge("smoke", drafter, *where, *x) for x in (("--context", 1200), ()))
    for key in ("verdict", "acceptance_length", "rivals"):
        assert outcome.json[key] == plain.json[key]
    found = outcome.json["long_context"]
    assert found["falls_from"] and found["window_outcome"] == "helps" and FALLS in outcome.codes
    helps = finding(outcome, "window-helps")
    size = int(re.search("--speculative-draft-window-size ([0-9]+)", helps["fix"])[1])
    assert forge(*shlex.split(helps["fix"].split("`")[1])[1:]).status == 0
    mended = forge("smoke", drafter, *where, "--trace", root / "trace").json["long_context"]
    promised = next(x["acceptance_length"] for x in found["windows"] if x["tokens"] == size)
    assert mended["rungs"][-1]["acceptance_length"] == promised


@pytest.mark.slow
def test_only_the_drafter_that_falls_has_a_finding(short_trained):
    root, where = short_trained
    both = root / "drafter", root / "window.json"
    outcome = forge("compare", *both, *where, "--trace", root / "trace")
    named = [x["message"] for x in outcome.json["findings"] if x["code"] in (FALLS, "window-helps")]
    assert len(named) == 2 and all(each.startswith(f"{both[0]}:") for each in named)
    assert outcome.json["settings"]["prompts"] == len(BUILT_IN_PROMPTS)


@pytest.mark.slow
@pytest.mark.parametrize(("version", "is_advised"), [("0.36.0", True), ("0.21.0", False)])
def test_no_window_is_advised_to_a_release_that_ignores_it(short_trained, version, is_advised):
    root, where = short_trained
    options = "--trace", root / "trace", "--engine", f"vllm@{version}"
    fix = finding(forge("smoke", root / "drafter", *where, *options), "window-helps")["fix"]
    assert ("infer-config" in fix) == is_advised and "SGLang" not in fix


@pytest.mark.slow
def test_a_log_gives_the_questions_and_the_target_answers_them(short_trained, tmp_path):
    root, where = short_trained
    turns = {"role": "user", "content": "Say something."}, {"role": "assistant", "content": "Well."}
    (log := tmp_path / "log.jsonl").write_text(json.dumps({"messages": turns}))
    outcome = forge("smoke", root / "drafter", *where, "--text", log, "--context", 400)
    assert [x["steps"] > 8 for x in outcome.json["long_context"]["rungs"]] == [True, True]
    assert len(outcome.json["prompts"]) == 1 and "context-filled" in outcome.codes
    assert forge("smoke", root / "drafter", *where, "--context", 1201).status == 2


def test_a_fall_shows_though_the_hard_questions_had_nothing_to_lose():
    """The drafts that SmolLM2-135M accepted of a drafter trained on short text, of 47 tokens."""
    accepted = {
        0: (39, 11, 5, 37, 6, 13, 40, 13),
        248: (25, 10, 10, 30, 7, 14, 34, 8),
        512: (20, 7, 8, 21, 3, 11, 21, 7),
        1002: (14, 8, 7, 18, 0, 12, 15, 4),
    }
    scores = [Score.of_counts(*(Counts(47 - n, n, 0) for n in x)) for x in accepted.values()]
    keyed = [Score(tuple(replace(x, key=(q,)) for q, x in enumerate(s.prompts))) for s in scores]
    assert long_context(dict(zip(accepted, keyed, strict=True)), "").falls_from == 512
    assert long_context(dict(zip(accepted, keyed[::-1], strict=True)), "").falls_from is None


@pytest.mark.parametrize(("late", "status"), [(0.8, 0), (0.5, 1)])
def test_the_minimum_holds_for_the_longest_context_too(late, status):
    server = counting(Vllm, lambda n: 0.8 if n < 700 else late)
    outcome = run_probe(server, "--context", 1024, "--min-acceptance", 2.8)
    assert (outcome.status, "acceptance-too-low" in outcome.codes) == (status, bool(status))
