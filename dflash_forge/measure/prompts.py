"""A prompt, and the ones that are built in."""

from __future__ import annotations

import itertools
import json
import random
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from dflash_forge.core.findings import Finding
from dflash_forge.core.redaction import without_secrets
from dflash_forge.core.sampling import Sampling
from dflash_forge.core.typed_json import HIDDEN, OPTIONAL, json_property


class WrittenReply(NamedTuple):
    text: str
    reasoning: str = ""  # what the server's parser took out of it
    tool_calls: tuple[dict[str, Any], ...] = ()  # likewise
    is_sampled: bool = False  # under a server's defaults, or in ways that Sampling cannot tell


@dataclass(frozen=True)
class Prompt:
    """A conversation up to the assistant's turn, in OpenAI's form.

    What it states of the template and the sampling goes before the settings of the run.
    """

    messages: tuple[dict[str, Any], ...]
    kind: str = "custom"  # a suite's name; the built-in prompts are "code", "maths" or "chat"
    reply: WrittenReply | None = field(default=None, compare=False, metadata=HIDDEN)  # from a log
    tools: tuple[dict[str, Any], ...] | None = field(default=None, metadata=OPTIONAL)
    chat_template_kwargs: dict[str, Any] | None = field(default=None, metadata=OPTIONAL)
    sampling: Sampling | None = field(default=None, metadata=OPTIONAL)
    group: str | None = field(default=None, metadata=OPTIONAL)  # its value of the --by field
    conversation: int | None = field(default=None, metadata=OPTIONAL)  # equal among its turns
    later_turns: tuple[str, ...] = field(default=(), metadata=HIDDEN)  # the user's, yet to come
    rung: int | None = field(default=None, metadata=OPTIONAL)  # of --context's ladder, in tokens

    @classmethod
    def from_text(cls, text: str, kind: str = "custom") -> Prompt:
        return cls(({"role": "user", "content": text},), kind)

    def next_turn(self, reply: str) -> Prompt:
        """The first of its later turns, after the model's own reply to this one."""
        asked, *later = self.later_turns
        added = {"role": "assistant", "content": reply}, {"role": "user", "content": asked}
        return replace(self, messages=self.messages + added, later_turns=tuple(later))

    @property
    def texts(self) -> tuple[str, ...]:
        """What each message says."""
        return tuple(_text_of(message.get("content")) for message in self.messages)

    @cached_property
    def key(self) -> str:
        """Under which to find the same prompt again."""
        return json.dumps([self.messages, self.tools, self.chat_template_kwargs], sort_keys=True)

    @json_property
    def label(self) -> str:
        """The last message on one line, for tables."""
        text = " ".join(without_secrets(self.texts[-1][:400]).split())
        return text if len(text) <= 60 else text[:57] + "..."


def _text_of(content: str | list[dict[str, str]] | None) -> str:
    return "\n".join(x["text"] for x in content) if isinstance(content, list) else content or ""


@dataclass(frozen=True)
class Traffic:
    """The prompts to measure on, and what was left out in reading them."""

    prompts: tuple[Prompt, ...]
    findings: tuple[Finding, ...] = ()


BUILT_IN_PROMPTS = tuple(
    Prompt.from_text(text, kind)
    for kind, text in (
        ("code", "Write a Python function that reverses a string."),
        ("maths", "A train covers 120 miles in 3 hours. What is its average speed?"),
        ("chat", "Explain in a few sentences why the sky is blue."),
        ("code", "Write a Python function that returns the largest number in a list."),
        ("maths", "Solve 3x + 5 = 20 step by step."),
        ("chat", "Give me three tips for learning a new language."),
        ("code", "Write a Python function that checks whether a number is prime."),
        ("maths", "What is the area of a rectangle 7 cm long and 4 cm wide?"),
    )
)
CODE_PROMPTS = tuple(each for each in BUILT_IN_PROMPTS if each.kind == "code")

_CODING = (
    "count the uppercase letters in a string|find the index of an item in a list"
    "|add up the odd numbers in a list|test whether a list is sorted|rotate a list by one place"
    "|compute the median of a list|turn seconds into hours and minutes|invert a dictionary"
    "|find the common items of two lists|remove the spaces from a string|print a times table"
    "|find the divisors of a number|convert a number to binary|split a list into two halves"
    "|compute the distance between two points|count the lines in a text file"
    "|replace one word with another in a sentence|find the most frequent character in a string"
    "|double every number in a list|test whether a number is a perfect square"
    "|return the last item of a list|compute the product of a list|capitalize a name"
    "|sort words by their length|return the absolute value of a number|generate a random password"
    "|compute simple interest|check that brackets are balanced|list the primes below a limit"
    "|convert kilometres to miles|find the larger of two numbers|repeat a string n times"
)
_SUBJECTS = (
    "a magnet|a compiler|the moon|an ecosystem|a glacier|an operating system|a telescope|a cell"
    "|encryption|a bank loan|a thunderstorm|the human heart|a web browser|recycling|a fraction"
    "|the Renaissance|a solar panel|probability|an electric motor|a desert|a search engine|friction"
    "|an antibiotic|cloud computing|a triangle|a coral reef|meditation|a variable|a galaxy|a budget"
    "|sound|the printing press"
)
_CODE = (
    "Write Python code to {}.",
    "Please write a Python function to {}.",
    "How do I {} in Python?",
    "Create a simple function to {}.",
)
_CHAT = ("Explain {} briefly.", "Describe {} to a beginner.", "What should I know about {}?")
_MATHS = (
    "Work out {0} + {1} and explain each step.",
    "Multiply {0} by {2}, showing the working.",
    "Find x if {2}x + {0} = {1}.",
    "A class has {0} pupils and {2} of them leave. How many remain?",
    "A ticket costs ${2}. How much do {0} tickets cost?",
    "A garden is {0} m long and {2} m wide. What is its area?",
    "A cyclist rides {1} km in {2} hours. How fast is that?",
    "What is the mean of {0}, {1} and {2}?",
)


def built_in_questions() -> list[Prompt]:
    """Short code, chat and maths prompts, for more text. Any first few are a fair mix."""
    rng = random.Random(0)
    code = [form.format(task) for form in _CODE for task in _CODING.split("|")]
    chat = [form.format(inputs) for form in _CHAT for inputs in _SUBJECTS.split("|")]
    maths = [
        form.format(first, rng.randint(50, 99), rng.randint(2, 9))
        for form in _MATHS
        for first in rng.sample(range(12, 50), 8)
    ]
    for texts in (code, chat, maths):
        rng.shuffle(texts)
    mixed = itertools.zip_longest(code[::2], chat, code[1::2], maths)
    return [
        Prompt.from_text(text, kind)
        for group in mixed
        for text, kind in zip(group, ("code", "chat", "code", "maths"), strict=True)
        if text
    ]
