import gzip
import json
import os
from collections import Counter

import pytest

from dflash_forge import ForgeError
from dflash_forge.core.sampling import Sampling
from dflash_forge.measure.prompt_files import read_conversations, read_prompts
from dflash_forge.measure.prompts import Prompt, WrittenReply
from dflash_forge.measure.rows import rows
from tests.support import traffic
from tests.support.traffic import FILES, FORMS, WEATHER, chat, jsonl

SUMS = chat("1 + 1?", "2", "And 你好?", "Hello.", temperature=0.0)
NUMBERED = [{"prompt": str(n)} for n in range(3000)]
USER = {"role": "user", "content": "Hi"}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


@pytest.fixture
def saved(tmp_path):
    def save(data, name="a.jsonl"):
        (tmp_path / name).write_bytes(data if isinstance(data, bytes) else FILES[name](data))
        return tmp_path / name

    return save


def said(found):
    return [prompt.texts[-1] for prompt in found.prompts]


def message_of(found, code):
    (finding,) = found.findings
    assert finding.code == code
    return finding.message


def refusal(read, *arguments, **options):
    with pytest.raises(ForgeError) as failure:
        read(*arguments, **options)
    return failure.value.finding


@pytest.mark.parametrize("name", FILES)
def test_the_same_conversations_in_every_form_and_file(saved, name):
    expected = [
        (
            Prompt(
                tuple(row["messages"][:at]),
                tools=tuple(row.get("tools", ())) or None,
                sampling=Sampling(row["temperature"]),
                conversation=number,
            ),
            WrittenReply(message["content"] or "", "", tuple(message.get("tool_calls", ()))),
        )
        for number, row in enumerate((WEATHER, SUMS))
        for at, message in enumerate(row["messages"])
        if message["role"] == "assistant"
    ]
    for form in FORMS:
        found = read_conversations(saved(form(WEATHER) + form(SUMS), name))
        assert [(prompt, prompt.reply) for prompt in found.prompts] == expected, form
        assert not found.findings, form


@pytest.mark.parametrize("form", FORMS)
def test_a_row_as_a_prompt_ends_with_its_last_question(form):
    (prompt,) = read_prompts(form(WEATHER)[-1:]).prompts
    assert (list(prompt.messages), list(prompt.tools)) == (
        WEATHER["messages"][:-1],
        WEATHER["tools"],
    )


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.parquet", "unicode.txt"])
def test_a_pipe_is_read(name):
    reader, writer = os.pipe()
    os.write(writer, FILES[name]([{"id": 1, "prompt": "a"}, {"id": 2, "prompt": "b"}]))
    os.close(writer)
    assert said(read_prompts(f"/dev/fd/{reader}")) == ["a", "b"]
    os.close(reader)


def test_parquet_with_timestamps_maps_and_unlike_arguments(tmp_path):
    import pyarrow.parquet

    def calling(**arguments):
        call = {"function": {"name": "f", "arguments": arguments}}
        return [USER, {"role": "assistant", "tool_calls": [call]}]

    columns = {
        "messages": [calling(a=1), calling(b="x")],
        "at": pyarrow.array([1, 2], pyarrow.timestamp("ns")),
        "tags": pyarrow.array([{"app": "p"}, {"app": "q"}], pyarrow.map_("string", "string")),
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "a")
    found = read_conversations(tmp_path / "a", by="tags.app").prompts
    calls = [(x.group, x.reply.tool_calls[0]["function"]["arguments"]) for x in found]
    assert calls == [("p", '{"a": 1}'), ("q", '{"b": "x"}')]


