"""Stand-ins that stream a reply's steps, in the shapes that the engines' sources build.

`decode(prompt_ids, limit)` gives a reply's tokens, and the drafts that each step accepted.
"""

import json
from itertools import accumulate, pairwise

import torch

from tests.support.engine_servers import CHAT, LlamaCpp, Sglang, Vllm
from tests.support.targets import plain_text


def decoder(model, drafter):
    """Draft and verify, with a whole block at every step as in a server. It shares no replay."""

    @torch.no_grad()
    def decode(prompt, limit):
        drafts = drafter.drafts_per_step
        text = plain_text(model, prompt, limit + drafts)
        states = model(torch.tensor([text]), output_hidden_states=True).hidden_states
        features = torch.cat([states[tap + 1] for tap in drafter.config.target_layer_ids], dim=-1)
        context, anchor, accepted = drafter.context(drafter.fc(features)), len(prompt), []
        while (left := len(prompt) + limit - anchor - 2) >= 0:
            blocks = drafter.blocks(torch.tensor([[text[anchor]]]))
            drafted = drafter.logits(drafter(context, blocks, torch.tensor([[anchor]]))).argmax(-1)
            right = drafted.flatten() == torch.tensor(text[anchor + 1 : anchor + 1 + drafts])
            accepted.append(min(int(right.cumprod(0).sum()), left))
            anchor += accepted[-1] + 1
        return text[len(prompt) :][:limit], accepted

    return decode


class Streaming:
    merges = staticmethod(lambda request, chunk: False)  # whether it goes out with the next

    def answer(self, path, body):
        if path != self.path or not body.get("stream"):
            return super().answer(path, body)
        self.bodies.append(body)
        prompt, limit = self.question(body)
        reply, self.accepted = self.decode(prompt, limit)
        self.count(self.accepted)
        if self.others(len(self.bodies)):
            self.count([self.width] * 3)
        *ends, last = accumulate((drafts + 1 for drafts in self.accepted), initial=1)
        ends = [end for at, end in enumerate(ends) if not self.merges(len(self.bodies), at)]
        events = self.events(prompt, reply, list(pairwise([0, *ends, last])))
        return "".join(f"data: {json.dumps(each)}\n\n" for each in events) + "data: [DONE]\n\n"


def _words(tokens):
    return "".join(f" w{token}" for token in tokens)


class StreamingVllm(Streaming, Vllm):
    """0.36.0: entrypoints/openai/chat_completion/serving.py."""

    path = CHAT

    def question(self, body):
        assert body["return_token_ids"] and body["temperature"] == 0
        return self.encode(body["messages"]), body["max_tokens"]

    def events(self, prompt, reply, chunks):
        yield {"choices": [{"delta": {"role": "assistant"}}], "prompt_token_ids": prompt}
        for start, end in chunks:
            tokens = reply[start:end]
            yield {"choices": [{"delta": {"content": _words(tokens)}, "token_ids": tokens}]}
        last = self.extend({"choices": [], "usage": {"completion_tokens": len(reply)}}, {})
        if self.per_request:
            drafted = [self.width] * len(self.accepted)
            steps = {"per_step_accepted": self.accepted, "per_step_drafted": drafted}
            last["metrics"]["speculative_decoding"] |= steps
        yield last


class StreamingSglang(Streaming, Sglang):
    """1.0.1: managers/tokenizer_manager.py."""

    path, incremental = "/generate", False

    def question(self, body):
        settings = body["sampling_params"]
        assert (settings["stream_interval"], settings["temperature"]) == (1, 0)
        return body["input_ids"], settings["max_new_tokens"]

    def events(self, prompt, reply, chunks):
        for start, end in chunks:
            tokens = reply[start * self.incremental : end]
            info = self.meta_info() if end == len(reply) else {"completion_tokens": end}
            yield {"text": _words(tokens), "output_ids": tokens, "meta_info": info}


class StreamingLlamaCpp(Streaming, LlamaCpp):
    """f5e6915c2: tools/server/server-context.cpp. `unsent` tokens end inside a character."""

    path, unsent = "/completion", ()

    def question(self, body):
        assert body["timings_per_token"] and not (body["temperature"] or body["cache_prompt"])
        return body["prompt"], body["n_predict"]

    def events(self, prompt, reply, chunks):
        for steps, (start, end) in enumerate(chunks):
            totals = {"draft_n": steps * self.width, "draft_n_accepted": sum(self.accepted[:steps])}
            for at in sorted(set(range(start, end)) - {*self.unsent}):
                token = reply[at : at + 1]
                event = {"content": _words(token), "tokens": token, "tokens_predicted": at + 1}
                yield event | {"timings": totals if steps else {}}
        yield self.extend({"tokens": [], "stop": True, "tokens_predicted": len(reply)}, {})


STREAMING = {"vllm": StreamingVllm, "sglang": StreamingSglang, "llama.cpp": StreamingLlamaCpp}
