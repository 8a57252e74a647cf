"""What a publisher says of its drafter: the card's figures, and whether it was trained thinking."""

import json
import random
import shlex
from dataclasses import replace

import pytest

from dflash_forge import validate
from dflash_forge.config.dialects import write_zlab
from dflash_forge.drafters.reference import all_references, find_reference
from dflash_forge.engines.server import Counts
from dflash_forge.measure.labels import Labels
from dflash_forge.measure.reports import ProbeSettings
from dflash_forge.measure.score import PromptScore, Score
from dflash_forge.measure.suites import SUITES, digest_of
from dflash_forge.rules.cards import against_card
from dflash_forge.rules.case import Case
from tests.support.checkpoints import shapes_of_reference, write_sparse
from tests.support.engine_servers import Vllm, run_probe

QWEN3, QWEN36 = "z-lab/Qwen3-8B-DFlash-b16", "z-lab/Qwen3.6-35B-A3B-DFlash"
PROTOCOL = ProbeSettings(max_new_tokens=2048)


def saved(folder, name=QWEN3):
    record = find_reference(name)
    write_sparse(folder / "model.safetensors", shapes_of_reference(record))
    (folder / "config.json").write_text(json.dumps(write_zlab(record.stated)))
    return folder


def cached(root, name=QWEN3):
    repo = name.partition("@")[0].replace("/", "--")
    return saved(root / f"models--{repo}" / "snapshots" / "0", name)


def score_of(lengths, kind="gsm8k", drafts=15, loops=0):
    counts = (Counts(100, round(100 * (each - 1)), 100 * drafts) for each in lengths)
    return Score(tuple(PromptScore(x, kind, is_degenerate=n < loops) for n, x in enumerate(counts)))


def around(mean, count=128, seed=0):
    rng = random.Random(seed)
    return [mean * rng.lognormvariate(-0.03, 0.25) for _ in range(count)]


def held(drafter, score, settings=PROTOCOL, target="Qwen/Qwen3-8B"):
    card, findings = against_card(Case.open(drafter, target), score, settings)
    return card, {each.code: each for each in findings}


def test_every_recorded_figure_is_one_that_can_be_compared():
    known = {*vars(PROTOCOL), "drafts", "precision", "turns"}
    cards = [(record, each) for record in all_references() for each in record.cards]
    assert cards
    for record, card in cards:
        assert record.origin == "published" and record.geometry
        assert card.settings.keys() <= known and card.lengths.keys() <= SUITES.keys()
        assert (
            1
            < min(card.lengths.values())
            <= max(card.lengths.values())
            < card.settings["drafts"] + 1
        )


@pytest.mark.parametrize(
    ("lengths", "outcome"),
    [
        (around(4.1), "worse"),
        (around(6.55), "cannot tell apart"),
        (around(9), "better"),
        ([5.0, 5.0], "cannot tell apart"),
        ([2.0], None),
    ],
)
def test_only_a_clear_shortfall_is_a_warning(tmp_path, lengths, outcome):
    card, found = held(cached(tmp_path), score_of(lengths))
    assert (card.acceptance_length, card.differs, card.unknown) == (6.55, (), ())
    assert (card.outcome, "below-card" in found) == (outcome, outcome == "worse")


@pytest.mark.parametrize("count", [4, 16, 128])
def test_a_drafter_that_is_as_good_as_its_card_is_seldom_called_worse(tmp_path, count):
    case = Case.open(cached(tmp_path), "Qwen/Qwen3-8B")
    scores = (score_of(around(6.55, count, seed)) for seed in range(40))
    assert sum(against_card(case, x, PROTOCOL)[0].outcome == "worse" for x in scores) <= 1


@pytest.mark.parametrize(
    ("setting", "asked", "scored"),
    [
        ("thinking", {"thinking": True}, {}),
        ("temperature", {"temperature": 1.0}, {}),
        ("max_new_tokens", {"max_new_tokens": 48}, {}),
        ("drafts", {}, {"drafts": 7}),
        ("prompts", {}, {"kind": "gsm8k-altered"}),
    ],
)
def test_a_setting_that_differs_is_named_and_nothing_is_concluded(tmp_path, setting, asked, scored):
    card, found = held(cached(tmp_path), score_of(around(3), **scored), replace(PROTOCOL, **asked))
    assert ([each.setting for each in card.differs], card.outcome) == ([setting], None)
    assert setting in found["card-figure"].message


def test_sampled_text_that_is_replayed_is_not_counted_as_a_card_counts(tmp_path):
    case = Case.open(cached(tmp_path, "z-lab/Qwen3.8-27B-DFlash2"), "Qwen/Qwen3.8-27B")
    asked = ProbeSettings(1.0, 0.95, 20, max_new_tokens=4096, thinking=True)
    score, asked = score_of(around(3), drafts=7), replace(asked, reasoning_effort="xhigh")
    assert against_card(case, score, asked)[0].outcome == "worse"
    assert against_card(case, score, asked, is_replayed=True)[0].outcome is None


def test_loops_neither_hide_a_shortfall_as_a_gain_nor_prove_one(tmp_path):
    drafter = cached(tmp_path)
    assert (
        held(drafter, score_of([16] * 60 + around(4, 68), loops=60))[0].outcome
        == "cannot tell apart"
    )
    assert (
        held(drafter, score_of([1] * 60 + around(6.5, 68), loops=60))[0].outcome
        == "cannot tell apart"
    )
    assert held(drafter, score_of(around(3), loops=100))[0].outcome is None


