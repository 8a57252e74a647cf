"""smoke on a tiny random target of every family that has a published drafter."""

import json

import pytest
from transformers import AutoTokenizer

from tests.support.cli import forge
from tests.support.families import PUBLISHED, random_model
from tests.support.models import random_drafter
from tests.support.targets import fitted_drafter, plain_text, save_drafter, save_target

PROMPTS, NEW = ["Name a river.", "Count to ten."], 20
SEVERAL_STATES = ("GLM-5.3-Flash", "Qwen3.8-Flash-Next")
QUICK = ("Qwen3", "gemma-4-E2B")
CASES = [pytest.param(x, marks=() if x in QUICK else pytest.mark.slow) for x in PUBLISHED]


@pytest.mark.parametrize("family", CASES)
def test_live_and_streamed_smoke_follow_transformers_own_decoding(family, tmp_path):
    model = random_model(family).requires_grad_(False)
    target = save_target(model, tmp_path / "target")
    tokenizer = AutoTokenizer.from_pretrained(target)
    chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    texts = [plain_text(model, prompt, NEW) for prompt in prompts]
    drafter = random_drafter() if family in SEVERAL_STATES else fitted_drafter(model, texts, 15)
    save_drafter(drafter, tmp_path / "drafter")
    (tmp_path / "prompts.json").write_text(json.dumps(PROMPTS))
    run = ("smoke", tmp_path / "drafter", "--target", target, "--device", "cpu", "--json")
    run += ("--prompts", tmp_path / "prompts.json", "--max-new-tokens", NEW)
    live, streamed = forge(*run), forge(*run, "--max-memory", "1KB")

    if family in SEVERAL_STATES:
        for outcome in (live, streamed):
            assert (outcome.status, outcome.codes) == (2, ["target-unsupported"])
            assert "trace --states" in outcome.stdout
        return
    replies = [tokenizer.decode(text[-NEW:], skip_special_tokens=True) for text in texts]
    for outcome in (live, streamed):
        assert outcome.status < 2, outcome.stdout
        assert [each["text"] for each in outcome.json["prompts"]] == replies
    assert live.json["lossless"] and streamed.json["lossless"] is None
    assert streamed.json["acceptance_length"] == live.json["acceptance_length"] > 1
