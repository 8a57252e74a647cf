"""What is read from a launch line, and what is refused."""

import shutil
import subprocess
from dataclasses import asdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dflash_forge import ForgeError
from dflash_forge.engines.launch.read import read_launch_line
from dflash_forge.engines.launch.scripts.bash import parse_script
from dflash_forge.rules.launch import summary_of, unread_parts
from tests.support.launch_lines import LINES


@pytest.mark.parametrize("name", LINES)
def test_a_line_is_read(name):
    expected = asdict(LINES[name])
    read = asdict(summary_of(read_launch_line(expected.pop("text"))))
    del expected["replaced"]
    assert read == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "starts none"),
        ("ollama run qwen", "starts none"),
        ("echo vllm serve a/b", "starts none"),
        ("vllm serve a/b -sc '{", "quote that is not closed"),
        ("vllm serve a/b & vllm serve c/d", "starts 2 servers"),
        ("vllm serve a/b \u2013tp 2", "typographic"),
        ("vllm serve a/b -sc \u2018{}\u2019", "typographic"),
        ("if true; then\nvllm serve a/b", "not valid bash at line 1"),
        ("vllm serve a/b " + "-x " * 10_000, "longer than"),
    ],
    ids=lambda value: value[:30],
)
def test_other_text_is_refused_with_its_cause(text, cause):
    with pytest.raises(ForgeError, match=cause):
        read_launch_line(text)


@pytest.mark.parametrize(
    "text",
    [
        'vllm serve a/b "$@"',
        'A=(); if x; then A+=(--dtype half); fi; vllm serve a/b "${A[@]}"',
        'if x; then A=(-tp 2); else A=(); fi; vllm serve a/b "${A[@]}"',
    ],
)
def test_flags_that_depend_on_how_a_script_runs_are_not_guessed(text):
    line = read_launch_line(text)
    assert [finding.code for finding in unread_parts(line)] == ["launch-line-partly-read"]
    assert list(line.flags) == ["--model"]


def test_a_variable_that_is_left_to_an_inner_shell_is_named_as_typed():
    line = read_launch_line(r'tmux new -d "vllm serve a/b -tp \$FORGE_TEST_GPUS"')
    assert line.hidden_flags == ["$FORGE_TEST_GPUS"]


def test_a_page_s_prose_and_placeholders_are_no_obstacle():
    line = read_launch_line(
        "Here's mine (2 GPUs):\n```sh\nvllm serve <model> -tp 2 --port <n>\n```"
    )
    assert (line.target, line.tensor_parallel) == ("<model>", 2)


@pytest.mark.parametrize(
    "text",
    ["$ vllm serve \\\n> a/b -tp 2", "vllm serve a/b \\\n> -tp 2", "> vllm serve a/b -tp 2"],
)
def test_a_terminal_s_second_prompt_is_no_redirection(text):
    assert [word.value for word in read_launch_line(text).arguments] == ["a/b", "-tp", "2"]


def test_nothing_in_a_line_is_run(tmp_path):
    line = read_launch_line(f"touch {tmp_path}/a; vllm serve $(touch {tmp_path}/b) -tp `nproc`")
    assert (line.target, line.tensor_parallel) == (f"$(touch {tmp_path}/b)", None)
    assert not any(tmp_path.iterdir())


def test_a_variable_in_front_is_the_server_s_and_not_the_line_s():
    line = read_launch_line("FORGE_TEST_MODEL=a/b vllm serve $FORGE_TEST_MODEL")
    assert line.target == "$FORGE_TEST_MODEL"
    assert line.flags["FORGE_TEST_MODEL"] == "a/b"


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_words_are_those_that_bash_makes():
    text = r"""A='x y'; B=z; printf '%s\0' a\ b "c\"d" 'e\f' "g\h" "$A" ${B}/1 "${C:-w}" '$B' \$B \
        "i\
j" k#l "" --m="n o"'p' # comment"""
    printed = subprocess.run(["bash", "-c", text], capture_output=True, text=True, env={}).stdout
    words = parse_script(text, {}).commands[-1].words[2:]
    assert [word.value for word in words] == printed.split("\0")[:-1]


BASH_PIECES = (
    "vllm serve", "sglang serve", "llama-server", "docker run", "bash -c", "vllm/vllm-openai",
    "-sc", "-sc.model", "-tp", "-v", "--mount", "--model", "--entrypoint", "-e", "cd", "export",
    "a/b", "{}", "[1]", "A=1", "$A", "${", "$(", *")`'\"\\\n#;>=",
)  # fmt: skip
OTHER_STARTS = ("$a = 1\n", "@echo off\n", "[Service]\nExecStart=")
OTHER_PIECES = (
    "vllm serve", "-tp", "$a", "@a", "+=", "param", "set A=", "%A%", "cd", *"@(){},'\"`^\\\n;&=",
)  # fmt: skip


def runs_of(pieces):
    gaps = st.sampled_from([" ", ""])
    return st.builds(str.join, gaps, st.lists(st.sampled_from(pieces), max_size=10))


TEXTS = {
    "bash": st.builds("{} {}".format, st.sampled_from(BASH_PIECES), runs_of(BASH_PIECES)),
    "others": st.builds(
        "{}{} vllm serve a/b".format, st.sampled_from(OTHER_STARTS), runs_of(OTHER_PIECES)
    ),
}


@pytest.mark.parametrize("language", TEXTS)
@given(st.data())
def test_any_text_is_read_or_refused(language, data):
    try:
        line = read_launch_line(data.draw(TEXTS[language]))
    except ForgeError as failure:
        assert failure.finding.code == "launch-line-unreadable"
    else:
        assert summary_of(line).engine == (line.engine.name if language == "bash" else "vllm")
