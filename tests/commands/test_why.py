"""Drafters that were trained or altered to have one cause, against one that has none."""

import copy
import json
import shutil

import pytest
import torch
from transformers import AutoTokenizer

from dflash_forge import compare, markdown_report, trace
from tests.support.cli import assert_fits_schema, forge
from tests.support.models import HIDDEN, random_drafter
from tests.support.stepwise import add_mtp_head, write_eagle3
from tests.support.targets import (
    fitted_drafter,
    plain_text,
    random_target,
    save_config,
    save_drafter,
    save_target,
)

pytestmark = pytest.mark.slow
NEW, STEPS = 24, 120
PROMPTS = [f"{letter * 3} is no. {at:02d}{letter}" for at, letter in enumerate("abcdefghijkl")]
TOPICS = ["known", "secret topic"] * 6


class World:
    def __init__(self, root):
        self.root, self.model = root, random_target()
        self.target = save_target(self.model, root / "target")
        self.tokenizer = AutoTokenizer.from_pretrained(self.target)
        chats = [[{"role": "user", "content": each}] for each in PROMPTS]
        self.asked = self.tokenizer.apply_chat_template(chats, add_generation_prompt=True).input_ids
        self.texts = self.replies(self.model)
        self.rows = [{"prompt": x, "topic": y} for x, y in zip(PROMPTS, TOPICS, strict=True)]
        self.trace = root / "trace"
        how = {"prompts": self.rows, "by": "topic", "max_new_tokens": NEW, "device": "cpu"}
        trace(self.target, output=self.trace, **how)
        self.fitted = fitted_drafter(self.model, self.texts, STEPS)
        self.good = save_drafter(self.fitted, root / "good")

    def replies(self, model):
        return [plain_text(model, each, NEW + 5) for each in self.asked]

    def trained(self, name, texts=None, steps=STEPS, model=None, **how):
        fitted = fitted_drafter(model or self.model, texts or self.texts, steps, **how)
        return save_drafter(fitted, self.root / name)

    def why(self, *drafters, **how):
        report = compare(drafters, self.target, trace=self.trace, why=True, device="cpu", **how)
        assert_fits_schema(report.to_json(), "compare")
        return report


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    return World(tmp_path_factory.mktemp("why"))


def named(report):
    (explained,) = report.why
    return [each.cause for each in explained.causes]


def is_mostly(report, cause):
    first = report.why[0].causes[0]
    return (first.cause, first.share > 0.6) == (cause, True)


def test_another_seed_has_no_cause(world):
    earlier = shutil.copytree(world.good, world.root / "epoch_1")
    report = world.why(earlier, world.trained("epoch_2", seed=1))
    assert report.why[0].training is None
    assert (named(report), report.why[0].hints, report.target_passes) == ([], (), 0)


def test_a_drafter_that_is_weaker_all_round_has_no_cause(world):
    report = world.why(world.good, world.trained("brief", steps=30, seed=2))
    assert (named(report), report.why[0].cannot_tell) == ([], 1)
    assert {"training-text", "target", "training"} <= report.why[0].unchecked.keys()


def test_two_faults_are_mended_in_turn_and_share_the_gap(world):
    head = world.model.lm_head.weight
    noisy = head + torch.randn(head.shape, generator=torch.Generator().manual_seed(0)) * head.std()
    bad = save_drafter(world.fitted, world.root / "two", **{"lm_head.weight": noisy})
    save_config(world.fitted.config, bad / "config.json", target_layer_ids=(1, 3))
    # Without a saved trace, only the excerpt has the true taps' neighbours.
    how = {"prompts": world.rows, "max_new_tokens": NEW, "device": "cpu", "why": True}
    report = compare([bad, world.good], world.target, **how)
    assert sorted(named(report)) == ["config", "table"]
    assert sum(each.share for each in report.why[0].causes) == pytest.approx(1)
    assert sorted(named(compare([bad], world.target, **how))) == ["config", "table"]


def test_replies_that_the_target_did_not_write(world):
    foreign = world.replies(random_target(seed=1))
    said = (world.tokenizer.decode(x[len(y) :]) for x, y in zip(foreign, world.asked, strict=True))
    rows = [{"prompt": x, "response": y} for x, y in zip(PROMPTS, said, strict=True)]
    report = world.why(world.good, world.trained("foreign", foreign), text=rows)
    assert is_mostly(report, "training-text")
    assert report.target_passes == 1


def test_a_kind_of_text_that_it_never_saw_is_not_named_on_a_page(world):
    report = world.why(world.good, world.trained("narrow", world.texts[::2]))
    assert is_mostly(report, "kind-of-text")
    assert "the group" in report.why[0].causes[0].finding.message
    assert "secret topic" not in markdown_report("compare", report.to_json())


