"""Steps are labelled by their text. The replies are as each family's chat template writes them."""

import pytest

from dflash_forge.measure.labels import request_labels, step_labels
from dflash_forge.measure.prompts import Prompt, WrittenReply
from dflash_forge.measure.texts import Text


def labels_at(prompt, reply, *words, step=1):
    """Of the step in which each word's third byte falls. A token is a byte."""
    asked, written = list(prompt.encode()), reply.encode()
    text = Text(Prompt.from_text("Hi"), asked + list(written), len(asked), 10**6)
    lengths = [step] * ((len(written) - 1) // step)
    labels = step_labels(text, lengths, lambda ids: bytes(ids).decode(errors="replace"))
    assert len(labels) == len(lengths)
    return [labels[(written.index(word.encode()) + 1) // step] for word in words]


# The end of the prompt, and a reply that thinks, answers and calls a tool.
FAMILIES = {
    "Qwen3": ("assistant\n", "<think>\nPONDER\n</think>\n\nSAY\n<tool_call>\nCALL\n</tool_call>"),
    "Qwen3.5": ("assistant\n<think>\n", "PONDER\n</think>\nSAY<tool_call>\n<function=CALL>"),
    "DeepSeek-V3.1": ("<think>", "PONDER</think>SAY<\uff5ctool▁calls▁begin\uff5c>CALL"),
    "DeepSeek-V4": ("<think>", "PONDER</think>SAY\n\n<\uff5cDSML\uff5ctool_calls>\nCALL"),
    "Kimi-K2": ("", "<think>PONDER</think>SAY<|tool_calls_section_begin|>CALL"),
    "Kimi-K3": (
        "<|open|>think<|sep|>",
        "PONDER<|close|>think<|sep|><|open|>response<|sep|>SAY<|open|>tools<|sep|>CALL",
    ),
    "gpt-oss": (
        "<|start|>assistant",
        "<|channel|>analysis<|message|>PONDER<|end|><|start|>assistant<|channel|>commentary"
        "<|message|>SAY<|end|><|start|>assistant<|channel|>commentary to=functions.CALL",
    ),
    "Gemma 4": ("model\n", "<|channel>thought\nPONDER\n<channel|>SAY<|tool_call>call:CALL"),
    "Mistral": ("[/INST]", "[THINK]PONDER[/THINK]SAY[TOOL_CALLS]CALL[ARGS]{}"),
    "MiniMax-M2": ("ai\n<think>\n", "PONDER\n</think>\n\nSAY\n<minimax:tool_call>\nCALL"),
    "Seed-OSS": ("", "<seed:think>PONDER</seed:think>SAY<seed:tool_call>CALL"),
    "Command": ("", "<|START_THINKING|>PONDER<|END_THINKING|>SAY<|START_ACTION|>CALL"),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_each_familys_markers_are_read(family):
    found = [each[:2] for each in labels_at(*FAMILIES[family], "PONDER", "SAY", "CALL")]
    assert found == [("thinking", "prose"), ("answer", "prose"), ("answer", "tool call")]


@pytest.mark.parametrize(
    ("prompt", "reply"),
    [
        ("assistant\n<think>\n\n</think>\n\n", "HERE"),
        ("What is <think>?\nassistant\n", "HERE"),
        ("", "The tags `<think>` and `<tool_call>` go HERE"),
        ("", "```xml\n<think>\n<tool_call>\n```\nHERE"),
        ("", "<think>```py\nx = 1</think>HERE"),
        ("", "Use ```x``` so.\nHERE"),
        ("", "Call f(a, to=b) HERE"),
    ],
)
def test_what_only_looks_like_a_marker_is_none(prompt, reply):
    assert labels_at(prompt, reply, "HERE")[0][:2] == ("answer", "prose")


def test_code_is_what_fences_hold():
    reply = "ONE\n````md\nTWO\n```py\n```\nTHREE\n````\nFOUR\n  ~~~\n  FIVE"
    found = labels_at("", reply, "ONE", "TWO", "THREE", "FOUR", "FIVE")
    assert [each.content for each in found] == ["prose", "code", "code", "prose", "code"]


@pytest.mark.parametrize("step", [1, 2])
def test_a_line_has_one_script_though_steps_split_its_characters(step):
    reply = "1234\n我们使用Python编写程序\nπ = 3141\n люди жили\nVoilà un été\n안녕하세요\n"
    found = labels_at("", reply, "1234", "Python", "3141", "люди", "été", "하세", step=step)
    assert [each.script for each in found] == ["Han", "Han", "Han", "Cyrillic", "Latin", "Hangul"]
    assert labels_at("", "東京都\nこれは本です", "京都")[0].script == "Japanese"


CODE = "```py\n" + "print(value)\n" * 20 + "```"
CALL = {"function": {"name": "weather", "arguments": '{"city": "Paris"}'}}


@pytest.mark.parametrize(
    ("reply", "may_think", "labels"),
    [
        (WrittenReply("Fine, thanks."), False, ("answer", "prose", "Latin")),
        (WrittenReply("Fine, thanks."), True, ("perhaps thinking", "prose", "Latin")),
        (WrittenReply("", "让我想一想"), True, ("thinking", "prose", "Han")),
        (WrittenReply("<think>Let me see"), True, ("thinking", "prose", "Latin")),
        (WrittenReply("Let me see</think>Fine."), False, ("partly thinking", "prose", "Latin")),
        (WrittenReply("你好你好", "Let me see"), True, ("partly thinking", "prose", "partly Han")),
        (WrittenReply(f"So:\n{CODE}"), False, ("answer", "code", "Latin")),
        (WrittenReply("Prints. " * 50 + f"\n{CODE}"), False, ("answer", "partly code", "Latin")),
        (WrittenReply("", "", (CALL,)), False, ("answer", "tool call", "Latin")),
        (WrittenReply(""), False, (None, None, None)),
    ],
)
def test_a_servers_reply_is_of_one_kind_or_partly_of_an_unusual_one(reply, may_think, labels):
    assert request_labels(reply, may_think)[:3] == labels