@pytest.mark.parametrize(
    ("row", "texts"),
    [
        ({"question": "Q", "answer": "a long answer of more than five words"}, ("Q",)),
        (
            {"instruction": "Translate.", "input": "Hallo", "output": "Hello"},
            ("Translate.\n\nHallo",),
        ),
        ({"instruction": "Q", "input": "", "created_at": "Fri 1 Jan 2027 05:00 GMT"}, ("Q",)),
        ({"System Prompt": "S", "Prompt": "Q", "temperature": float("nan")}, ("S", "Q")),
        ({"prompt": "Hi", "messages": [USER], "prompt_id": "7", "turn": 1}, ("Hi",)),
        ({"conversation": "c-12", "prompt": '{"a": 1}'}, ('{"a": 1}',)),
        ({"messages": [USER], "request": {"ip": "x"}, "stream_options": {"a": 1}}, ("Hi",)),
        ({"messages": [USER], "tool_choice": "auto", "presence_penalty": 0, "top_p": 1}, ("Hi",)),
    ],
)
def test_what_is_no_part_of_the_prompt_needs_no_finding(row, texts):
    found = read_prompts([row])
    assert (found.prompts[0].texts, found.findings) == (texts, ())


@pytest.mark.parametrize(
    ("row", "named"),
    [
        ({"messages": [{**USER, "content": [IMAGE, {"type": "text", "text": "Hi"}]}]}, "image_url"),
        ({"prompt": "Hi", "images": ["a.png"]}, "images"),
        ({"question": "Hi", "context": "x"}, "context"),
        ({"question": "Hi", "choices": ["a", "b"]}, "choices"),
        ({"question": "Hi", "story": "Once upon a time there was a king."}, "story"),
        ({"question": "Hi", "candidate_passages": ["x"]}, "candidate_passages"),
        ({"messages": [USER], "stop_sequences": ["x"]}, "stop_sequences"),
        ({"messages": [USER], "prompt": "Other"}, "prompt"),
        ({"turns": ["Hi", "Again"]}, "turns"),
        ({"messages": [USER], "logit_bias": {"5": -100}}, "logit_bias"),
        ({"body": {"messages": [USER], "response_format": {"type": "json_object"}}}, "format"),
        ({"messages": [USER], "extra_body": {"repetition_penalty": 1.1}}, "repetition_penalty"),
        ({"input": "Hi", "tools": [{"type": "web_search"}]}, "not a function"),
        ({"url": "/v1/completions", "body": {"prompt": "Hi"}}, "raw form"),
    ],
)
def test_what_is_not_sent_is_counted(row, named):
    found = read_prompts([row, "Plain", row])
    assert said(found) == ["Hi", "Plain", "Hi"]
    message = message_of(found, "prompt-parts-left-out")
    assert named in message and "(2)" in message


def test_no_reply_is_scored_without_the_image_that_it_saw():
    row = chat("Hi", "Hello", [IMAGE, {"type": "text", "text": "What is it?"}], "A cat")
    found = read_conversations([row])
    assert [prompt.reply.text for prompt in found.prompts] == ["Hello"]
    assert "image_url" in message_of(found, "prompt-parts-left-out")


def test_a_rows_own_settings_are_kept():
    parts = [{"type": "text", "text": text} for text in "ab"]
    extra = {"top_k": 20, "min_p": 0.05, "chat_template_kwargs": {"enable_thinking": False}}
    row = chat(
        parts, temperature="0,6", top_p=0.9, seed=4, reasoning_effort="low", extra_body=extra
    )
    nested = {**row, "extra_body": None, "model_parameters": {"extra_body": extra}}
    assert read_prompts([nested]) == read_prompts([row])
    assert read_prompts([row]).prompts == (
        Prompt(
            ({"role": "user", "content": parts},),
            chat_template_kwargs={"enable_thinking": False, "reasoning_effort": "low"},
            sampling=Sampling(0.6, 0.9, 20, 4, 0.05),
        ),
    )


