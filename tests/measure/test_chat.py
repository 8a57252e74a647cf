"""What Chat makes of replies and of rows that it cannot use. tests/real_vllm checks its prompts."""

from dataclasses import replace

import pytest

from dflash_forge.core.findings import ForgeError
from dflash_forge.measure.chat import Chat
from dflash_forge.measure.prompts import Prompt, WrittenReply
from dflash_forge.measure.texts import TextOptions
from dflash_forge.targets.load import load_target
from dflash_forge.targets.target import Target
from tests.support.conversations import ASK, CALL, PROMPTS, THOUGHT
from tests.support.targets import random_target, save_target

CALLS = "{% for c in m.tool_calls %}[{{ c.function.name }}{{ c.function.arguments | tojson }}]"
CALLS += "{% endfor %}"
WRITTEN_CALL = '[weather{"city": "Oslo", "days": 2}]'
THINK = "<think>{{ m.reasoning_content }}</think>"


def template(thought, opening=""):
    """~ ends a turn."""
    return (
        "{% for m in messages %}{{ m.role }}:{% if m.role == 'assistant' %}"
        f"{thought}{{% endif %}}{{{{ m.content }}}}{CALLS}~ {{% endfor %}}"
        f"{{% if add_generation_prompt %}}assistant:{opening}{{% endif %}}"
    )


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return Target(load_target(save_target(random_target(), tmp_path_factory.mktemp("target"))))


def chat_with(target, template, **how):
    chat = Chat(target, **how)
    chat.tokenizer.chat_template, chat.stop_ids = template, frozenset(chat.tokens_of("~"))
    return chat


def texts_of(chat, *prompts):
    return chat.texts(TextOptions("text", prompts, reasoning_effort=chat.reasoning_effort))


@pytest.mark.parametrize(
    ("thought", "opening", "start"),
    [
        (THINK, "", "<think>"),
        (THINK, "<think>", ""),
        (f"{{% if loop.last %}}{THINK}{{% endif %}}", "", "<think>"),  # as Qwen3
        ("{# </think> #}", "<think>", ""),  # as DeepSeek-R1
        ("</think>", "<think>", ""),  # as DeepSeek-V3.1
    ],
)
@pytest.mark.parametrize("history", [(), (ASK, THOUGHT)])
@pytest.mark.parametrize("calls", [(), (CALL,)])
def test_a_reply_is_encoded_as_the_model_wrote_it(target, thought, opening, start, history, calls):
    chat = chat_with(target, template(thought, opening), thinking=True)
    if "loop.last" in thought:
        history = history[1:]  # then the last turn of the prompt is written anew
    prompt = Prompt((ASK, *history) if "loop.last" in thought else (*history, ASK))
    tokens = chat.encode_reply(prompt, WrittenReply("So.", "Hm.", calls))
    assert chat.decode(tokens) == f"{start}Hm.</think>So.{WRITTEN_CALL * len(calls)}"


def test_reasoning_is_marked_as_before_a_call_where_answers_drop_it(target):
    thought = "{% if m.tool_calls and m.reasoning %}({{ m.reasoning }}){% endif %}"  # as Gemma 4
    for marks, written, codes in [(thought, "(Hm.)So.", []), ("", "So.", ["thinking-unsupported"])]:
        chat = chat_with(target, template(marks))
        (text,) = texts_of(chat, Prompt((ASK,), reply=WrittenReply("So.", "Hm.")))
        assert (chat.decode(text.reply), [x.code for x in chat.findings]) == (written, codes)


def test_a_call_alone_follows_an_opening_that_past_turns_lack(target):
    chat = chat_with(target, template("", "(no thought)"))
    tokens = chat.encode_reply(Prompt((ASK,)), WrittenReply("", "", (CALL,)))
    assert chat.decode(tokens) == WRITTEN_CALL


@pytest.mark.parametrize("reply", [WrittenReply("So.", "Hm."), WrittenReply("Hm.</think>So.")])
def test_a_logged_reply_with_reasoning_had_thinking_on(target, reply):
    opening = "<think>{% if not enable_thinking %}</think>{% endif %}"
    chat = chat_with(target, template(THINK, opening))
    (text,) = texts_of(chat, Prompt((ASK,), reply=reply))
    assert chat.decode(text.tokens).endswith("assistant:<think>Hm.</think>So.")
    assert text.prompt.chat_template_kwargs["enable_thinking"]  # so that probe --smoke asks so too


def test_unusable_rows_are_named_and_left_out_unless_they_are_most(target):
    refusing = "{% if messages[0].role == 'system' %}{{ raise_exception('No system') }}{% endif %}"
    chat, good = chat_with(target, refusing + "{{ messages[-1].content }}"), Prompt((ASK,))
    bad = PROMPTS["plain"], Prompt.from_text("long " * 200)
    calling = replace(PROMPTS["options"], reply=WrittenReply("", "", (CALL,)))
    assert texts_of(chat, good, *bad, good, calling, good).prompts == (good,) * 3
    failed = [each.message for each in chat.findings if each.code == "prompt-failed"]
    assert [message.split()[1] for message in failed] == ["2", "3", "5"]
    assert all(map(str.__contains__, failed, ["No system", "1,000 tokens", "tool calls"]))
    with pytest.raises(ForgeError, match=r"Prompt 2 .* 1 more, of 3"):
        texts_of(chat, good, *bad)


@pytest.mark.parametrize(
    ("reads", "how", "prompt", "codes"),
    [
        ("enable_thinking", {"thinking": True}, "plain", []),
        ("thinking", {"thinking": True}, "plain", []),
        ("messages[0].thinking", {"thinking": True}, "plain", ["thinking-unsupported"]),
        ("messages[0].thinking", {}, "options", ["thinking-unsupported"]),
        ("messages[0].thinking", {}, "plain", []),
        ("reasoning_effort", {"reasoning_effort": "high"}, "plain", []),
        ("reasoning_strength", {"reasoning_effort": "high"}, "plain", []),
        ("enable_thinking", {"reasoning_effort": "high"}, "plain", ["thinking-unsupported"]),
        ("enable_thinking", {"reasoning_effort": "none"}, "plain", []),
        ("tools | length", {}, "tools", []),
        ("enable_thinking", {}, "tools", ["tools-unsupported"]),
        ("tools_ts_str or tools | length", {}, "tools", ["tools-unsupported"]),
    ],
)
def test_what_the_template_does_not_read_is_reported(target, reads, how, prompt, codes):
    chat = chat_with(target, f"{{{{ {reads} }}}}>", **how)
    assert texts_of(chat, PROMPTS[prompt]).reasoning_effort == how.get("reasoning_effort")
    assert [each.code for each in chat.findings] == codes
