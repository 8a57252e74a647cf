"""Every command and flag that a message, a help text or a page of the manual names, parses."""

import inspect
import re
import shlex
from pathlib import Path

import pytest
import typer

from dflash_forge.cli.app import build_app
from dflash_forge.cli.arguments import COMMANDS
from dflash_forge.core.advice import NextSteps
from tests.support.messages import HOLE, all_messages, built_commands, messages_of

pytestmark = pytest.mark.slow  # it parses the whole package

ROOT = Path(__file__).parents[2]
PARSERS = typer.main.get_command(build_app([])).commands
FLAGS = {
    name: {"--help", "-h", *(flag for each in parser.params for flag in each.opts)}
    | {flag for each in parser.params for flag in each.secondary_opts}
    for name, parser in PARSERS.items()
}
OURS = set().union(*FLAGS.values())
FLAG = re.compile(rf"(?<![\w\]){HOLE}-])(--[a-z][a-z0-9-]*|-[a-z][a-z]?)(?![\w-])")
COMMAND = re.compile(r"(?:^ *(?:\$ )?|`|: |; )dflash-forge ([a-z][^`;\n]*)", re.MULTILINE)
OTHER_PROGRAMS = re.compile(
    r"pip install|hf download|llama-[a-z]+|llama.cpp|ln -s|nvidia-smi|Start (it|…) with"
)
# Shared functions, classes and constants whose message only a command with the flag can print.
BEHIND_A_FLAG = {
    "--set": {
        "apply_overrides",
        "_field_name",
        "_typed",
        "_check_against_shapes",
        "window_refusal",
    },
    "--command": {"read_launch_line", "parse_script", "_refusals"},
    "--no-references": {"as_published"},
    "--force": {"Output"},  # validate --fix always replaces
    "--target-gguf": {"Plan"},  # tune takes the launch line, and none of the findings
    "--against": {"Gates"},  # compare always has another side
    "--watch": {"_probed"},  # about the probe that wrote a report
    # export reads no text, and validate only that of a saved trace.
    **{flag: {"_FOR_OWN_TEXT", "Entry", "Chat", "Suite"} for flag in ("--prompts", "--thinking")},
    "--max-new-tokens": {"run_live", "TextOptions", "require_room"},
    "--context": {"ladder", "require_room", "TextOptions"},
    **{flag: {"TextOptions"} for flag in ("--save-trace", "--trace")},
    **{flag: {"_Reader", "choose_prompts"} for flag in ("--by", "--limit")},
    "--reasoning-effort": {"thinks"},
    "--suite": {"choose_prompts"},
    "--min-acceptance": {"ReleaseCost"},
    "--temperature": {"_SAMPLED", "_FOR_OWN_TEXT"},
    "--server": {"_STREAMED"},  # under probe --parity, the target writes no reply
    "--target": {
        "line_target",  # of a launch line
        # diff asks these rules whether a value fits, and drops their advice.
        *("depth", "target_class", "vocabulary", "vocabulary_stated", "width"),
        # inspect and diff neither run a drafter nor open a target's weights.
        *("Case", "require_fit", "_require_plain", "_taps", "_require_safetensors", "use_the_base"),
    },
}


def fault_in(command):
    """A mention may lack its arguments and a last flag's value; what it has must be right."""
    name, *words = re.split(r" [>|#] ", command)[0].rstrip(".\\ ").split(" ", 1)
    if name not in PARSERS:
        return f"{name} is no command"
    parser = PARSERS[name]
    try:
        arguments = shlex.split(" ".join(words))
        for flag in FLAG.findall(" ".join(word for word in arguments if " " not in word)):
            if flag not in FLAGS[name]:
                return f"{name} has no {flag}"
        if len(arguments) > 1 and HOLE not in command:
            context = parser.context_class(parser)
            _, left_over, _ = parser.make_parser(context).parse_args(arguments)
            return f"{left_over} is left over" if left_over else None
    except Exception as failure:  # typer's usage errors have no public class
        return str(failure)
    return None


def faults_in(texts):
    commands = ((place, command) for place, text in texts for command in COMMAND.findall(text))
    return [f"{place}: {fault} in `{c}`" for place, c in commands if (fault := fault_in(c))]


def foreign_flags(command, message):
    named = [name for name in COMMANDS if re.search(rf"(dflash-forge |`){name}\b", message.text)]
    module = message.module.removeprefix("dflash_forge.")
    if re.fullmatch(r" ?--[a-z-]+ ?", message.text):
        named = COMMANDS  # a part of a command that is built elsewhere
    for flag in set(FLAG.findall(message.text)).difference(*(FLAGS[n] for n in (command, *named))):
        is_an_engines = module.startswith("engines.") and flag not in OURS - {"--dtype"}
        is_guarded = message.owner in BEHIND_A_FLAG.get(flag, ())
        if not (is_an_engines or is_guarded or OTHER_PROGRAMS.search(message.text)):
            yield f"{flag} in {module}.{message.owner}: {message.text}"


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("Run `dflash-forge mend`.", "mend is no command"),
        ("Try: dflash-forge validate d -o out", "validate has no -o"),
        ("`dflash-forge inspect a b`", "left over"),
        ("`dflash-forge smoke d --target`", "requires an argument"),
        ("$ dflash-forge validate 'd --fix", "quotation"),
    ],
)
def test_a_wrong_command_is_noticed(text, fault):
    (found,) = faults_in([("", text)])
    assert fault in found


def test_commands_in_messages_parse():
    messages = [*all_messages(), *built_commands()]
    assert sum("dflash-forge " in message.text for message in messages) > 50
    assert not faults_in((f"{each.module}.{each.owner}", each.text) for each in messages)


def test_commands_in_help_codes_and_the_manual_parse():
    texts = [(name, parser.help) for name, parser in PARSERS.items()]
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/README.md")]
    texts += [(page.name, page.read_text().replace("\\\n", "")) for page in pages]
    assert not faults_in(texts)


@pytest.mark.parametrize("config", [None, "-odd dir/it's.json"])
def test_each_next_step_is_a_whole_command(config):
    steps = NextSteps("-odd dir", "org/target", config)
    for name, method in inspect.getmembers(steps, inspect.ismethod):
        if not name.startswith("_"):
            needed = [
                "vllm"
                for each in inspect.signature(method).parameters.values()
                if each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD
            ]
            _, command, *words = shlex.split(method(*needed))
            assert "./-odd dir" in PARSERS[command].make_context(command, words).params.values()


def test_a_next_step_does_not_run_into_the_output_of_an_earlier_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("d").mkdir()
    steps = NextSteps("d", "org/target")
    assert "--force" not in steps.recover()
    Path("d/config.recovered.json").touch()
    Path("drafter-for-vllm").mkdir()
    assert steps.recover_taps().endswith("--force")
    assert steps.export("vllm").endswith("-o drafter-for-vllm-2")


@pytest.mark.parametrize("command", COMMANDS)
def test_advice_names_only_flags_of_the_command_that_prints_it(command):
    """A message that is about another command's flag has to name that command."""
    assert not sorted(f for each in messages_of(command) for f in foreign_flags(command, each))


def test_messages_are_traced_through_the_tables_of_rules_engines_and_variants():
    def modules(command):
        return {each.module.removeprefix("dflash_forge.") for each in messages_of(command)}

    assert {"rules.weights", "engines.catalog.vllm", "drafters.dflash2"} <= modules("export")
    assert "rules.weights" not in modules("inspect")
