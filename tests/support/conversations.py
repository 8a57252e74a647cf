"""Requests that use all that a chat template can be given, and templates that show all of it."""

from dflash_forge.measure.prompts import Prompt


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def call(name, arguments, id="call00001"):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"parameters": CITY, "description": "Gives the weather.", "name": "weather"}
TOOLS = (
    {"function": WEATHER, "type": "function"},
    {"type": "function", "function": {"strict": True, "name": "clock"}},
)
ASK, CALL = said("user", "Is it cold in Oslo?"), call("weather", '{"city":"Oslo","days":2}')
RESULT = said("tool", "-3 C", tool_call_id=CALL["id"])
CALLING = said("assistant", None, tool_calls=[CALL], reasoning_content="I must look.")
THOUGHT = said("assistant", "Yes.", reasoning_content="It is winter.")
PROMPTS = {
    "plain": Prompt((said("system", "Be brief. "), ASK)),
    "tools": Prompt((ASK,), tools=TOOLS),
    "tool result": Prompt((ASK, CALLING, RESULT), tools=TOOLS[:1]),
    "odd calls": Prompt(
        (
            ASK,
            said("assistant", "", tool_calls=[call("clock", ""), call("clock", "{", "call00002")]),
            RESULT | {"content": parts("noon", "", "sharp"), "name": "clock"},
            RESULT | {"tool_call_id": "call00002"},
        ),
        tools=TOOLS,
    ),
    "reasoning": Prompt((ASK, THOUGHT, said("user", "Why?", name="Ann"))),
    "parts": Prompt((said("system", parts("A", "B")), said("user", parts("One. ", "", "Two.")))),
    "developer": Prompt((said("developer", parts("Be", "brief.")), ASK)),
    "late developer": Prompt((said("system", "A"), ASK, THOUGHT, said("developer", "B"), ASK)),
    "options": Prompt((ASK,), chat_template_kwargs={"thinking": True, "persona": "pirate"}),
    "effort": Prompt((ASK,), chat_template_kwargs={"reasoning_effort": "low"}),
    "own effort": Prompt((ASK,), chat_template_kwargs={"reasoning_effort": "no_think"}),
}

_OPTIONS = "{{ [enable_thinking, thinking, reasoning_effort, persona] | join('/') }}"
# The server has an older transformers, which keeps nulls and copies no reasoning to `thinking`.
_TURN = (
    "{{ m.items() | rejectattr('1', 'none') | rejectattr('0', 'eq', 'thinking') | list | tojson }}"
)
_TURNS = "{{ tools | tojson }}{% for m in messages %}" + _TURN + "CONTENT{% endfor %}>"
TEMPLATES = {
    "string": _OPTIONS + _TURNS.replace("CONTENT", ""),
    "parts": _OPTIONS + _TURNS.replace("CONTENT", "{% for _ in m['content'] %}.{% endfor %}"),
    "parts in a macro": "{% macro count(items) %}{% for _ in items %}.{% endfor %}{% endmacro %}"
    + _TURNS.replace("CONTENT", "{{ count(m.content) }}"),
    "developer": _TURNS.replace("CONTENT", "{{ m.role == 'developer' }}"),
}
