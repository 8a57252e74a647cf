"""Made-up traces, a small pair to trace, and a server that really runs its target."""

import json

import torch
from safetensors.torch import save_file
from transformers import AutoTokenizer

from dflash_forge.core.sampling import GREEDY
from dflash_forge.measure.decode import Sampler, Speculator
from dflash_forge.measure.generation import Batching, generate
from dflash_forge.measure.prompts import Prompt
from dflash_forge.measure.texts import Text, Texts, trace_output
from dflash_forge.measure.trace import Trace, TraceInfo, writing_trace
from tests.support.cli import forge
from tests.support.engine_servers import StandIn
from tests.support.targets import (
    fitted_drafter,
    plain_text,
    random_target,
    save_drafter,
    save_target,
)

NEW = 30
PROMPTS = ["Reverse a string.", "The largest number", "Is 17 a prime one?", "Hi"]


def write_trace(
    path,
    texts,
    prompt_length,
    layers,
    states,
    hidden,
    dtype=torch.float32,
    target="tiny",
    fingerprint="abc",
):
    """`states(index)` gives that text's for each layer in turn, or fewer, which leaves zeros."""
    items = [
        Text(Prompt.from_text(f"é {n}"), text, prompt_length, len(text), len(text) - prompt_length)
        for n, text in enumerate(texts)
    ]
    written = Texts(tuple(items), max_new_tokens=max(map(len, texts)) - prompt_length)
    info = TraceInfo(target, fingerprint, tuple(layers), written)
    with writing_trace(trace_output(path), info, hidden, dtype) as writer:
        writer.lay_out(items)
        writer.write_texts(items)
        for index in range(len(texts)):
            for layer, rows in zip(layers, states(index), strict=False):
                writer.write_states(index, layer, 0, rows)
    return Trace.open(path)


def asking(prompts, new_tokens):
    items = (
        Text(Prompt.from_text(f"é {n}"), [*ids], len(ids), len(ids) + new_tokens)
        for n, ids in enumerate(prompts)
    )
    return Texts(tuple(items), max_new_tokens=new_tokens)


def replies(model, prompts, new_tokens, stops=(), padded=False):
    """Each prompt's tokens with a TargetModel's greedy reply."""
    texts = asking(prompts, new_tokens)
    generate(model, texts, stops, Batching(2**20, padded))
    return [text.tokens for text in texts]


def record(model, prompts, new_tokens, layers, path, stops=(), dtype=None):
    """A trace of a TargetModel that has no files."""
    texts = asking(prompts, new_tokens)
    info = TraceInfo("tiny", "abc", tuple(layers), texts)
    dtype = dtype or model.model.dtype
    with writing_trace(trace_output(path), info, model.hidden_size, dtype) as writer:
        writer.lay_out(texts)
        generate(model, texts, stops, Batching(2**20), writer=writer)
        writer.write_texts(texts)
    return Trace.open(path)


def speculate(model, drafter, prompts, new_tokens, stops=(), sampling=GREEDY, layers=None):
    """The live loop on each prompt. Each result has `tokens` and `steps`."""
    loop = Speculator(model, drafter, layers or drafter.config.target_layer_ids)
    return [loop.decode(ids, new_tokens, stops, Sampler(sampling, model.device)) for ids in prompts]


