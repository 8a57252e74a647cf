import json
import random
from dataclasses import replace
from statistics import median

import pytest

from dflash_forge.engines.server import Counts
from dflash_forge.measure.degenerate import is_degenerate
from dflash_forge.measure.prompts import Prompt
from dflash_forge.measure.score import Acceptance, PromptScore, Score
from dflash_forge.measure.texts import Text
from dflash_forge.rules.verdict import judge
from tests.support.scores import TRAFFIC, drawn, scored, traffic


def simulated(rate, steps, drafts=15, seed=0):
    """Of 8 prompts, where each draft is accepted with one probability until one is not."""
    chance, lengths = random.Random(seed), []
    for _ in range(steps):
        run = next((i for i in range(drafts) if chance.random() >= rate), drafts)
        lengths.append(run + 1)
    return scored([lengths[start::8] for start in range(8)], drafts=drafts)


def test_steps_are_banded_by_their_context():
    bands = scored([[4, 2, 1], [3]], starts=[250, 1030]).by_depth
    assert [(b.start, b.below, b.steps, b.acceptance_length) for b in bands] == [
        (0, 256, 2, 3.0), (256, 512, 1, 1.0), (1024, 2048, 1, 3.0),
    ]  # fmt: skip


def test_length_and_positions_are_pooled_over_steps():
    acceptance = Acceptance.of([1, 4, 2, 1], 3)
    assert (acceptance.length, acceptance.per_position) == (2.0, (0.5, 0.25, 0.25))
    assert Acceptance.of([], 3).interval == (1.0, 4.0)


def test_the_mean_weighs_prompts_alike():
    score = scored([[6], [1, 2, 1, 2, 4], []])
    assert (score.length, score.mean_length) == (pytest.approx(16 / 6), 4.0)


@pytest.mark.parametrize("size", [8, 32])
@pytest.mark.parametrize("mix", TRAFFIC)
def test_the_interval_covers_the_length_of_all_traffic(mix, size):
    (whole,) = traffic(mix, 0)
    truth, samples = whole.length, [each for (each,) in drawn(size, 500, whole)]
    intervals = [each.interval for each in samples]
    assert sum(low <= truth <= high for low, high in intervals) >= 0.92 * 500
    needed = sorted(abs(each.length - truth) for each in samples)[475]
    assert median(high - low for low, high in intervals) / 2 < 1.5 * needed


def test_one_prompt_says_nothing_of_traffic_however_often_it_is_sent():
    long, short = scored([[3] * 500]), scored([[1] * 1500])
    assert long.interval == sum([long] * 8, Score()).interval == (1.0, 8.0)
    gap = sum([long] * 8, Score()).against(sum([short] * 8, Score()))
    assert (gap.value, gap.is_clear) == (2.0, False)
    json.dumps([gap.interval, gap.ratio_interval], allow_nan=False)


def test_one_long_reply_does_not_borrow_certainty_from_short_ones():
    low, high = scored([[3] * 500] + [[3]] * 7).interval
    assert low < 2.5 and high > 3.5


@pytest.mark.parametrize("loses", [0.01, 0.1])
def test_equally_good_drafters_are_seldom_told_apart(loses):
    samples = drawn(8, 400, *traffic("mixed", loses, loses))
    assert sum(a.against(b).is_clear for a, b in samples) / 400 < 0.07


def test_pairing_sees_a_loss_that_separate_intervals_hide():
    samples = list(drawn(8, 100, *traffic("mixed", 0, 0.06)))
    assert sum(a.against(b).outcome == "better" for a, b in samples) > 80
    assert sum(a.less(b).is_clear for a, b in samples) < 5


@pytest.mark.parametrize("size", [8, 32])
def test_the_intervals_of_a_loss_cover_it(size):
    old, new = traffic("mixed", 0, 0.13)
    gaps = [b.against(a) for a, b in drawn(size, 400, old, new)]
    value, ratio = new.length - old.length, new.length / old.length
    assert sum(low <= value <= high for low, high in (x.interval for x in gaps)) > 0.92 * 400
    assert sum(low <= ratio <= high for low, high in (x.ratio_interval for x in gaps)) > 0.92 * 400


def test_identical_steps_are_not_told_apart_and_two_prompts_prove_little():
    two, none = scored([[1, 3, 2] * 300] * 2), scored([[]])
    assert not two.against(two).is_clear and not none.against(none).is_clear
    assert two.against(two).ratio_interval[0] < 0.7


