"""Conversations, written in each form that logs and data sets have, and in each kind of file."""

import csv
import gzip
import io
import json

TOOL = {
    "name": "weather",
    "description": "Today's weather",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
}
CALL = {"name": "weather", "arguments": '{"city": "Köln"}'}
WEATHER = {
    "tools": [{"type": "function", "function": TOOL}],
    "temperature": 0.5,
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": 'Is it "warm";\nin Köln, today?'},
        {
            "role": "assistant",
            "content": None,
            "tool_calls": [{"id": "c0002n000", "type": "function", "function": CALL}],
        },
        {"role": "tool", "content": '{"celsius": 21}', "tool_call_id": "c0002n000"},
        {"role": "assistant", "content": "Yes: 21 °C."},
    ],
}


def chat(*texts, **fields):
    roles = ("user", "assistant") * len(texts)
    return {"messages": [{"role": r, "content": t} for r, t in zip(roles, texts)], **fields}  # noqa: B905


def openai(row):
    return [row]


def in_parts(row):
    def parts(text):
        return text and [{"type": "text", "text": text}]

    return [{**row, "messages": [{**x, "content": parts(x["content"])} for x in row["messages"]]}]


def sharegpt(row):
    def turn(message):
        for call in message.get("tool_calls", ()):
            made = {**call["function"], "arguments": json.loads(call["function"]["arguments"])}
            return {"from": "function_call", "value": json.dumps(made)}
        names = {"system": "system", "user": "human", "assistant": "gpt", "tool": "observation"}
        return {"from": names[message["role"]], "value": message["content"]}

    tools = json.dumps([tool["function"] for tool in row.get("tools", ())])
    turns = [turn(message) for message in row["messages"]]
    return [{"conversations": turns, "tools": tools, "temperature": row["temperature"]}]


def _calls(row):
    """Each request that the conversation took, with its reply."""
    return [
        ({**row, "model": "m", "messages": row["messages"][:at]}, message)
        for at, message in enumerate(row["messages"])
        if message["role"] == "assistant"
    ]


def _completion(message):
    return {"object": "chat.completion", "choices": [{"index": 0, "message": message}]}


def repeating_log(row):
    return [{**asked, "messages": [*asked["messages"], reply]} for asked, reply in _calls(row)]


def gateway(row):
    return [{"request": asked, "response": _completion(reply)} for asked, reply in _calls(row)]


def gateway_of_strings(row):
    return [{f"{key}_body": json.dumps(x) for key, x in each.items()} for each in gateway(row)]


def litellm(row):
    return [
        {"messages": asked.pop("messages"), "model_parameters": asked, "response": _completion(x)}
        for asked, x in _calls(row)
    ]


def batch(row):
    return [
        {
            "custom_id": "a",
            "url": "/v1/chat/completions",
            "body": asked,
            "response": {"status_code": 200, "body": _completion(reply)},
            "error": None,
        }
        for asked, reply in _calls(row)
    ]


def streamed(row):
    def events(reply):
        deltas = [{"role": "assistant"}, *({"content": x} for x in reply["content"] or "")]
        for call in reply.get("tool_calls", ()):
            name, arguments = call["function"].values()
            deltas += [{"tool_calls": [{"index": 0, **call, "function": {"name": name}}]}]
            deltas += [
                {"tool_calls": [{"index": 0, "function": {"arguments": x}}]} for x in arguments
            ]
        chunks = [*({"choices": [{"index": 0, "delta": x}]} for x in deltas), {"choices": []}]
        return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n\n"

    return [{"request": asked, "response": events(reply)} for asked, reply in _calls(row)]


def responses_api(row):
    def item(message):
        for call in message.get("tool_calls", ()):
            return {"type": "function_call", "call_id": call["id"], **call["function"]}
        if call_id := message.get("tool_call_id"):
            return {
                "type": "function_call_output",
                "call_id": call_id,
                "output": message["content"],
            }
        kind = "output_text" if message["role"] == "assistant" else "input_text"
        return {
            **message,
            "type": "message",
            "content": [{"type": kind, "text": message["content"]}],
        }

    def request(asked):
        first, *rest = messages = asked["messages"]
        has_system = first["role"] == "system"
        return {
            "instructions": first["content"] if has_system else None,
            "input": [item(message) for message in (rest if has_system else messages)],
            "tools": [{"type": "function", **x["function"]} for x in asked.get("tools", ())],
            "temperature": asked["temperature"],
        }

    return [{"request": request(x), "response": {"output": [item(y)]}} for x, y in _calls(row)]


def anthropic(row):
    def turn(message):
        role, block = message["role"], {"type": "text", "text": message["content"]}
        for call in message.get("tool_calls", ()):
            name, arguments = call["function"].values()
            block = {"type": "tool_use", "id": call["id"], "name": name}
            block["input"] = json.loads(arguments)
        if call_id := message.get("tool_call_id"):
            role = "user"
            block = {"type": "tool_result", "tool_use_id": call_id, "content": [block]}
        return {"role": role, "content": [block]}

    def request(asked):
        turns = [turn(x) for x in asked["messages"]]
        tools = [dict(x["function"]) for x in asked.get("tools", ())]
        return {
            "system": turns.pop(0)["content"] if turns[0]["role"] == "system" else None,
            "messages": turns,
            "tools": [{"input_schema": x.pop("parameters"), **x} for x in tools],
            "temperature": asked["temperature"],
        }

    calls = [{"request": request(x), "response": turn(y)} for x, y in _calls(row)]
    return [{key: json.dumps(x) for key, x in call.items()} for call in calls]


def langfuse(row):
    return [
        {
            "input": json.dumps({"messages": asked["messages"], "tools": asked.get("tools")}),
            "output": json.dumps(reply),
            "modelParameters": {"temperature": asked["temperature"]},
        }
        for asked, reply in _calls(row)
    ]


def written_by_python(row):
    return [{key: x if isinstance(x, float) else repr(x) for key, x in row.items()}]


FORMS = (
    *(openai, in_parts, sharegpt, repeating_log, gateway),
    *(gateway_of_strings, litellm, batch, streamed, responses_api),
    *(anthropic, langfuse, written_by_python),
)


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def parquet(rows):
    import pyarrow.parquet

    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_struct_array(pyarrow.array(rows)), file)
    return file.getvalue()


def table(rows, encoding, delimiter):
    file = io.StringIO()
    writer = csv.DictWriter(file, {key: 0 for row in rows for key in row}, delimiter=delimiter)
    writer.writeheader()
    for row in rows:
        writer.writerow(
            {k: json.dumps(x) if isinstance(x, list | dict) else x for k, x in row.items()}
        )
    return file.getvalue().encode(encoding)


FILES = {
    "a.jsonl": jsonl,
    "a.jsonl.gz": lambda rows: gzip.compress(jsonl(rows)),
    "a.json": lambda rows: json.dumps(rows, indent=2).encode(),
    "large.json": lambda rows: (json.dumps(rows)[:-1] + " " * 2**22 + "]").encode(),
    "a.parquet": parquet,
    "a.parquet.gz": lambda rows: gzip.compress(parquet(rows)),
    "a.csv": lambda rows: table(rows, "utf-8-sig", ","),
    "a.csv.gz": lambda rows: gzip.compress(table(rows, "utf-8", ";")),
    "unicode.txt": lambda rows: table(rows, "utf-16", "\t"),
}
