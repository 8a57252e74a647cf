"""The prompts behind model cards' figures, worded and sampled as in z-lab's dflash/benchmark.py."""

from __future__ import annotations

import json
import os
import random
import re
from collections.abc import Iterable
from dataclasses import dataclass
from hashlib import sha256
from itertools import islice
from pathlib import Path
from typing import Any

from dflash_forge.core import files, hub
from dflash_forge.core.findings import ForgeError, warning
from dflash_forge.measure.prompt_files import Prompts
from dflash_forge.measure.prompts import Prompt, Traffic
from dflash_forge.measure.rows import rows

SUITE_TOKENS = 2048  # a reply
SAMPLE, SEED = 128, 42
MOST_ROWS = 10_000
ALTERED = "-altered"  # ends the kind of the prompts from a copy that is not the set


@dataclass(frozen=True)
class Suite:
    name: str  # also its prompts' kind, by which traces, scores and reports know it
    repo: str
    file: str
    column: str
    size: int
    digest: str  # of every row's worded turns, in order
    before: str = ""
    after: str = ""

    @classmethod
    def named(cls, name: str) -> Suite:
        for suite in SUITES.values():
            if re.sub("[-_]", "", name.lower()) == suite.name.replace("-", ""):
                return suite
        fix = f"Give one of {', '.join(SUITES)}. A local copy of it goes in --prompts."
        raise ForgeError("option-invalid", f"There is no suite named {name}.", fix)

    def traffic(self, copy: Prompts | None = None, limit: int | None = None) -> Traffic:
        """The first `limit` rows in z-lab's order. `copy` is the set's file, or its folder."""
        source = self._fetched() if copy is None else copy
        if isinstance(source, str | os.PathLike):
            path = files.as_path(source)
            path = self._file_in(path) if path.is_dir() else path
            origin, values = str(path), rows(path)
        else:
            origin, values = "The list of prompts", iter(source)
        turns = [
            self._turns(row, f"{origin}, row {number},")
            for number, row in enumerate(islice(values, MOST_ROWS + 1), 1)
        ]
        if not 0 < len(turns) <= MOST_ROWS:
            raise self._not_a_copy(f"{origin} is empty, or has over {MOST_ROWS:,} rows.")
        kind, findings = self.name, []
        if copy is not None and digest_of(turns) != self.digest:
            how = f"{len(turns):,} rows, not {self.size:,}"
            message = (
                f"{origin} is not z-lab's {self.name}: it has "
                f"{'other words or another order' if len(turns) == self.size else how}. "
                "So the prompts are not those behind a card's figure."
            )
            fix = f"Leave out --prompts, or give {self._whereabouts}."
            kind, findings = kind + ALTERED, [warning("suite-copy-differs", message, fix)]
        random.Random(SEED).shuffle(turns)
        prompts = (
            Prompt(
                ({"role": "user", "content": first},),
                kind,
                conversation=number if later else None,
                later_turns=tuple(later),
            )
            for number, (first, *later) in enumerate(turns[: limit or SAMPLE])
        )
        return Traffic(tuple(prompts), tuple(findings))

    def _file_in(self, place: Path) -> Path:
        """A folder is laid out as the hub's repo, or as DeepSpec's."""
        for name in (self.file, Path(self.file).name, f"{self.name}.jsonl"):
            if (place / name).is_file():
                return place / name
        raise self._not_a_copy(f"{place} holds neither {self.file} nor {self.name}.jsonl.")

    def _fetched(self) -> Path:
        try:
            return hub.dataset_file(hub.Repo(self.repo), self.file)
        except ForgeError as failure:
            found = failure.finding
            fix = f"Try again with the hub in reach, or pass {self._whereabouts} as --prompts."
            raise ForgeError(found.code, found.message, fix) from None

    def _turns(self, row: Any, place: str) -> list[str]:
        """From a row as the hub has it, or as DeepSpec does, whose `turns` are worded already."""
        value = row.get(self.column) or row.get("turns") if isinstance(row, dict) else row
        turns: list[Any] = value if isinstance(value, list) else [value]
        if not (turns and all(isinstance(each, str) and each.strip() for each in turns)):
            raise self._not_a_copy(f"{place} has no text under `{self.column}` or `turns`.")
        is_worded = turns[0].startswith(self.before) and turns[0].endswith(self.after)
        return turns if is_worded else [self.before + turns[0] + self.after, *turns[1:]]

    def _not_a_copy(self, message: str) -> ForgeError:
        return ForgeError("prompts-invalid", message, f"Give {self._whereabouts} as --prompts.")

    @property
    def _whereabouts(self) -> str:
        return f"a copy of https://huggingface.co/datasets/{self.repo}/blob/main/{self.file}"


def digest_of(turns: list[list[str]]) -> str:
    return sha256(json.dumps(turns).encode()).hexdigest()[:16]


def suite_of(kinds: Iterable[str]) -> Suite | None:
    """The one that prompts of these kinds all come from, be it from an altered copy."""
    names = {kind.removesuffix(ALTERED) for kind in kinds}
    return SUITES.get(names.pop()) if len(names) == 1 else None


_TEST = "test-00000-of-00001.parquet"
_STEP_BY_STEP = "\nPlease reason step by step, and put your final answer within \\boxed{}."
_SOLVE = "Write a solution to the following problem and make sure that it passes the tests:\n"
# fmt: off
SUITES = {each.name: each for each in (
    Suite("gsm8k", "openai/gsm8k", f"main/{_TEST}",
          "question", 1319, "be57350461ce8d90", after=_STEP_BY_STEP),
    Suite("math500", "HuggingFaceH4/MATH-500", "test.jsonl",
          "problem", 500, "b24c72593c7a7010", after=_STEP_BY_STEP),
    Suite("humaneval", "openai/openai_humaneval", f"openai_humaneval/{_TEST}",
          "prompt", 164, "77eb3bd5fe40a8ea", before=f"{_SOLVE}```python\n", after="\n```"),
    Suite("mbpp", "google-research-datasets/mbpp", f"sanitized/{_TEST}",
          "prompt", 257, "1337d85272af6258"),
    Suite("mt-bench", "HuggingFaceH4/mt_bench_prompts", "raw/question.jsonl",
          "prompt", 80, "acf76471ecb8ba2d"),
)}
# fmt: on
