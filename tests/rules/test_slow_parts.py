"""Made-up traffic with a planted cause has that cause named, and uniform traffic has none."""

import random
from dataclasses import replace

import pytest

from dflash_forge.measure.labels import Labels
from dflash_forge.measure.score import MOST_VALUES, Score
from dflash_forge.rules.replies import _ON_PROSE, slow_parts
from tests.support.scores import TRAFFIC, drawn, scored, traffic, walk

USUAL = Labels("answer", "prose", "Latin", temperature="0")
EASY, HARD = 0.8, 0.3


def replies(chance, count, rate, start=30, **labels):
    """Each knows about `rate` of its 60 tokens."""
    rates = [rate + chance.uniform(-0.1, 0.1) for _ in range(count)]
    steps = [walk([chance.random() < each for _ in range(60)]) for each in rates]
    return marked(scored(steps, [start] * count), lambda: labels)


def marked(score, labels):
    prompts = [(each, USUAL._replace(**labels())) for each in score.prompts]
    return Score(tuple(replace(x, key=None, labels=(to,) * len(x.lengths)) for x, to in prompts))


def named(*scores):
    """For each finding, its part, and what that cannot be told from."""
    messages = [each.message for each in slow_parts(sum(scores, Score())) if each.fix != _ON_PROSE]
    parts = [each.partition(") for ")[2].partition(", and")[0] for each in messages]
    return list(zip(parts, (each.partition("cause from ")[2] for each in messages), strict=True))


def rate_of(expected, make, runs=20):
    return sum(named(*make(random.Random(seed))) == expected for seed in range(runs)) / runs


@pytest.mark.slow
@pytest.mark.parametrize("mix", TRAFFIC)
def test_uniform_traffic_seldom_has_a_slow_part(mix):
    chance = random.Random(0)

    def labels():
        return {"group": chance.choice("abcdef"), "temperature": chance.choice("01")}

    samples = [marked(each, labels) for (each,) in drawn(24, 100, *traffic(mix, 0))]
    assert sum(bool(named(each)) for each in samples) <= 4


@pytest.mark.parametrize(
    ("planted", "name"),
    [
        ({"script": "Han"}, "the script Han"),
        ({"phase": "thinking"}, "the thinking"),
        ({"content": "tool call"}, "tool call"),
        ({"temperature": "1"}, "temperature 1"),
        ({"group": "partly x"}, 'the group "partly x"'),
        ({"content": "partly code"}, "replies that are partly code"),
        ({"phase": "perhaps thinking"}, "replies that are perhaps thinking"),
        ({"start": 5000}, "context of 4,096 tokens or more"),
    ],
)
def test_a_planted_part_is_named(planted, name):
    def make(chance):
        return replies(chance, 12, EASY), replies(chance, 4, HARD, **planted)

    assert rate_of([(name, "")], make) >= 0.9


@pytest.mark.parametrize(("rate", "severity"), [(0.55, "info"), (0.11, "warning")])
def test_slower_prose_is_only_a_note_unless_it_has_collapsed(rate, severity):
    chance = random.Random(0)
    score = replies(chance, 16, 0.85, content="code") + replies(chance, 16, rate)
    assert [(x.severity, "for prose" in x.message) for x in slow_parts(score)] == [(severity, True)]


def test_a_language_within_prose_is_named_and_not_the_prose():
    chance = random.Random(0)
    usual = replies(chance, 16, 0.85, content="code") + replies(chance, 16, 0.55)
    assert named(usual) == []
    assert named(usual, replies(chance, 8, 0.15, script="Han")) == [("the script Han", "")]


def test_code_that_is_followed_by_prose_does_not_fall_with_context():
    labels = (USUAL._replace(content="code"),) * 40 + (USUAL,) * 200
    turns = [replace(x, labels=labels) for x in scored([[6] * 40 + [2] * 200] * 16).prompts]
    chat = marked(scored([[2] * 220] * 8), dict)
    assert named(Score(tuple(turns)), chat) == []
    assert named(marked(Score(tuple(turns)), dict))[0][0] == "context of 256 tokens or more"


@pytest.mark.parametrize(
    ("harmless", "name"),
    [({"group": "acme"}, "context of 4,096 tokens or more"), ({"start": 5000}, 'the group "acme"')],
)
def test_of_two_that_overlap_the_one_that_explains_is_named(harmless, name):
    def make(chance):
        slow = replies(chance, 12, HARD, start=5000, group="acme")
        return replies(chance, 16, EASY), slow, replies(chance, 4, EASY, **harmless)

    assert rate_of([(name, "")], make) >= 0.9


