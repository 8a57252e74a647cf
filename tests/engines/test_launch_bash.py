"""What is read from a script, against what bash gives a stand-in for the server."""

import json
import random
import re
import shutil
import subprocess
from contextlib import nullcontext
from pathlib import Path

import pytest

from dflash_forge import ForgeError
from dflash_forge.engines.launch.read import read_launch_line
from dflash_forge.engines.launch.scripts.bash_tree import parse
from dflash_forge.engines.launch.switch import switched
from dflash_forge.rules.launch import unread_parts
from tests.support.launch_lines import SPEC

BASH = shutil.which("bash")
pytestmark = pytest.mark.skipif(not BASH, reason="needs bash")

ESCAPED = SPEC.replace('"', '\\"').replace("a/d", "$D")
WRAPPERS = {"sudo": "", "nohup": "", "srun": "shift;", "timeout": "shift;", "tmux": ""}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Only stand-ins and a few harmless programs are on the path."""
    monkeypatch.chdir(tmp_path)
    (programs := tmp_path / "bin").mkdir()
    bodies = {name: f'{first} "$@"' for name, first in WRAPPERS.items()}
    bodies |= dict.fromkeys(("pkill", "docker", "curl", "ps", "module", "succeeds"), ":")
    bodies |= {"vllm": 'printf "%s\\0" "$@" > "$LOG"', "fails": "exit 1", "tmux": 'eval "${@: -1}"'}
    for name, body in bodies.items():
        (programs / name).write_text(f"#!{BASH}\n{body}\n")
        (programs / name).chmod(0o755)
    for name in ("bash", "cat", "env", "grep", "dirname", "xargs", "echo"):
        (programs / name).symlink_to(shutil.which(name))
    Path("vars.env").write_text("# the lab's\nTP=2\nexport D='a/d'\nHF_TOKEN=hunter2hunter2\n")
    Path("spec.json").write_text(SPEC + "\n")
    return tmp_path


def given_by_bash(text):
    (log := Path("log").absolute()).unlink(missing_ok=True)
    (script := Path("serve.sh")).write_text(f"{text}\nwait\n")
    environment = {"PATH": str(Path("bin").absolute()), "LOG": str(log)}
    subprocess.run([BASH, script], env=environment, timeout=20, capture_output=True)
    return log.read_text().split("\0")[1:-1] if log.exists() else None


EDITABLE = {
    "here-document": f"cat <<EOF\nDon't\nvllm serve x\nEOF\nvllm serve a/b -sc '{SPEC}'",
    "JSON from a here-document": "D=a/d\nS=$(cat <<EOF\n"
    + SPEC.replace("a/d", "${D}")
    + '\nEOF\n)\nvllm serve a/b -sc "$S"',
    "JSON by read": f"read -r -d '' S <<-'END' || true\n\t{SPEC}\n\tEND\nvllm serve a/b -sc \"$S\"",
    "printf": "S=$(printf '" + SPEC.replace("a/d", "%s") + "' a/d)\nvllm serve a/b -sc \"$S\"",
    "JSON from a file": 'vllm serve a/b -sc "$(cat spec.json)"',
    "arrays": f"A=(-tp 2)\nA+=(-sc '{SPEC}')\n"
    f"C=(vllm serve a/b \"${{A[@]}}\")\n\"${{C[@]}}\" -O3",
    "empty array": 'A=()\nvllm serve a/b ${A[@]+"${A[@]}"} "${A[@]}" ${X:+--seed "$X"}',
    "functions": 'log() { echo "$*"; }\nold() { vllm serve c/d; }\n'
    'serve() { local m=$1; shift; log vllm serve; exec vllm serve "$m" "$@"; }\n'
    'main() { serve a/b -tp 2; }\nmain "$@"',
    "prefixes": "sudo env A=1 nohup timeout 5 vllm serve a/b > out 2>&1 -tp 2 &",
    "stops the old one": "sudo pkill -f vllm.entrypoints.openai.api_server\n"
    "docker rm -f llama-server\ndocker logs llama-server -f\nps ax | grep 'vllm serve'\n"
    "vllm serve --help\nvllm serve a/b &\nuntil curl -sf x; do sleep 1; done",
    "SLURM": "#!/bin/bash\n#SBATCH --comment=it's\nmodule load cuda\nD=a/d\nM=a/b\n"
    f"srun -n1 bash -c \"vllm serve $M -sc '{ESCAPED}'\"",
    "tmux": 'M=a/b\ntmux new -d "vllm serve $M -tp 2"',
    "if": 'if [ "${BIG:-1}" = 1 ]; then T=2; else T=1; fi\nvllm serve a/b -tp $T',
    "case": 'case "${MODE:-big}" in\n  s*|b*) T=2 ;;\n  *) T=1 ;;\nesac\nvllm serve a/b -tp $T',
    "&&": 'T=2\n[ -n "$ONE_GPU" ] && T=1\n[[ -z $M ]] && M=a/b\nvllm serve $M -tp $T',
    "source": f'TP=1\n[ -f .env ] && . .env\nsource ./vars.env\n'
    f'vllm serve a/b -tp $TP -sc "{ESCAPED}"',
    "export from a file": "export $(grep -v '^#' vars.env | grep -v export | xargs)\n"
    "vllm serve a/b -tp $TP",
    "options": 'T=2\nwhile [[ $# -gt 0 ]]; do case $1 in\n -t) T=$2; shift 2;;\nesac; done\n'
    'while getopts t: o; do T=$OPTARG; done\nfor a in "$@"; do T=1; done\nvllm serve a/b -tp $T',
    "a server in each branch": 'if [[ ${FAST:-no} == y* ]]; then exec vllm serve c/d; fi\n'
    'vllm serve a/b',
    "guards": ': "${M:=a/b}"\ncommand -v vllm >/dev/null || { echo no; exit 1; }\n'
    "fails && { M=c/d; exit 1; }\nvllm serve $M",
    "restart loop": "while true; do vllm serve a/b -tp 2; break; done",
    "a script in a here-document": "bash <<'END'\nT=2\nvllm serve a/b -tp $T\nEND",
    "comments in backquotes": "vllm serve a/b `# the model` \\\n  -tp 2 `# it's big`\\\n  --port 1",
    "tight breaks": 'vllm serve "a/b"\\\n  -tp 2\\\n  --served-model-name gr\u00f6\\\n\u00dfe',
    "a redirection on its own line": "vllm serve a/b \\\n  > out 2>&1",
    "a choice that is printed": 'vllm serve a/b -tp $([ -n "$X" ] && echo 1 || echo 2)',
    "several declarations": 'T=2\nexport T=1 U=$T\ndeclare -p U\nvllm serve a/b -tp $U',
    "set --": 'set -- -tp 2\nvllm serve a/b "$@"',
    "words after bash -c": """bash -c 'M=$1; shift; vllm serve $M "$@"' sh a/b -tp 2""",
    "the same without quotes": "bash -c 'vllm serve $@' sh a/b -tp 2",
    "flags in a variable": 'F="-tp 2  --port 1"\nvllm serve a/b $F',
}  # fmt: skip
ASSEMBLED = {
    "eval": f'D=a/d\nC="vllm serve a/b"\nC+=" -sc \'{ESCAPED}\'"\neval "$C"',
    "bash -c": f'D=a/d\nC="vllm serve a/b -sc \'{ESCAPED}\'"\nbash -c "$C"',
    "flags in a variable": 'F="--spec-method dflash --spec-model a/d"\nvllm serve a/b $F',
    "a flag apart from its value": "A=(--spec-method)\nB=1\nvllm serve a/b ${A[@]} mtp",
    "here-document": "M=a/b\nbash <<END\nvllm serve $M\nEND",
}
SCRIPTS = EDITABLE | {f"assembled: {name}": text for name, text in ASSEMBLED.items()}


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_is_read_as_bash_runs_it(name):
    line = read_launch_line(SCRIPTS[name])
    assert [word.value for word in line.arguments] == given_by_bash(SCRIPTS[name])
    assert not [each for each in unread_parts(line) if each.severity != "info"]


@pytest.mark.parametrize("name", EDITABLE)
def test_an_edited_script_gives_the_new_drafter_and_all_else_as_before(name, folder):
    line = read_launch_line(EDITABLE[name])
    after = given_by_bash(switched(line, folder / "it's new", 15, "")[0].text)
    at = next(at for at, word in enumerate(after) if word.startswith("{"))
    assert json.loads(after[at])["model"] == str(folder / "it's new")
    before = [word for word in given_by_bash(line.text) if word not in ("-sc", SPEC)]
    assert after[: at - 1] + after[at + 1 :] == before


@pytest.mark.parametrize("name", ASSEMBLED)
def test_words_without_a_place_of_their_own_are_not_edited(name, folder):
    with pytest.raises(ForgeError, match="cannot be edited safely"):
        switched(read_launch_line(ASSEMBLED[name]), folder / "new", 15, "")


@pytest.mark.parametrize(
    "start",
    [
        "T=1; if succeeds; then T=2; fi",
        "T=1; succeeds && T=2",
        "T=1; fails || T=2",
        "case $(hostname) in a) T=1;; *) T=2;; esac",
        "T=1; for f in *.gguf; do T=2; done",
        "T=1; while succeeds; do T=$U; U=2; done",
        "T=1; source absent.env",
        "T=1; source /dev/null",
        "T=1; ((T *= 2))",
        "T=1; : $((++T))",
        "T=1; let T+=1",
        "T=1; read T",
        "T=1; printf -v T %d 2",
        "T=1; case a in a) ;& b) T=2;; esac",
        "T=12; T=${T#1}",
        'T=$([ -n "$X" ] && echo 2)',
        "T=$(for n in 1 2; do printf 1; done)",
        "T=1; X=; [ -n $X ] && T=2",
        'T=1; eval "$(settings)"',
        'T=1; [ "$HOST_KIND" = big ] && T=2',
        'T=1; [ -n "$HF_TOKEN" ] && T=2',
        "T=1; f() { succeeds && return; T=2; }; f",
    ],
)
def test_what_depends_on_the_run_is_reported_and_not_guessed(start):
    line = read_launch_line(f"{start}\nvllm serve a/b -tp $T")
    assert line.tensor_parallel is None
    assert "launch-line-partly-read" in [f.code for f in unread_parts(line) if f.severity != "info"]


def test_a_hidden_shorthand_for_a_speculative_setting_is_reported():
    line = read_launch_line("N=$((8 - 1))\nvllm serve a/b --spec-tokens $N")
    assert [finding.code for finding in unread_parts(line)] == ["launch-line-partly-read"]


def test_servers_in_branches_that_cannot_be_told_are_named_by_their_lines():
    with pytest.raises(ForgeError, match=r"2 servers that differ \(at lines 2, 4"):
        read_launch_line("if succeeds; then\n vllm serve a/b\nelse\n vllm serve c/d\nfi")


def test_a_server_that_needs_an_argument_is_still_found():
    text = 'case "$1" in\n start) vllm serve a/b;;\n *) echo usage; exit 1;;\nesac'
    assert read_launch_line(text).target == "a/b"


def test_nothing_of_a_sourced_file_is_shown():
    Path("more.env").write_text('PASS=opensesame\nKEYS=(--api-key opensesame)\nF="--api-key $PASS"')
    text = '. vars.env; . more.env; vllm serve a/b --x $HF_TOKEN --y $PASS "${KEYS[@]}" $F'
    line = read_launch_line(text)
    shown = f"{line.words} {list(unread_parts(line))} {line.quote('--x')}"
    assert "hunter2" not in shown and "opensesame" not in shown


def test_a_script_finds_files_beside_itself(folder):
    (folder / "ops").mkdir()
    Path("ops/own.env").write_text("T=4")
    here = 'HERE="$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)"'
    Path("ops/run.sh").write_text(f'{here}\nsource "$HERE/own.env"\nvllm serve a/b -tp $T')
    assert read_launch_line("ops/run.sh").tensor_parallel == 4


@pytest.mark.parametrize(
    "script",
    ["f0() { :; }\n" + "".join(f"f{n + 1}() {{ f{n}; f{n}; }}\n" for n in range(30)) + "f30\n",
     "{ " * 2000, "X='eval $X'; eval $X\n"],
    ids=["calls", "braces", "eval"],
)  # fmt: skip
def test_a_script_without_end_is_refused(script):
    with pytest.raises(ForgeError) as failure:
        read_launch_line(f"{script}vllm serve a/b")
    assert failure.value.finding.code == "limit-exceeded"


def generated(seed):
    pick = random.Random(seed).choice

    def value():
        name = pick("ABC")
        return pick(
            ["1", "x", "'p q'", '""', f"${name}", f'"${name}"', f"a/${{{name}}}-$B.gguf", "p\\ q",
             f'"${{{name}:-d e}}"', f"${{U:-{pick('12')}}}", f"${{{name}:+y}}", f'"\\"${name}\\$"',
             f"${{{name}%x}}", f'"$(echo "${name}")"', '"${L[0]:-}"', "${#L[@]}"]
        )  # fmt: skip

    def condition():
        name = pick("ABC")
        return pick(
            ["succeeds", "fails", "true", "false", f'[ "${name}" = 1 ]', f'[ -z "${name}" ]',
             f"[[ ${name} == p* || -n $U ]]", f'! test "${name}" != x', "[ -f vars.env ]", "g"]
        )  # fmt: skip

    def statement(depth, calls=True):
        name = pick("ABC")
        simple = [f"{name}={value()}", f"{name}+={value()}", f"export {name}={value()}",
                  f"L+=({value()} {value()})", f"L=({value()})", f"{name}=9 true"]  # fmt: skip
        if depth == 0:
            return pick(simple + [f"f {value()}"] * calls)
        jump = pick(["break", "continue"])
        one, other = statement(depth - 1, calls), statement(pick(range(depth)), calls)
        return pick(
            [one, f"if {condition()}; then {one}; else {other}; fi", f"( {one} )",
             f"if {condition()}; then {one}; elif {condition()}; then {other}; fi",
             f"{condition()} && {{ {one}; }} || {{ {other}; }}", f"{{ {one}; }} | cat",
             f"case ${name} in 1|x) {one} {pick([';;', ';&', ';;&'])} p*) {other};; esac",
             f"for {name} in 1 x; do {one}; done", f"while fails; do {one}; done",
             f"for i in 1 2; do {one}; {condition()} && {jump}; {other}; done"]
        )  # fmt: skip

    functions = [
        'g() { [ "$A" = x ] && return 1; return 0; }',
        f'f() {{ local A="${{1:-}}"; {statement(1, False)}; {condition()} && return; B=$A; }}',
    ]
    body = [statement(pick([0, 1, 2])) for _ in range(4)]
    server = f'vllm serve "$A" "$B" "$C" {value()} "${{L[@]}}"'
    return "\n".join(["A=1 B=x C='p q'; L=(l)", *functions, *body, server])


@pytest.mark.parametrize(
    "first", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 3))]
)
def test_no_word_of_a_generated_script_is_read_wrongly(first):
    seeds = range(15) if first == 0 else range(100 * first, 100 * first + 100)
    told = 0
    for seed in seeds:
        text = generated(seed)
        given, read = given_by_bash(text), read_launch_line(text).arguments
        known = next((at for at, word in enumerate(read) if not word.is_known), None)
        assert [word.value for word in read[:known]] == given[:known], text
        for word, truth in zip(read[:3], given[:3], strict=True):
            assert word.value == truth or not word.is_known, text
        told += sum(word.is_known for word in read[:3])
    assert told > 1.5 * len(seeds)  # half of the variables


GRAMMAR = [
    "a=(b [1]=c # d\n e) f[${#f[@]}]+=g", "a <<A <<-'B' |\n$(b)`\nA\n\t'\n\tB\nc",
    "a $(case b in b) c;; (d|e) ;; esac) <(f) >(g) 2>&1 {h}>i &>>j <<<k",
    "for ((i = (1); i < 2; i++)) { a; }; for b do c; done; select d in e; do f; done",
    "function a { b; } > c; d-e() (f); function g() if h; then i; fi",
    "[[ ! ( a < b || -f c ) &&\n d =~ ^(e|f g)$ && h == @(i|j) ]]",
    "! time -p a |& b && { c & } || until d; do e; done < f",
    "a \"${b:-\"c)\"}\" ${d//\\}/'}'} $'e\\'' $((1 << (2))) \"$(f \")\")\" `g \\`h\\`` $",
    "a if then } ]] b#c; if { d; } then e; elif f; then g; else h; fi",
]  # fmt: skip


@pytest.mark.parametrize("text", GRAMMAR)
def test_a_script_that_is_cut_short_is_valid_where_bash_says_so(text):
    for end in [found.end() for found in re.finditer(r"\S+", text)]:
        check = [BASH, "-O", "extglob", "-n", "-c", text[:end]]
        complaint = subprocess.run(check, capture_output=True).stderr
        assert not (complaint and end == len(text))
        with pytest.raises(ForgeError, match=r"line \d") if complaint else nullcontext():
            parse(text[:end])
