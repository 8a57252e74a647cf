import math
import re
from dataclasses import replace

import pytest

from dflash_forge.core.findings import has_error
from dflash_forge.engines.server import Counts
from dflash_forge.measure.score import PromptScore, Score
from dflash_forge.rules.gates import Gates
from dflash_forge.rules.replies import degenerate_replies, slow_parts
from tests.support.cli import refused
from tests.support.scores import drawn, scored, traffic

FOURS = scored([[4] * 12] * 8)
LOOPS = Score(tuple(replace(each, is_degenerate=True) for each in FOURS.prompts))


def said(findings):
    return [f"{each.severity} {each.code}" for each in findings]


def on_loss(gates, new, old):
    return list(gates.on_loss("new", "old", new.against(old)))


@pytest.mark.parametrize(
    "options",
    [{"min_acceptance": x} for x in (0.8, math.nan, math.inf)]
    + [{"max_loss": x} for x in (-1, 100, math.nan)],
)
def test_unusable_limits_are_refused(options):
    with refused("option-invalid"):
        Gates(**options)


@pytest.mark.parametrize("gates", [Gates(fail_on_loss=True), Gates(max_loss=0)])
def test_a_gate_on_loss_needs_two_sides_with_a_figure(gates):
    with refused("option-invalid"):
        gates.require_other_side(False)
    assert said(gates.on_loss("new", "old", None)) == ["error gate-undecided"]
    for void in (Score(), LOOPS):
        assert said(on_loss(gates, void, FOURS)) == ["error gate-undecided"]
        assert said(on_loss(gates, FOURS, void)) == ["error gate-undecided"]


def test_the_minimum():
    assert said(Gates(4).on_length("new", FOURS)) == []
    assert said(Gates(4.1).on_length("new", FOURS)) == ["error acceptance-too-low"]
    for void in (Score(), LOOPS):
        assert said(Gates(1).on_length("new", void)) == ["error gate-undecided"]
        assert said(Gates().on_length("new", void)) == on_loss(Gates(), void, FOURS) == []
    assert [Gates(least).length_is_open(FOURS) for least in (None, 1, 4, 7.5)] == [0, 0, 1, 0]


@pytest.mark.parametrize(
    ("steps", "prompts", "on_any_loss", "within_ten"),
    [
        ([4] * 12, 8, [], []),
        ([6] * 8, 8, [], []),
        ([4] * 11 + [2, 2], 32, ["error loses-to-first"], []),
        ([3] * 16, 8, ["error loses-to-first"], ["error loses-to-first"]),
        ([3] * 16, 2, ["error gate-undecided"], ["error gate-undecided"]),
        ([3] * 16, 1, ["error gate-undecided"], ["error gate-undecided"]),
        ([4] * 12, 2, ["warning gate-undecided"], ["error gate-undecided"]),
    ],
)
def test_what_passes_against_a_length_of_four(steps, prompts, on_any_loss, within_ten):
    new, old = scored([steps] * prompts), scored([[4] * 12] * prompts)
    assert said(on_loss(Gates(fail_on_loss=True), new, old)) == on_any_loss
    assert said(on_loss(Gates(max_loss=10), new, old)) == within_ten


def passes(gates, old, new, looks):
    for size in looks:
        gap = Score(new.prompts[:size]).against(Score(old.prompts[:size]))
        if not gates.loss_is_open(gap):
            break
    return not has_error(gates.on_loss("new", "old", gap))


@pytest.mark.parametrize("looks", [(3,), (8,), (32,), (8, 32, 128)])
@pytest.mark.parametrize(("mix", "forgets"), [("mixed", 0.13), ("a few hard", 0.083)])
def test_a_loss_of_15_seldom_passes_a_limit_of_10(mix, forgets, looks):
    old, new = traffic(mix, 0, forgets)
    assert 0.84 < new.length / old.length < 0.86
    samples = drawn(looks[-1], 200, old, new)
    assert sum(passes(Gates(max_loss=10), *sides, looks) for sides in samples) <= 10


def test_as_many_prompts_as_it_asks_for_often_decide():
    gates, (old, new) = Gates(max_loss=10), traffic("mixed", 0, 0.05)
    found = (on_loss(gates, b, a) for a, b in drawn(8, 200, old, new))
    asked = [re.search(r"about (\d+) more", each.fix) for findings in found for each in findings]
    counts = sorted(int(each[1]) for each in filter(None, asked))
    size = 8 + counts[len(counts) // 2]
    assert 40 < sum(not on_loss(gates, b, a) for a, b in drawn(size, 100, old, new)) < 95


def test_degenerate_replies_are_a_finding():
    assert said(degenerate_replies(FOURS)) == []
    (found,) = degenerate_replies(FOURS + Score(LOOPS.prompts[:2]))
    assert "2 of 10" in found.message and "prompt 9, 10" in found.message


def by_context(counts, each):
    """As a server gives them: no single steps. `counts` are steps for 60 tokens."""
    prompts = (
        PromptScore(Counts(steps, 60 - steps, 7 * steps), prompt_length=start)
        for start, steps in zip((40, 700, 3000), counts, strict=True)
    )
    return Score(tuple(prompts) * each)


@pytest.mark.parametrize("each", [1, 3, 8])
def test_a_fall_with_context_is_a_finding(each):
    code = "acceptance-falls-with-context"
    assert said(slow_parts(by_context((12, 33, 58), each))) == [f"error {code}"]
    partial = said(slow_parts(by_context((12, 12, 33), each)))
    assert partial == ([f"warning {code}"] if each > 1 else [])
    assert said(slow_parts(by_context((12, 14, 15), each))) == []
    assert said(slow_parts(by_context((58, 33, 12), each))) == []


def test_a_fall_within_long_replies_is_a_finding():
    assert said(slow_parts(scored([[5] * 50 + [2] * 130 + [1] * 300])))
    halved = [[n] * (255 // n) + [n // 2] * (240 // n) for n in (2, 4, 6, 8)] * 2
    assert said(slow_parts(scored(halved)))


@pytest.mark.parametrize("later", [30, 300])
def test_an_easy_opening_is_no_fall(later):
    assert said(slow_parts(scored([[6] * 4 + [2] * later] * 32, [232] * 32))) == []


def test_prompts_that_differ_as_usual_seldom_look_like_a_fall():
    starts, alarms = (30, 30, 30, 230, 240, 300, 600, 1500), 0
    for (sample,) in drawn(8, 300, *traffic("mixed", 0)):
        alarms += any(slow_parts(scored(sample.lengths, starts)))
    assert alarms <= 15
