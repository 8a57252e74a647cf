"""A conversation gives the same tokens here as in a real vLLM."""

from itertools import product

import httpx
import pytest

from dflash_forge.core.sampling import GREEDY
from dflash_forge.engines.client import Client
from dflash_forge.measure.chat import Chat
from dflash_forge.measure.default_thinking import thinks_by_default
from dflash_forge.measure.prober import Prober
from dflash_forge.measure.prompt_files import read_conversations
from dflash_forge.measure.reports import ProbeSettings
from dflash_forge.measure.thinking import question_of
from dflash_forge.targets.load import load_target
from dflash_forge.targets.target import Target
from tests.real_vllm.server import serving
from tests.support.conversations import PROMPTS, TEMPLATES
from tests.support.targets import random_target, save_target
from tests.support.traffic import FILES, FORMS, WEATHER

pytestmark = pytest.mark.vllm


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    model = random_target()
    model.config.max_position_embeddings = 2048
    folder = save_target(model, tmp_path_factory.mktemp("target"))
    opening = "{% if enable_thinking is not false %}<think>{% endif %}"
    (folder / "chat_template.jinja").write_text(TEMPLATES["developer"] + opening)
    return folder


@pytest.fixture(scope="module")
def url(target):
    """With no parser for tool calls, as the line that export prints."""
    with serving(f"vllm serve {target} --trust-request-chat-template", "0.36.0") as server:
        assert server.is_up
        yield server.url


def tokenized(url, **request):
    reply = httpx.post(f"{url}/tokenize", json=request, trust_env=False, timeout=60)
    assert reply.is_success, reply.text
    return reply.json()["tokens"]


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("how", [(False, None), (True, "high")])
def test_prompts_are_the_servers_tokens(target, url, template, how):
    chat = Chat(Target(load_target(target)), thinking=how[0], reasoning_effort=how[1])
    chat.tokenizer.chat_template = TEMPLATES[template]
    sent, client = {"chat_template": TEMPLATES[template]}, Client(url)
    client.identify()
    for name, prompt in PROMPTS.items():
        question, ours = question_of(prompt, *how), chat.encode(prompt)
        theirs = tokenized(url, **question.fields, **sent)
        assert (name, chat.decode(ours), ours) == (name, chat.decode(theirs), theirs)
        if template in ("string", "parts") and not how[1]:
            assert client.chat(question, GREEDY, 1, ids=True, **sent).prompt_ids == ours, name


def test_a_log_in_any_form_gives_the_tokens_of_the_requests_that_it_was(target, url, tmp_path):
    asked = [WEATHER | {"messages": WEATHER["messages"][:end]} for end in (2, 4)]
    off = {"enable_thinking": False, "thinking": False}
    theirs = [tokenized(url, **each, chat_template_kwargs=off) for each in asked]
    chat = Chat(Target(load_target(target)))
    for (name, saved), form in product(FILES.items(), FORMS):
        (path := tmp_path / name).write_bytes(saved(form(WEATHER)))
        assert list(map(chat.encode, read_conversations(path).prompts)) == theirs, (name, form)


def test_probe_and_its_stream_send_the_same_and_see_that_it_thinks_by_default(target, url):
    chat, client = Chat(Target(load_target(target))), Client(url)
    prompt, settings = PROMPTS["tool result"], ProbeSettings(max_new_tokens=3)
    identity, ours = client.identify(), chat.encode(prompt)
    for encode in (None, chat.encode):
        assert Prober(client, identity, settings, encode).request(prompt).reply.prompt_ids == ours
    assert thinks_by_default(client, prompt)
    assert not thinks_by_default(client, PROMPTS["options"])  # whose own switch stays