def test_two_that_coincide_are_one_finding_that_says_so():
    chance = random.Random(0)
    slow = replies(chance, 8, HARD, script="Han", group="zh")
    assert named(replies(chance, 16, EASY), slow) == [("the script Han", 'the group "zh".')]


def test_replies_that_are_longer_for_their_thinking_do_not_blame_the_context():
    chance = random.Random(0)
    slow = replies(chance, 12, HARD, start=300, phase="partly thinking")
    usual = replies(chance, 16, EASY) + replies(chance, 4, EASY, start=300)
    assert named(usual, slow) == [("replies that are partly thinking", "")]


@pytest.mark.parametrize(
    ("rates", "name"),
    [([0.5] * 8, "temperature above 0"), ([EASY] * 7 + [0.1], "temperature 0.9")],
)
def test_many_temperatures_are_also_tried_as_one(rates, name):
    chance = random.Random(0)
    sampled = (
        replies(chance, 1 + 4 * (rate < HARD), rate, temperature=f"0.{at}")
        for at, rate in enumerate(rates, 2)
    )
    assert named(replies(chance, 16, EASY), *sampled) == [(name, "")]


def test_a_loss_as_published_for_chinese_shows_in_twenty_alike_prompts():
    rest, slow = scored([[6, 7, 6, 7, 6] * 2] * 15), scored([[3, 4, 3] * 5] * 5)
    assert named(marked(rest, dict), marked(slow, lambda: {"script": "Han"})) == [
        ("the script Han", "")
    ]


def test_two_causes_are_both_named():
    chance = random.Random(0)
    slow = replies(chance, 8, HARD, script="Han") + replies(chance, 8, HARD, temperature="1")
    assert sorted(named(replies(chance, 24, EASY), slow)) == [
        ("temperature 1", ""), ("the script Han", ""),
    ]  # fmt: skip


def test_a_small_share_is_only_a_note_and_an_unlabelled_reply_is_on_no_side():
    chance = random.Random(0)
    slow = replies(chance, 4, HARD, script="Han")
    for count, severity in ((12, "warning"), (120, "info")):
        (found,) = slow_parts(score := replies(chance, count, EASY) + slow)
        assert (found.code, found.severity) == ("slow-part", severity)
        assert f"{slow.steps / score.steps:.1%} of all steps" in found.message
    assert named(replies(chance, 12, EASY, script=None), slow) == []


def test_turns_of_one_conversation_are_one_observation():
    chance = random.Random(0)
    rest, turns = replies(chance, 12, EASY), replies(chance, 12, 0.55, group="acme")
    joined = Score(tuple(replace(each, conversation=0) for each in turns.prompts))
    assert named(rest, turns) and not named(rest, joined)
    assert (joined.observations, joined.interval) == (1, (1.0, 8.0))
    assert joined.mean_length == turns.mean_length != turns.length
    assert (rest + joined).against(rest + joined).prompts == 13


def test_the_parts_of_each_dimension_add_up():
    chance = random.Random(0)
    score = replies(chance, 3, EASY, content="code") + replies(chance, 5, HARD, start=600)
    parts = {(each.by, each.name): each for each in score.breakdown}
    code, prose = parts["content", "code"], parts["content", "prose"]
    assert code.steps + prose.steps == score.steps == parts["script", "Latin"].steps
    assert code.share * code.acceptance_length + prose.share * prose.acceptance_length == (
        pytest.approx(score.length)
    )
    assert (parts["context", "512 to 1,024"].steps, prose.conversations) == (prose.steps, 5)
    assert "group" not in {by for by, _ in parts}


def test_the_users_values_are_few_short_and_without_secrets():
    values = iter([*(f"sk-{'x' * 20}{n}" for n in (1, 2)), "a\n" * 900, *map(str, range(97))])
    score = marked(scored([[2] * 9] * 100), lambda: {"group": next(values)})
    groups = {each.name: each.steps for each in score.breakdown if each.by == "group"}
    assert (len(groups), sum(groups.values())) == (MOST_VALUES + 1, 900)
    assert not any("sk-" in name or "\n" in name or len(name) > 60 for name in groups)
