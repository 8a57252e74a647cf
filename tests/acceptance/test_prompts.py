import pytest

from dflash_forge import ForgeError
from dflash_forge.acceptance.prompts import Prompt, read_prompts
from dflash_forge.io import limits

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
        ('{"prompt": "a"}\n\n{"question": "b"}', "line 3"),
        ('{"messages": [{"role": "user"}]}', "content"),
        ('["' + "a" * (limits.PROMPT_CHARACTERS + 1) + '"]', "longer than"),
        ('"a"\n' * (limits.PROMPTS + 1), "more than"),
    ],
    ids=range(9),
)
def test_bad_prompt_files_name_the_place(tmp_path, text, words):
    (tmp_path / "p.json").write_text(text)
    with pytest.raises(ForgeError, match=words):
        read_prompts(tmp_path / "p.json")