class Pair:
    """A hybrid target with a stop token, and a drafter that knows most of its replies."""

    def __init__(self, root):
        self.model = random_target("qwen3.5")
        self.model.lm_head.weight[95] = 0  # <unk>, which no text can spell
        self.target = save_target(self.model, root / "target")
        self.tokenizer = AutoTokenizer.from_pretrained(self.target)
        chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
        self.ids = [self.encode(chat) for chat in chats]
        texts = [plain_text(self.model, ids, NEW + 6) for ids in self.ids]
        replies = [text[len(ids) :][:NEW] for text, ids in zip(texts, self.ids, strict=True)]
        # The stop token ends some replies early, and leaves others to reach the limit.
        self.stop = next(
            token for token in replies[0][20:] if token not in replies[0][:20] + replies[1]
        )
        for name in ("config.json", "generation_config.json"):
            path = self.target / name
            path.write_text(json.dumps(json.loads(path.read_text()) | {"eos_token_id": self.stop}))
        self.replies = [self.until_stop(reply) for reply in replies]
        self.drafter = save_drafter(fitted_drafter(self.model, texts[:3], 60), root / "drafter")
        self.prompts, self.text = root / "prompts.json", root / "logs.jsonl"
        self.prompts.write_text(json.dumps(PROMPTS))
        self.conversations = [
            {"messages": [*chat, {"role": "assistant", "content": self.decode(reply)}]}
            for chat, reply in zip(chats, self.replies, strict=True)
        ]
        self.text.write_text("".join(json.dumps(each) + "\n" for each in self.conversations))
        self.asked = ("--prompts", self.prompts, "--max-new-tokens", NEW)
        self.live = self.smoke(*self.asked).json

    def encode(self, messages):
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids

    def decode(self, reply):
        return self.tokenizer.decode([token for token in reply if token != self.stop])

    def until_stop(self, reply):
        return reply[: reply.index(self.stop) + 1] if self.stop in reply else reply

    def smoke(self, *options):
        return forge(
            "smoke", self.drafter, "-t", self.target, "--device", "cpu", *options, "--json"
        )

    def trace(self, output, *options):
        return forge(
            "trace", "-t", self.target, "-o", output, "--device", "cpu", *options, "--json"
        )

    def states(self, tokens):
        """transformers' own: the embedding, then each layer's raw output."""
        raw = []
        with self.model.model.layers[-1].register_forward_hook(lambda *call: raw.append(call[-1])):
            states = self.model(torch.tensor([tokens]), output_hidden_states=True).hidden_states
        return torch.cat([*states[:-1], *raw])


class Serving(StandIn):
    """Token ids are where vLLM 0.35.0, SGLang 1.0.1 and llama.cpp f5e6915c2 put them.

    Given `launch`, vLLM's arguments, it writes states as example_hidden_states_connector.py does.
    """

    launch, saves_replies, system, metrics = None, True, "", False

    def answer(self, path, body):
        if path == "/v1/completions":
            self.extract(body["prompt"])
            return {"choices": [{"text": ""}]}
        if path != "/v1/chat/completions":
            return super().answer(path, body)
        self.bodies.append(body)
        pair = self.pair
        prompt = pair.tokenizer(self.system).input_ids + pair.encode(body["messages"])
        reply = pair.until_stop(plain_text(pair.model, prompt, body["max_tokens"])[len(prompt) :])
        whole = self.saves_replies and body.get("kv_transfer_params", {}).get(
            "include_output_tokens"
        )
        self.extract((prompt + reply)[:-1] if whole else prompt)
        choice = {"message": {"role": "assistant", "content": pair.decode(reply)}}
        answer = {"choices": [choice], "usage": {"prompt_tokens": len(prompt)}}
        if self.owner == "vllm" and body.get("return_token_ids"):
            choice["token_ids"], answer["prompt_token_ids"] = reply, prompt
        if self.owner == "sglang" and body.get("return_token_ids"):
            choice["response_token_ids"], choice["prompt_token_ids"] = reply, prompt
        if self.owner == "llamacpp" and body.get("verbose"):
            tokens = reply if body.get("return_tokens") else []
            answer["__verbose"] = {"tokens": tokens, "prompt": pair.tokenizer.decode(prompt)}
        return answer

    def extract(self, tokens):
        if self.launch:
            write_states(self.launch, self.pair, tokens, f"request-{len(self.requests)}")


def launch_settings(launch):
    """The layer ids and the folder in vLLM's arguments."""
    speculative, transfer = (
        json.loads(launch[launch.index(flag) + 1])
        for flag in ("--speculative-config", "--kv-transfer-config")
    )
    ids = speculative["draft_model_config"]["hf_config"]["eagle_aux_hidden_state_layer_ids"]
    return ids, transfer["kv_connector_extra_config"]["shared_storage_path"]


def write_states(launch, pair, tokens, request):
    ids, folder = launch_settings(launch)
    states = pair.states(tokens)[ids].transpose(0, 1).contiguous()
    path = f"{folder}/{request}.safetensors"
    save_file({"hidden_states": states, "token_ids": torch.tensor(tokens)}, path)
    return path


def steps_of(report):
    return [(each["steps"], each["new_tokens"], each["per_position"]) for each in report["prompts"]]
