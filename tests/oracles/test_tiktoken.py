"""Kimi's tokenizer as it is built here, against the library that Kimi's own code calls."""

import random
import shutil

import pytest

from tests.oracles.install import ensure, install
from tests.support.formats import FORMATS, target_at
from tests.support.kimi import LETTERS, NAMED, RANKS, save_kimi_tokenizer

pytestmark = pytest.mark.oracle

# As Kimi K2, K2.5 and K3 give it to tiktoken.
PATTERN = (
    r"[\p{Han}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*"
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
RARE = [*"é\u0301ǅʰあ한я٣\u3007々。\U00020000😀\t\r\x85\xa0\u3000!", "'s", "'LL", "<|im_", *NAMED]


def test_tokens_are_those_of_tiktoken(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ensure("tiktoken", install, "--no-deps", "tiktoken==0.14.0"))
    import tiktoken

    spare = len(RANKS) + 240
    special = NAMED | {f"<|reserved_token_{spare}|>": spare}
    theirs = tiktoken.Encoding("k", pat_str=PATTERN, mergeable_ranks=RANKS, special_tokens=special)
    ours = target_at(save_kimi_tokenizer(shutil.copytree(FORMATS / "dense", tmp_path / "k")))
    choose = random.Random(0).choices
    for _ in range(5000):
        text = "".join(choose([*LETTERS * 8, *RARE, *special], k=30))
        tokens = ours.tokenizer(text).input_ids
        assert tokens == theirs.encode(text, allowed_special="all"), text
        assert ours.tokenizer.decode(tokens) == text