@pytest.mark.parametrize(
    "response",
    [
        {"choices": [{"message": {"content": "A", "reasoning": "R"}}]},
        {"choices": [{"message": {"content": "A", "reasoning_content": "R"}}]},
        {"message": {"role": "assistant", "content": "A", "thinking": "R"}, "done": True},
        {"content": [{"type": "thinking", "thinking": "R"}, {"type": "text", "text": "A"}]},
        [{"choices": [{"delta": delta}]} for delta in ({"reasoning": "R"}, {"content": "A"})],
        {
            "output": [
                {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "R"}]},
                {"role": "assistant", "content": [{"type": "output_text", "text": "A"}]},
            ]
        },
    ],
)
def test_only_the_response_is_the_models_own_and_is_not_taken_for_greedy(response):
    row = {"request": chat("Example", "Written by the client", "Q"), "response": response}
    (prompt,) = read_conversations([row]).prompts
    assert (prompt.reply, prompt.sampling) == (WrittenReply("A", "R", is_sampled=True), None)


def test_a_plain_pair_is_not_said_to_be_sampled_but_a_penalized_one_is():
    pairs = [{"prompt": "Q", "response": '{"error": "A"}'}, chat("Q", "A", presence_penalty=1.5)]
    replies = [prompt.reply for prompt in read_conversations(pairs).prompts]
    assert replies == [WrittenReply('{"error": "A"}'), WrittenReply("A", is_sampled=True)]


def test_failed_requests_are_counted_and_do_not_stop_the_run():
    failed = {"request": chat("a", "b", "c"), "response": {"error": {"code": 429}}}
    found = read_conversations([failed] * 9 + [chat("Q", "A")])
    assert said(found) == ["Q"]
    assert "failed (9)" in message_of(found, "prompt-parts-left-out")


def test_a_batchs_output_alone_is_refused_by_name():
    _, outputs = batch_halves(2)
    assert "batch's output" in refusal(read_prompts, outputs).message
    assert "batch's input" in refusal(read_conversations, outputs).fix


def batch_halves(count):
    rows = [traffic.batch(chat(f"Q{n}", f"A{n}"))[0] | {"custom_id": f"r{n}"} for n in range(count)]
    return [{"custom_id": x["custom_id"], "body": x.pop("body")} for x in rows], rows


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.parquet", "a.csv"])
def test_a_batchs_input_and_output_are_joined_in_any_order(saved, name):
    inputs, outputs = batch_halves(4)
    outputs[3] |= {"response": None, "error": {"code": "timeout"}}
    for both in (inputs + outputs[::-1], outputs + inputs):
        found = read_conversations(saved(both, name))
        assert [(*x.texts, x.reply.text) for x in found.prompts] == [
            (f"Q{n}", f"A{n}") for n in range(3)
        ]
        assert "failed (1)" in message_of(found, "prompt-parts-left-out")
        assert said(read_prompts(saved(both, name))) == ["Q0", "Q1", "Q2", "Q3"]


def test_a_large_batch_gives_the_sample_of_its_merged_rows():
    inputs, outputs = batch_halves(1100)
    merged = [asked | answer for asked, answer in zip(inputs, outputs, strict=True)]
    assert read_conversations(inputs + outputs[::-1], 9) == read_conversations(merged, 9)


def test_two_batches_with_the_same_ids_are_not_mixed_up():
    inputs, outputs = batch_halves(2)
    assert "repeats" in refusal(read_conversations, inputs * 2 + outputs * 2).message


@pytest.mark.parametrize("name", ["a.log", "a.jsonl"])
@pytest.mark.parametrize(
    "prefix",
    [
        "2026-01-01T10:00:00.123Z INFO ",
        "[2026-01-01 10:00:00,123] ",
        "Jan  1 10:00:00 host app[7]: ",
        "1767261600.5\t",
        "INFO:root:",
        "api-1  | ",
    ],
)
def test_a_log_gives_the_requests_after_its_prefixes(saved, name, prefix):
    logged = traffic.gateway(WEATHER) + traffic.gateway(SUMS)
    lines = ["Starting", *(prefix + json.dumps(row) for row in logged), prefix + '{"up": true}']
    assert read_conversations(saved("\n".join(lines).encode(), name)) == read_conversations(logged)


