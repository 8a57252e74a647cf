"""The example drafter on its real target, whose tokenizer transformers rebuilds otherwise."""

from pathlib import Path

import pytest

from dflash_forge import smoke
from dflash_forge.measure.prompts import BUILT_IN_PROMPTS
from tests.support.traces import steps_of

pytestmark = pytest.mark.model

TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLE = Path(__file__).parents[2] / "examples" / "smollm2-135m"


def test_its_own_replies_as_text_give_the_live_loops_steps():
    # The replies to these two hold numbered lists.
    prompts = [{"messages": list(prompt.messages)} for prompt in BUILT_IN_PROMPTS[4:6]]
    live = smoke(EXAMPLE, TARGET, prompts=prompts, device="cpu").to_json()
    text = [
        {"messages": [*each["messages"], {"role": "assistant", "content": each["text"]}]}
        for each in live["prompts"]
    ]
    report = smoke(EXAMPLE, TARGET, text=text, device="cpu").to_json()
    assert (report["own_share"], report["target_passes"]) == (1, 1)
    assert steps_of(report) == steps_of(live)