def test_a_shape_is_not_the_drafter_and_a_name_does_not_prove_it(tmp_path):
    score = score_of(around(3))
    for other in (saved(tmp_path / "mine"), saved(tmp_path / "Qwen3-8B-DFlash-b16-tuned")):
        card, found = held(other, score)
        assert card is None and "card-figure-unknown" in found
    for alike in (
        tmp_path / "Qwen3-8B-DFlash-b16",
        tmp_path / "models--me--Qwen3-8B-DFlash-b16/snapshots/0",
    ):
        card, _ = held(saved(alike), score)
        assert (card.unknown, card.outcome) == (("drafter",), None)


def test_the_revision_and_the_block_choose_the_figure(tmp_path):
    asked, target = ProbeSettings(max_new_tokens=4096, thinking=True), "Qwen/Qwen3.6-35B-A3B"
    score = score_of(around(3), drafts=7)
    card, _ = held(cached(tmp_path / "new", QWEN36), score, asked, target)
    assert (card.acceptance_length, card.outcome) == (5.404, "worse")
    assert held(cached(tmp_path / "old", f"{QWEN36}@old"), score, asked, target)[0] is None
    card, found = held(cached(tmp_path / "new", QWEN36), score, PROTOCOL, target)
    assert "--thinking --max-new-tokens 4096" in found["card-figure"].fix


@pytest.mark.parametrize(
    ("model", "differs", "unknown"),
    [
        ("Qwen/Qwen3-8B", [], []),
        ("Qwen/Qwen3-8B-AWQ", ["target"], ["precision"]),
        ("chat", [], ["target", "precision"]),
    ],
)
def test_probe_holds_the_served_target_against_the_cards(tmp_path, model, differs, unknown):
    (copy := tmp_path / "copy.json").write_text(json.dumps([{"question": x} for x in "abc"]))
    pair = ("--config", cached(tmp_path), "--target", "Qwen/Qwen3-8B")
    outcome = run_probe(Vllm(model=model, width=15), "--suite", "gsm8k", "--prompts", copy, *pair)
    card = outcome.json["card"]
    assert [each["setting"] for each in card["differs"]] == ["prompts", *differs]
    assert card["unknown"] == unknown
    assert "trained-without-thinking" in [each["code"] for each in outcome.json["findings"]]


def test_a_server_clearly_below_its_card_is_not_healthy(tmp_path, monkeypatch):
    turns = [[f"Question {number}"] for number in range(8)]
    monkeypatch.setitem(SUITES, "mbpp", replace(SUITES["mbpp"], digest=digest_of(turns)))
    (copy := tmp_path / "copy.json").write_text(json.dumps([{"turns": x} for x in turns]))
    options = "--suite", "mbpp", "--prompts", copy, "--target", "Qwen/Qwen3-8B", "--config"
    verdicts = [
        run_probe(Vllm((2, 3) * 8, 15, model="Qwen/Qwen3-8B"), *options, drafter).json["verdict"]
        for drafter in (cached(tmp_path), saved(tmp_path / "home-trained"))
    ]
    assert verdicts == ["inconclusive", "healthy"]


OFF = shlex.quote('{"enable_thinking": false}')
VLLM = """vllm serve Qwen/Qwen3-8B -sc '{"method": "dflash", "model": "DRAFTER"}'"""
SGLANG = "sglang serve --model-path Qwen/Qwen3-8B --speculative-algorithm DFLASH"
LLAMA = "llama-server -m target.gguf -md drafter.gguf --spec-type draft-dflash"


@pytest.mark.parametrize(
    ("line", "is_mentioned"),
    [
        (None, True),
        (f"{VLLM} --reasoning-parser qwen3", True),
        (f"{VLLM} --default-chat-template-kwargs {OFF.replace('false', 'true')}", True),
        (f"{VLLM} --default-chat-template-kwargs {OFF}", False),
        (f"{VLLM} --default-chat-template-kwargs.enable_thinking=false", False),
        (f"{VLLM} --chat-template ./no_thinking.jinja", False),
        (f"{SGLANG} --default-chat-template-kwargs {OFF}", False),
        (f"{LLAMA} --reasoning on --reasoning-budget 1024", True),
        (f"{LLAMA} -rea off", False),
        (f"{LLAMA} --reasoning-budget 0", False),
        (f"LLAMA_ARG_CHAT_TEMPLATE_KWARGS={OFF} {LLAMA}", False),
    ],
)
def test_validate_mentions_thinking_unless_the_line_turns_it_off(tmp_path, line, is_mentioned):
    command = line and line.replace("DRAFTER", str(tmp_path))
    report = validate(saved(tmp_path), target="Qwen/Qwen3-8B", command=command)
    assert ("trained-without-thinking" in [x.code for x in report.findings]) == is_mentioned


def test_thinking_is_a_warning_only_where_it_was_on_for_such_a_drafter(tmp_path):
    drafter, score = saved(tmp_path / "a"), score_of([3, 4], "custom")
    for thinking, severity in ((False, "info"), (True, "warning")):
        _, found = held(drafter, score, ProbeSettings(thinking=thinking))
        assert found["trained-without-thinking"].severity == severity
    by_rows = [replace(each, labels=(Labels("partly thinking"),)) for each in score.prompts]
    assert held(drafter, Score(tuple(by_rows)))[1]["trained-without-thinking"].severity == "warning"
    asked = ProbeSettings(thinking=True)
    assert held(saved(tmp_path / "b", QWEN36), score, asked, "Qwen/Qwen3.6-35B-A3B") == (None, {})