def test_sglangs_log_gives_each_chat_request_once_and_none_that_it_shortened(saved):
    templated = {"text": "<|im_start|>user\nHi", "sampling_params": {"temperature": 1}}
    events = [
        {"event": "request.received.openai", "obj": chat("Hi")},
        {"event": "request.received", "obj": templated},
        {"event": "request.finished", "obj": templated, "out": {"meta_info": {"prompt_tokens": 3}}},
        {"event": "request.received.openai", "obj": chat("a" * 1024 + "..." + "b" * 1024)},
        {"event": "request.received.openai", "obj": chat("Ho")},
    ]
    log = "".join(f"[2026-01-01 10:00:00] {json.dumps(event)}\n" for event in events)
    found = read_prompts(saved(log.encode(), "a.log"))
    assert said(found) == ["Hi", "Ho"]
    assert "line 4" in message_of(found, "rows-skipped")


@pytest.mark.parametrize(
    "line",
    [
        "(APIServer pid=1) INFO 01-01 10:00:00 [logger.py:9] Received request a: params: n=1.\n",
        "[2026-01-01 10:00:00] Receive: obj=GenerateReqInput(text='Hi')\n",
    ],
)
def test_a_log_without_json_is_not_taken_for_prompts(saved, line):
    assert "is a log" in refusal(read_prompts, saved(line.encode() * 3, "a.log")).message


def test_what_pandas_and_numpy_write(saved):
    columns = b'{"system":{"7":"S","3":null},"prompt":{"7":"a","3":"b"}}'
    cell = "[{'content': 'S', 'role': 'system'}\n {'content': 'a', 'role': 'user'}]"
    for data, name in ((columns, "a.json"), (f',prompt\n0,"{cell}"\n1,b\n'.encode(), "a.csv")):
        assert [x.texts for x in read_prompts(saved(data, name)).prompts] == [("S", "a"), ("b",)]


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("text", ["[]", "{}", "  def f():\n    pass\n", '[{"from": "Rome"}]'])
def test_a_text_stays_as_it_is_in_every_file(saved, name, text):
    rows = [{"id": 1, "prompt": text, "response": text}, {"id": 2, **chat(text, text)}]
    found = read_conversations(saved(rows, name)).prompts
    assert [(*x.texts, x.reply.text) for x in found] == [(text, text)] * 2


def test_bad_rows_are_named_and_skipped(saved):
    good = jsonl(NUMBERED[:5])
    data = b'": "the end of a line"}\n' + good + b'{"prompt": 5}\n' + good + b'{"prompt": "cut'
    for name in ("a.jsonl", "a.log"):
        for limit, count in ((None, 10), (1, 1)):
            found = read_prompts(saved(data, name), limit)
            assert (len(found.prompts), found.findings[0].code) == (count, "rows-skipped")
            assert all(f"line {n}," in found.findings[0].message for n in (1, 7, 13))


def test_a_first_row_that_looks_like_a_documents_start_is_only_a_bad_row(saved):
    assert said(read_prompts(saved(b'{"messages": [\n' + jsonl(NUMBERED[:2])))) == ["0", "1"]


def test_a_large_list_is_read_as_a_small_one_is(saved):
    items = b'{"prompt": "caf\xe9", "cost": NaN}, "\\udc00", "b", "c"'
    small, large, wrapped = (
        read_prompts(saved(data, "a.json"))
        for data in (
            b"[%b]" % items,
            b"[%b%b]" % (b" " * (2**22 - 9), items),
            b'{"object": "list", "data": [%b%b], "more": false}' % (items, b" " * 2**22),
        )
    )
    assert said(small) == said(large) == said(wrapped) == ["café", "b", "c"]
    for data in (b"[" * 2**22, b'["a"%b] ["b"]' % (b" " * 2**22)):
        assert refusal(read_prompts, saved(data, "a.json")).code == "prompts-invalid"


