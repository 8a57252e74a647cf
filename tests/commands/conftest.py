import json
from types import SimpleNamespace

import pytest
from transformers import AutoTokenizer

from dflash_forge.measure.prompts import BUILT_IN_PROMPTS
from tests.support.cli import forge
from tests.support.targets import (
    fitted_drafter,
    plain_text,
    random_target,
    save_config,
    save_drafter,
    save_target,
)
from tests.support.traces import Pair


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    """Two checkpoints of a drafter that learns a target's replies to three prompts, and a trace."""
    root, model = tmp_path_factory.mktemp("a [b] é"), random_target()
    target = save_target(model, root / "target")
    chats = [list(prompt.messages) for prompt in BUILT_IN_PROMPTS[::3]]
    tokenizer = AutoTokenizer.from_pretrained(target)
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    texts = [plain_text(model, prompt, 38) for prompt in prompts]
    fitted = fitted_drafter(model, texts, 60)
    late, early = (
        save_drafter(fitted, root / "late"),
        save_drafter(fitted_drafter(model, texts, 8), root / "early"),
    )
    (early / "config.json").unlink()
    (root / "prompts.json").write_text(json.dumps([{"messages": chat} for chat in chats]))
    text = ("--prompts", root / "prompts.json", "--max-new-tokens", 32)
    first = forge(
        "smoke",
        late,
        "-t",
        target,
        "--device",
        "cpu",
        *text,
        "--save-trace",
        root / "trace",
        "--json",
    )
    replies = [text[len(prompt) :][:32] for text, prompt in zip(texts, prompts, strict=True)]
    return SimpleNamespace(
        model=model,
        texts=texts,
        target=target,
        late=late,
        early=early,
        spec=fitted.config,
        wrong=save_config(fitted.config, root / "wrong.json", target_layer_ids=(3, 1)),
        first=first,
        smoke=first.json,
        text=text,
        trace=("--trace", root / "trace"),
        replies=tokenizer.batch_decode(replies, skip_special_tokens=True),
        smoke_it=("smoke", late, "--target", target, "--device", "cpu"),
        live=("--target", target, "--device", "cpu", *text),
        traced=("--target", target, "--device", "cpu", "--trace", root / "trace"),
    )


@pytest.fixture(scope="session")
def pair(tmp_path_factory):
    return Pair(tmp_path_factory.mktemp("a [b] é"))
