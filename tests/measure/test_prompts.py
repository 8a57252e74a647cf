import pytest

from dflash_forge import ForgeError
from dflash_forge.core import limits
from dflash_forge.measure import prompt_files
from dflash_forge.measure.prompts import Prompt


def read_prompts(given):
    return list(prompt_files.read_prompts(given).prompts)


BOTH = [Prompt.from_text("Add 2, 3"), Prompt.from_text("Café?")]
CHAT = (
    '{"messages": [{"role": "user", "content": "Café?"}, {"role": "assistant", "content": "Ja"}]}'
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["prompts.txt", "prompts"])
@pytest.mark.parametrize(
    "text",
    [
        "Add 2, 3\r\n\r\n  Café?  \r\n",
        '["Add 2, 3", "Café?"]',
        '// mine\n[\n  "Add 2, 3", // sums\n  "Café?",\n]',
        '"Add 2, 3"\n\n"Café?"\n',
        '# mine\n{"prompt": "Add 2, 3"},\n' + CHAT,
        '[{"prompt": "Add 2, 3"},\n' + CHAT + "]",
    ],
)
def test_every_format_gives_the_same_prompts(tmp_path, text, name, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert read_prompts(tmp_path / name) == BOTH


def test_plain_text_may_start_like_json_or_a_comment(tmp_path):
    lines = ["[INST] hello", '"To be" is from which play?', "# Write a heading like this one"]
    (tmp_path / "p.txt").write_text("\n".join(lines))
    assert read_prompts(tmp_path / "p.txt") == [Prompt.from_text(line) for line in lines]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("\n\n", "empty"),
        ("[]", "no prompt"),
        ('["a", 5]', "item 2"),
        ('["a", " "]', "empty prompt"),
        ('["a" "b"]', "not valid JSON"),
        ('{"prompt": "a"}\n\n{"text": "b"}', "line 3"),
        ('{"messages": [{"role": "user"}]}', "content"),
        ('["' + "a" * (limits.PROMPT_CHARACTERS + 1) + '"]', "longer than"),
        ('"a"\n"' + "a" * (limits.ROW_CHARACTERS + 2**22), "more than"),
    ],
    ids=range(9),
)
def test_bad_prompt_files_name_the_place(tmp_path, text, words):
    (tmp_path / "p.json").write_text(text)
    with pytest.raises(ForgeError, match=words):
        read_prompts(tmp_path / "p.json")


def read(tmp_path, name, text):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_prompts(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.csv", 'id,prompt\r\n1,"Add 2, 3"\r\n,\r\n2,Café?\r\n'),
        ("p.csv", '\ufeff"Prompt";"act"\nAdd 2, 3;a\nCafé?;b'),
        ("p.csv", "My prompts\n\nprompt\nAdd 2, 3\nCafé?"),
        ("p.tsv", "question\tanswer\nAdd 2, 3\t5\nCafé?\t"),
        ("p.txt", 'prompt,kind\n"Add 2, 3",maths\nCafé?,chat'),
        ("p.jsonl", '{"turns": ["Add 2, 3", "Now double it"]}\n{"turns": ["Café?"]}'),
        ("p.json", '{"prompts": ["Add 2, 3", "Café?"]}'),
        ("p.json", '{\n "problem": "Add 2, 3"\n}\n{\n "problem": "Café?"\n}\n'),
        ("p.csv", 'id, prompt\n1, "Add 2, 3"\n2, Café?'),
        ("p.csv", "sep=;\r\nid;Prompt\r\n1;Add 2, 3\r\n2;Café?\r\n".encode("cp1252")),
        ("p.txt", 'id\tprompt\r\n1\t"Add 2, 3"\r\n2\tCafé?\r\n'.encode("utf-16")),
    ],
)
def test_tables_and_benchmarks_give_the_same_prompts(tmp_path, name, text):
    assert read(tmp_path, name, text) == BOTH


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.jsonl", '{"system": "Be brief", "prompt": "a\\nb"}'),
        ("p.jsonl", '{"system": "Be brief", "messages": [{"role": "user", "content": "a\\nb"}]}'),
        ("p.csv", 'system,prompt\nBe brief,"a\nb"'),
    ],
)
def test_a_system_key_becomes_the_first_message(tmp_path, name, text):
    (prompt,) = read(tmp_path, name, text)
    assert [tuple(each.values()) for each in prompt.messages] == [
        ("system", "Be brief"),
        ("user", "a\nb"),
    ]


@pytest.mark.parametrize(
    "lines",
    [
        [r'"C:\new"', '"b"'],
        ['"a"', "# a heading", '"b"'],
        ['"Yes" or "no"'],
        ["- one", "- two"],
        ["Rest your mind, body, and soul", "How?"],
        ['Turn into YAML: {"question": "a"}', "Convert 10:30:00 to seconds"],
        ["x = [1, 2]", "['a'] is of which type?"],
    ],
)
def test_plain_text_is_taken_literally(tmp_path, lines):
    assert read(tmp_path, "p.txt", "\n".join(lines)) == [Prompt.from_text(each) for each in lines]


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("p.yaml", "- a\n- b", "is YAML"),
        ("p.txt", "prompts:\n  - a", "is YAML"),
        ("p.txt", r"{\rtf1\ansi a}", "RTF"),
        ("p.txt", "['a',\n 'b']", "is Python"),
        ("p.txt", 'PROMPTS = [\n    "a",\n]\n', "is Python"),
        ("p.xlsx", b"PK\x03\x04\xff", "spreadsheet"),
        ("p.csv", "id,text\n1,a", "no header names"),
        ("p.csv", "id,prompt\n1,a\n2,b, c", "line 3, has 3 cells"),
        ("p.csv", 'id,prompt\n1,"a\n2,b', "not valid CSV"),
        ("p.json", '{"system": "a", "messages": [{"role": "system", "content": "b"}]}', "Keep one"),
        ("p.csv", "```csv\nprompt\nAdd 2 and 3\n```\n", "code fence"),
    ],
)
def test_other_formats_are_refused_by_name(tmp_path, name, text, words):
    with pytest.raises(ForgeError, match=words):
        read(tmp_path, name, text)


def test_a_list_holds_what_a_file_may():
    assert read_prompts(["Add 2, 3", {"messages": BOTH[1].messages}]) == BOTH
    with pytest.raises(ForgeError, match=r"prompts\[1\] is not a prompt"):
        read_prompts(["a", {"text": "b"}])
