import pytest
import torch

from dflash_forge.measure import lossless
from dflash_forge.measure.lossless import LosslessCheck, PlainLogits
from dflash_forge.targets.model import TargetModel
from tests.support.models import VOCABULARY
from tests.support.targets import plain_text, random_target

PROMPT = [7, 30, 2, 55, 81, 9, 14]


def checked(model, tokens, plain=()):
    check = LosslessCheck(TargetModel(model))
    check.add("a prompt", tokens, len(PROMPT), plain)
    return check


def with_twin(model, text, share):
    """The text with its last token replaced by one whose logit is this share of the best."""
    twin = next(token for token in range(VOCABULARY) if token not in text)
    model.lm_head.weight[twin] = model.lm_head.weight[text[-1]] * share
    return [*text[:-1], twin]


def test_the_targets_own_reply_passes_in_one_pass():
    model = random_target("qwen3.5")
    check = checked(model, plain_text(model, PROMPT, 20))
    assert (check.passed, check.findings, check.checked, check.model.passes) == (True, [], 20, 1)


@pytest.mark.parametrize("piece", [3, 6, 7, 512])
@pytest.mark.parametrize("wrong", [0, 1, 8, 11])
def test_a_wrong_token_is_found_at_any_position(wrong, piece, monkeypatch):
    monkeypatch.setattr(lossless, "PASS_TOKENS", piece)
    model = random_target()
    text = plain_text(model, PROMPT, 12)[: len(PROMPT) + wrong + 1]
    text[-1] = (text[-1] + 1) % VOCABULARY
    check = checked(model, plain_text(model, text, 11 - wrong) if wrong < 11 else text)
    (finding,) = check.findings
    assert (check.passed, finding.code) == (False, "not-lossless")
    assert finding.message.startswith("1 of 12 tokens") and f"Token {wrong + 1} " in finding.message


def test_a_near_tie_does_not_hide_a_later_fault():
    model = random_target()
    tied = with_twin(model, plain_text(model, PROMPT, 2), 1 - 3e-6)
    text = plain_text(model, tied, 6)
    assert [finding.code for finding in checked(model, text).findings] == ["near-tie"]
    assert not checked(model, [*text[:-1], (text[-1] + 1) % VOCABULARY]).passed


@pytest.mark.parametrize(
    ("share", "noise", "passes"), [(0.975, 0, False), (0.975, 0.03, True), (0.7, 0.5, False)]
)
def test_only_the_rounding_that_plain_decoding_shows_is_forgiven(share, noise, passes):
    model = random_target().bfloat16()
    text = with_twin(model, plain_text(model, PROMPT, 3), share)
    logits = model(torch.tensor([text])).logits[0, -2].float()
    logits[logits.argmax()] *= 1 + noise
    assert checked(model, text, [PlainLogits.of(logits, len(text) - 2)]).passed == passes