def test_too_many_bad_rows_stop_the_run_at_once():
    assert refusal(read_prompts, ["a", "b", {"text": "c"}] * 10).code == "prompts-invalid"
    unanswered = iter(NUMBERED)
    assert refusal(read_conversations, unanswered).code == "text-invalid"
    assert next(unanswered)


@pytest.mark.parametrize("name", ["a.jsonl.gz", "large.json", "a.parquet"])
def test_a_file_that_is_cut_short_is_refused(saved, name):
    assert "cut short" in refusal(read_prompts, saved(FILES[name](NUMBERED)[:-20], name)).message


def test_windows_1252_is_said_to_be_assumed_and_other_code_pages_are_refused(saved):
    found = read_prompts(saved("prompt\r\nIt\u2019s a café.\r\n".encode("cp1252"), "a.csv"))
    assert said(found) == ["It\u2019s a café."]
    assert "assumed" in message_of(found, "text-encoding")
    for text, encoding in (("你好吗", "gbk"), ("Привет", "cp1251"), ("こんにちは", "cp932")):
        path = saved(f"prompt\r\n{text}\r\n".encode(encoding), "a.csv")
        assert refusal(read_prompts, path).code == "text-encoding"


def test_a_quote_between_tabs_is_kept(saved):
    data = b'id\tprompt\n1\t"Hello" means what?\n2\t"Two\nlines"\n'
    assert said(read_prompts(saved(data, "a.tsv"))) == ['"Hello" means what?', "Two\nlines"]


@pytest.mark.slow
def test_a_sample_depends_on_the_seed_and_not_on_the_format(saved):
    sample = read_prompts(NUMBERED, 20, seed=1)
    assert "3,000 rows" in message_of(sample, "prompts-sampled")
    assert len(set(said(sample))) == 20 and said(sample) != said(read_prompts(NUMBERED, 20))
    for name in ("a.jsonl.gz", "large.json", "a.parquet", "a.csv"):
        assert read_prompts(saved(NUMBERED, name), 20, seed=1).prompts == sample.prompts


def test_a_sample_is_uniform():
    drawn = [text for seed in range(3) for text in said(read_prompts(NUMBERED, 400, seed))]
    sixths = Counter(int(text) // 500 for text in drawn)
    assert all(160 < sixths[n] < 240 for n in range(6))


def test_without_a_limit_only_large_traffic_is_sampled():
    whole = read_prompts(NUMBERED[:1000])
    assert (len(whole.prompts), whole.findings) == (1000, ())
    sample = read_prompts(NUMBERED[:1001])
    assert sample.prompts == read_prompts(NUMBERED[:1001], 200).prompts
    assert "200 prompts" in message_of(sample, "prompts-sampled")
    long = [chat(*(f"{n} {at}" for at in range(40))) for n in range(51)]
    assert len(read_conversations(long).prompts) == 200


def test_the_limit_counts_turns_from_many_conversations():
    found = read_conversations([chat(*(f"{n} {at}" for at in range(40))) for n in range(30)], 10)
    assert len(found.prompts) == 10
    assert len({prompt.conversation for prompt in found.prompts}) > 4
    assert {refusal(read_prompts, None, limit).code for limit in (0, -1)} == {"option-invalid"}


def test_rows_are_grouped_by_a_field():
    given = [
        {"meta": json.dumps({"app": "mail"}), "body": chat("a", model="m")},
        {"meta": {"app": 7}, "prompt": "b"},
        "c",
    ]
    assert [x.group for x in read_prompts(given, by="meta.app").prompts] == ["mail", "7", None]
    assert [x.group for x in read_prompts(given, by="Model").prompts] == ["m", None, None]
    assert "meta.app" in refusal(read_prompts, given, by="app").fix


def test_rows_come_in_order_and_one_at_a_time(saved):
    stream = rows(saved(gzip.compress(jsonl(NUMBERED[:2]) + b"{broken\n"), "a.gz"))
    assert [next(stream), next(stream)] == NUMBERED[:2]
    assert refusal(next, stream).code == "json-invalid"