def test_a_block_that_is_short_or_whose_later_drafts_were_not_taught(world):
    short = world.trained("short", block_size=3, is_causal=True)
    assert named(world.why(world.good, short))[0] == "drafts"
    assert is_mostly(world.why(world.good, world.trained("steep", steps=180, taught=2)), "block")


def test_a_head_that_it_was_trained_with_has_no_share(world):
    model = copy.deepcopy(world.model)
    head = model.lm_head.weight.normal_(std=0.3, generator=torch.Generator().manual_seed(0))
    fitted = fitted_drafter(model, world.texts, 30)
    report = world.why(
        world.good, save_drafter(fitted, world.root / "own", **{"lm_head.weight": head})
    )
    assert [(each.cause, each.share) for each in report.why[0].causes] == [("table", None)]


def test_a_tap_that_adds_nothing(world):
    fc = world.fitted.fc.weight.clone()
    fc[:, HIDDEN:] = 0
    bad = save_drafter(world.fitted, world.root / "deaf", **{"fc.weight": fc})
    assert is_mostly(world.why(world.good, bad), "tap")
    assert [each.cause for each in world.why(bad).why[0].hints] == ["tap"]


def test_a_second_target_measures_what_a_recorded_one_only_hints(world):
    other = copy.deepcopy(world.model)
    other.model.layers[1].mlp.down_proj.weight.neg_()
    path = save_target(other, world.root / "relative")
    bad = world.trained("for-another", world.replies(other), model=other)
    how = {"prompts": world.rows, "max_new_tokens": NEW, "device": "cpu", "why": True}
    assert is_mostly(compare([world.good, bad], [world.target, path], **how), "target")
    config = json.loads((bad / "config.json").read_text())
    (bad / "config.json").write_text(
        json.dumps(config | {"dflash_forge": {"version": 1, "target": str(path)}})
    )
    report = world.why(world.good, bad)
    assert (named(report), [each.cause for each in report.why[0].hints]) == ([], ["target"])


def test_checkpoints_are_taken_in_the_order_of_their_steps(world):
    early, late = (world.trained(f"step_{n}", steps=n, seed=3) for n in (9, 30))
    report = world.why(late, early, world.good)
    assert (named(report), report.why[0].causes[0].share) == (["rising"], None)
    assert report.why[0].training.checkpoints == (str(early), str(late))
    back = shutil.copytree(early, world.root / "step_100")
    assert is_mostly(world.why(back, late, early), "falling")
    same = shutil.copytree(late, world.root / "step_60")
    assert world.why(same, late, early).why[0].training.trend == "flat"


@pytest.mark.parametrize(
    ("names", "is_a_run"),
    [
        ("checkpoint-900 checkpoint-1k checkpoint-final", True),
        ("step_1/last step_2/last step_10/last", True),
        ("mine-900 mine-1000 mine-1100", True),
        ("a/step_1 b/step_2 c/step_3", False),
    ],
)
def test_a_run_is_known_by_its_names_and_its_weights(world, tmp_path, names, is_a_run):
    paths = [tmp_path / name for name in names.split()]
    for path, steps in zip(paths, (2, 4, 6), strict=True):
        path.mkdir(parents=True)
        save_drafter(fitted_drafter(world.model, world.texts, steps), path)
    runs = [each.training.checkpoints for each in world.why(*paths[::-1]).why if each.training]
    assert runs == [tuple(map(str, paths))] * is_a_run


def test_the_terminal_shows_each_share_and_the_mended_value(world):
    wrong = save_config(world.fitted.config, world.root / "wrong.json", mask_token_id=77)
    flags = "-t", world.target, "--trace", world.trace, "--device", "cpu", "--why"
    outcome = forge("compare", world.good, wrong, *flags)
    shown = " ".join(outcome.stdout.split())
    assert "config config 100%" in shown and "cannot tell" not in shown
    assert "mask_token_id 5" in shown
    assert outcome.status == 0


def test_other_kinds_of_drafter_and_weights_in_memory_get_what_applies(tmp_path):
    model = random_target("qwen3.5")
    target = add_mtp_head(model, save_target(model, tmp_path / "target"))
    how = {"prompts": PROMPTS[:3], "max_new_tokens": 12, "device": "cpu", "why": True}
    for entry in ("mtp", write_eagle3(tmp_path / "eagle"), random_drafter().state_dict()):
        (explained,) = compare([entry], target, **how).why
        assert (explained.against, explained.causes) == (None, ())
        assert "block" in explained.unchecked


def test_weights_in_memory_whose_inferred_config_is_wrong(world):
    report = world.why(world.fitted.state_dict(), world.good)
    assert set(named(report)) == {"config"}
    assert report.why[0].cannot_tell == 0
