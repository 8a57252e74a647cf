"""A conversation as vLLM hands it to a chat template."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import Any

from jinja2 import Environment, meta, nodes

from dflash_forge.engines.question import Question, reasoning_of
from dflash_forge.measure.prompts import Prompt

Json = Mapping[str, Any]


def render(tokenizer: Any, question: Question, reply: Json | None = None) -> str:
    """Up to the assistant's turn, or with that turn written."""
    tools = [_tool(each) for each in question.tools] or None
    template = tokenizer.get_chat_template(tools=tools)
    turns = [*question.messages, *filter(None, [reply])]
    messages = [_message(each, _takes_parts(template)) for each in turns]
    if reply and not reply["content"]:
        messages[-1]["content"] = ""  # some templates print an empty part, or fail on none
    if reply and reply["reasoning"]:
        messages[-1]["thinking"] = reply["reasoning"]  # gpt-oss's name for it
    if not re.search("""["']developer["']""", template):
        messages = _without_developer(messages)
    options = {**question.template_kwargs, "add_generation_prompt": not reply}
    text = tokenizer.apply_chat_template(
        messages, tools=tools, chat_template=template, tokenize=False, **options
    )
    return str(text)


@cache
def variables_of(template: str) -> set[str]:
    return meta.find_undeclared_variables(_parsed(template))


def _tool(tool: Json) -> Json:
    """Templates print it as JSON, so the order of the keys shows, and so do the nulls."""
    stated = tool["function"]
    function = {key: stated.get(key) for key in ("name", "description", "parameters")}
    strict = {} if stated.get("strict") is None else {"strict": stated["strict"]}
    return {"type": "function", "function": function | strict}


def _message(message: Json, in_parts: bool) -> dict[str, Any]:
    role, content = message["role"], message.get("content")
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content or []
    texts = [each["text"] for each in parts if each["text"] or in_parts]
    built = {"role": role, "content": parts if in_parts and role != "tool" else "\n".join(texts)}
    if role == "assistant":
        calls = [_call(each) for each in message.get("tool_calls") or ()]
        built |= ({"tool_calls": calls} if calls else {}) | reasoning_of(message)
    return built | {key: message[key] for key in ("tool_call_id", "name") if key in message}


def _call(call: Json) -> Json:
    """Arguments that are no JSON object count as none."""
    arguments = call["function"].get("arguments")
    with suppress(TypeError, ValueError):
        arguments = json.loads(arguments)
    function = {"arguments": arguments if isinstance(arguments, dict) else {}}
    function["name"] = call["function"]["name"]
    return {"id": call.get("id"), "function": function, "type": "function"}


def _without_developer(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Its messages become the system's, and then all of those one, which comes first."""
    if not any(each["role"] == "developer" for each in messages):
        return messages
    others = [each for each in messages if each["role"] not in ("system", "developer")]
    if others == messages[1:]:
        return [{**messages[0], "role": "system"}, *others]
    texts = Prompt(tuple(each for each in messages if each not in others)).texts
    return [{"role": "system", "content": "\n\n".join(filter(None, texts))}, *others]


@cache
def _takes_parts(template: str) -> bool:
    """Whether it loops over a message's content, itself or in a macro that it passes that to."""
    tree = _parsed(template)
    loops = list(tree.find_all(nodes.For))
    names: dict[int, set[str]] = {}  # that stand for content, in each loop of a macro
    for macro in tree.find_all(nodes.Macro):
        passed = set()
        for call in tree.find_all(nodes.Call):
            if call.node == nodes.Name(macro.name, "load"):
                given = dict(zip((each.name for each in macro.args), call.args, strict=False))
                given |= {each.key: each.value for each in call.kwargs}
                passed |= {name for name, value in given.items() if _is_content(value)}
        names |= {id(loop): passed for loop in macro.find_all(nodes.For)}
    return any(
        _is_content(loop.iter) or getattr(loop.iter, "name", "") in names.get(id(loop), {"content"})
        for loop in loops
    )


def _is_content(node: nodes.Node | None) -> bool:
    match node:
        case nodes.Filter() | nodes.Getitem(arg=nodes.Slice()):
            return _is_content(node.node)
        case nodes.Getattr(attr="content") | nodes.Getitem(arg=nodes.Const(value="content")):
            return isinstance(node.node, nodes.Name)
    return False


def _parsed(template: str) -> nodes.Template:
    plain = re.sub(r"{%[-+]?\s*(end)?generation\s*[-+]?%}", "", template)  # transformers' own tag
    return Environment(extensions=["jinja2.ext.loopcontrols"]).parse(plain)