def test_prompts_are_paired_by_key_in_any_order():
    new, old = next(drawn(8, 1, *traffic("mixed", 0, 0.1)))
    keyed = [[replace(x, key=f"q{at}") for at, x in enumerate(s.prompts)] for s in (new, old)]
    extra = PromptScore(Counts(9, 60, 63), key="only in one run")
    shuffled = Score((extra, *keyed[1][::-1]))
    assert Score(tuple(keyed[0])).against(shuffled) == new.against(old)


def test_the_share_of_first_drafts():
    first = scored([[1, 4, 1, 1], [8, 1, 1, 1]] * 4).first_draft
    assert first.length == 1.25 and 1 < first.interval[0] < first.interval[1] < 2
    assert Score.of_counts(Counts(10, 4, 70), Counts(10, 30, 70)).first_draft.length == 1.7


def replying(*replies, lengths):
    texts = (Text(Prompt.from_text(f"{n}"), [0, *x], 1, 49) for n, x in enumerate(replies))
    return Score.of_steps(texts, lengths, 7)


def test_degenerate_replies_are_left_out_of_every_figure_but_stay_in_the_list():
    varied, loop, empty = range(48), [*range(20), *[7, 8] * 14], [2]
    score = replying(varied, loop, varied, varied, empty, lengths=[[2], [8], [2], [2], []])
    assert [each.is_degenerate for each in score.prompts] == [False, True, False, False, True]
    assert score.length == score.mean_length == score.by_kind["custom"] == 2.0
    assert score.by_depth[0].steps == 3 and not score.is_void
    assert [each.length for each in score] == [2, 8, 2, 2, 1]
    other = replying(*[varied] * 5, lengths=[[2], [1], [2], [2], [5]])
    assert (score.against(other).value, score.against(other).prompts) == (0, 3)


@pytest.mark.parametrize("loops", [5, 8])
def test_mostly_loops_keep_a_figure_that_is_never_called_better(loops):
    looping = replying(*[[5] * 48] * loops, *[range(48)] * (8 - loops), lengths=[[8] * 6] * 8)
    sound = replying(*[range(48)] * 8, lengths=[[2] * 24] * 8)
    assert looping.length == 8 and looping.is_void
    assert looping.against(sound).outcome == sound.less(looping).outcome == "cannot tell apart"


@pytest.mark.parametrize(
    ("reply", "tokens", "is_fault"),
    [
        ("!!!!", 4, True),
        ("!" * 48, 48, True),
        (" \n", 48, True),
        ("The answer is" + " the" * 45, 48, True),
        ("Hello. " + "I am not sure about that. " * 6 + "I am n", 48, True),
        ("Sure.", 27, False),
        ("1111", 5, False),
        ("Well... no!!!!!!!!", 5, False),
        ("".join(f"{n}. Water the plants.\n" for n in range(1, 9)), 48, False),
        ("Use a table:\n| a | b | c | d | e |\n|---|---|---|---|---|", 30, False),
        ("The empty row of the board is written as [0, 0, 0, 0, 0, 0, 0, 0", 34, False),
        ("It is raining. It is raining.", 8, False),
    ],
)
def test_which_replies_are_degenerate(reply, tokens, is_fault):
    assert is_degenerate(reply, tokens) is is_fault


@pytest.mark.parametrize(
    ("rate", "steps", "name"),
    [
        (0.0, 50, "broken"),
        (0.0, 49, "inconclusive"),
        (0.05, 300, "broken"),
        (0.15, 300, "weak"),
        (0.3, 300, "weak"),
        (0.44, 300, "inconclusive"),
        (0.6, 150, "healthy"),
        (0.85, 40, "healthy"),
        (0.85, 4, "inconclusive"),
    ],
)
def test_verdicts(rate, steps, name):
    assert judge(simulated(rate, steps)) == name


def test_a_healthy_drafter_on_prose_is_never_broken():
    runs = (simulated(0.41, steps, seed=seed) for steps in (5, 50, 200) for seed in range(200))
    assert "broken" not in {judge(run) for run in runs}


def test_code_that_goes_well_outweighs_prose():
    def with_code(rate):
        code = (replace(each, kind="code", key=None) for each in simulated(rate, 40).prompts)
        return simulated(0.2, 300) + Score(tuple(code))

    assert judge(with_code(0.85)) == "healthy"
    assert judge(with_code(0.6)) != "healthy"


def test_a_block_of_two_can_be_healthy():
    assert judge(simulated(0.8, 200, drafts=1)) == "healthy"
