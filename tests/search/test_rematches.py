"""What the Evaluator tells a trainer about its config, and when it races rivals to know."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from benchmarks.training.questions import questions
from benchmarks.training.rollouts import DEFAULT_TARGET
from benchmarks.training.train import Recipe, read_rollouts, train
from dflash_forge import Evaluator, smoke, trace
from dflash_forge.config.dialects import write_zlab
from dflash_forge.measure.trace import Trace
from dflash_forge.rules.case import Case
from dflash_forge.targets.load import load_target
from dflash_forge.targets.target import Target
from tests.support.recover import HIDDEN, TRUTH

STATED = (3, 6)
CONFIG = write_zlab(TRUTH.replace(target_layer_ids=STATED))


@pytest.fixture
def evaluator(planted):
    return Evaluator(planted.target, trace=planted.trace, device="cpu")


@pytest.fixture(scope="module")
def fed(planted):
    def fed(layers, steps):
        data = read_rollouts(Trace.open(planted.trace.with_name("rollouts.safetensors")), layers)
        tables = Target(load_target(planted.target)).tables()
        return train(TRUTH, data, *tables, steps=steps, seed=0, recipe=Recipe(rate=1e-2))

    return fed


def test_the_first_evaluation_is_smoke_s_and_so_is_a_repeat(planted, evaluator):
    expected = smoke(planted.drafter, planted.target, trace=planted.trace, raw_last_tap=True)
    weights = load_file(planted.drafter / "model.safetensors")
    for _ in range(2):
        report = evaluator.score(weights, planted.drafter / "config.json", raw_last_tap=True)
        for name in ("verdict", "acceptance", "rivals", "prompts", "breakdown", "subject"):
            assert getattr(report, name) == getattr(expected, name)
    assert report.verdict == "healthy"


def test_a_key_that_means_nothing_starts_no_race(planted, evaluator):
    weights = load_file(planted.drafter / "model.safetensors")
    config = json.loads((planted.drafter / "config.json").read_text())
    first, second = (
        evaluator.score(weights, config | {"step": step}, raw_last_tap=True) for step in (1, 2)
    )
    assert first.rivals is second.rivals != ()


@pytest.mark.slow
def test_other_taps_are_caught_at_once_and_at_each_later_evaluation(evaluator, fed, caplog):
    weights = fed((2, 5), 300).state_dict()
    for _ in range(2):
        caplog.clear()
        report = evaluator.score(weights, CONFIG)
        assert (report.verdict, report.ok) == ("misconfigured", False)
        assert (report.rivals[0].field, report.rivals[0].value) == ("target_layer_ids", (2, 5))
        assert report.findings[-1].message in caplog.text
        weights["fc.weight"] += 0.2 * weights["fc.weight"].std() * torch.randn(HIDDEN, 2 * HIDDEN)


@pytest.mark.slow
def test_only_a_race_on_these_weights_clears_them(evaluator, fed):
    untrained, early, late = (fed(STATED, steps) for steps in (0, 250, 300))
    assert evaluator.score(untrained, CONFIG).verdict == "broken"
    assert evaluator.score(early, CONFIG).verdict == "healthy"  # far longer, so raced again
    unraced = evaluator.score(late, CONFIG)
    assert (unraced.verdict, unraced.rivals, unraced.ok) == ("inconclusive", (), True)
    raced = evaluator.score(late, CONFIG, rivals=True)
    assert (raced.verdict, raced.acceptance) == ("healthy", unraced.acceptance)
    assert evaluator.score(late, CONFIG, rivals=False).rivals == ()
    other_mask = write_zlab(TRUTH.replace(target_layer_ids=STATED, mask_token_id=3))
    assert evaluator.score(late, other_mask).verdict == "misconfigured"


@pytest.mark.slow
@pytest.mark.model
class TestOnARealTarget:
    """Only real states have directions for fc to follow. The example's taps are 1, 10, 18, 27."""

    EXAMPLE = Path(__file__).parents[2] / "examples/smollm2-135m"
    CODES = "taps-differ", "taps-moving", "verdict-misconfigured"
    OWN, EARLIER = (1, 10, 18, 27), (0, 9, 17, 26)

    @pytest.fixture(scope="class")
    @classmethod
    def rollouts(cls, tmp_path_factory):
        path = tmp_path_factory.mktemp("real") / "trace"
        trace(DEFAULT_TARGET, path, prompts=questions(16), max_new_tokens=32, device="cpu")
        return Trace.open(path)

    @pytest.fixture
    def found(self, rollouts):
        """What one evaluator says of the taps, after so many steps on these layers."""
        evaluator = Evaluator(DEFAULT_TARGET, trace=rollouts.path, device="cpu")
        spec, tables = (
            Case.open(self.EXAMPLE).resolved,
            Target(load_target(DEFAULT_TARGET)).tables(),
        )

        def found(layers, steps, stated=self.OWN, rivals=False, resume=None):
            data, recipe = read_rollouts(rollouts, layers), Recipe(scales_taps=False)
            drafter = train(spec, data, *tables, steps=steps, seed=0, recipe=recipe, resume=resume)
            config = write_zlab(spec.replace(target_layer_ids=stated))
            findings = evaluator.score(drafter, config, rivals=rivals).findings
            return {x.code: x for x in findings if x.code in self.CODES}

        return found

    def test_after_a_call_at_step_0_a_few_steps_show_the_taps(self, found):
        assert not found(self.EARLIER, 0)
        differ = found(self.EARLIER, 12)["taps-differ"]
        assert (differ.severity, "[0, 9, 17, 26] since" in differ.message) == ("error", True)
        assert "hidden_states[k + 1]" in differ.fix
        assert not found(self.EARLIER, 16, stated=self.EARLIER)

    @pytest.mark.parametrize(("prompts", "rivals"), [(2, None), (6, False)])
    def test_the_first_evaluation_needs_no_race_to_catch_them(self, prompts, rivals):
        evaluator = Evaluator(DEFAULT_TARGET, prompts=questions(prompts), device="cpu")
        for stated, is_caught in ((self.EARLIER, True), (self.OWN, False)):
            config = write_zlab(Case.open(self.EXAMPLE).resolved.replace(target_layer_ids=stated))
            report = evaluator.score(self.EXAMPLE, config, rivals=rivals)
            assert ("taps-differ" in {each.code for each in report.findings}) == is_caught

    def test_a_fine_tune_is_judged_by_what_it_is_fed(self, found):
        start = self.EXAMPLE / "model.safetensors"
        assert not found(self.OWN, 0, resume=start)
        assert [*found(self.EARLIER, 8, resume=start)] == ["taps-differ"]
        assert [*found(self.EARLIER, 16, self.EARLIER, True, start)] == ["taps-moving"]
        assert not found(self.EARLIER, 0, stated=self.EARLIER)  # a new run, and no change of fc
