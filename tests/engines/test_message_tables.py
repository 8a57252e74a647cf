"""What a slip in an engine's table of messages could break."""

import re
from importlib.resources import files
from string import Template
from typing import get_args

import pytest

from dflash_forge.engines.engine import ENGINE_NAMES, engine_named
from dflash_forge.engines.messages import Kind, common_messages, messages_of
from tests.support.patterns import parsed, parts

FILLED_IN = {"release", "drafter", "target"}
COMMANDS = {"smoke", "recover", "infer_config", "repair", "validate", "export"}

# Faults that stop vLLM and have no `says`. vllm_messages.toml explains what they print.
UNSAID = {
    "nested-keys-only": "a config with no mask id at all gives the same message",
    "fc-sized-by-layers": "so does a wrong number of taps",
    "unknown-tensors": "any name fits, also those that have a better explanation",
    "exaone-untapped": "so does any target that cannot be tapped",
    "last-layer-untapped": "so does a tap past the target's layers",
    "last-sparse-layer-untapped": "so does a tap past the target's layers",
    "method-not-detected": "it runs the drafter as a whole model, with no message of its own",
    "dspark-count-needed": "so does any drafter without a count",
    "dspark-count-unknown": "so does any drafter without a count",
    "setting-unknown": "so does a key that only other releases have",
    "setting-removed": "so does any key that the release does not know",
    "schedule-unknown": "so does any key that the release does not know",
    "schedule-divides-by-zero": "it prints only Python's own ZeroDivisionError",
}


@pytest.fixture(params=ENGINE_NAMES)
def messages(request):
    return (*messages_of(engine_named(request.param)), *common_messages())


def repeats_a_repeat(pattern):
    """As (a+)+ does, which takes exponential time on a line that nearly fits."""

    def endless(tree):
        return [arg[2] for op, arg in parts(tree) if op.endswith("_REPEAT") and arg[1] > 10_000]

    return any(map(endless, endless(parsed(pattern))))


def test_a_repeat_inside_a_repeat_is_noticed():
    assert repeats_a_repeat(r"x(?:a|(\w+ ?))*y")
    assert not repeats_a_repeat(r"(\w+ )?.*(a|b)+")


def test_no_pattern_fits_everything_or_can_blow_up(messages):
    for message in messages:
        assert not re.search(message.says, "INFO: Started"), message.id
        assert not any(map(repeats_a_repeat, (message.says, message.after))), message.id


def test_every_message_has_a_code_a_meaning_and_a_way_out(messages):
    codes = files("dflash_forge.core").joinpath("codes.json").read_text(encoding="utf-8")
    for message in messages:
        assert message.kind in get_args(Kind), message.id
        if not (message.fault or message.explain or message.kind == "aftermath"):
            assert f'"{message.code}": {{' in codes and message.means, message.id
            assert message.fix or message.kind == "harmless", message.id


def test_every_name_in_a_message_is_filled_in(messages):
    for message in messages:
        groups = {*re.compile(message.says).groupindex, *re.compile(message.after).groupindex}
        assert not groups & (FILLED_IN | COMMANDS), message.id
        text = f"{message.means} {message.fix}"
        values = dict.fromkeys(groups | FILLED_IN, "") | dict.fromkeys(COMMANDS, "\0")
        assert "\0" not in Template(text).substitute(values).replace("`\0", ""), message.id


def test_every_fault_that_stops_vllm_has_its_message_or_a_reason():
    faults = engine_named("vllm").known_faults
    silent = {fault.id for fault in faults if fault.effect == "stops" and not fault.says}
    assert silent == {f"vllm/{name}" for name in UNSAID}
