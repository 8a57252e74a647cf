"""A vLLM stand-in that decodes with the launch line's own target and drafter."""

import json
import shlex
from pathlib import Path

from dflash_forge import smoke
from tests.support.engine_servers import Vllm


class DecodingVllm(Vllm):
    """Accepts what the line's drafter really gets right, given the taps that the release reads."""

    def __init__(self, launch_line, version):
        words = shlex.split(launch_line)
        settings = json.loads(words[words.index("--speculative-config") + 1])
        super().__init__(width=settings["num_speculative_tokens"])
        self.pages = {"/version": {"version": version}}
        config = json.loads(Path(settings["model"], "config.json").read_text())
        taps = config["dflash_config"]["target_layer_ids"]
        shifted = config.pop("eagle_aux_hidden_state_layer_ids", None)
        if version >= "0.22":  # v1/worker/gpu_model_runner.py of 0.21.0 and of 0.22.0
            shifted = shifted or [tap + 1 for tap in taps]
        config["dflash_config"]["target_layer_ids"] = [layer - 1 for layer in shifted or taps]
        Path("as-read.json").write_text(json.dumps(config))
        report = smoke(settings["model"], target=words[2], config="as-read.json", device="cpu")
        self.replies = {each.prompt.messages[-1]["content"]: each for each in report.prompts}

    def answer(self, path, body):
        if path == "/v1/chat/completions":
            reply = self.replies[body["messages"][-1]["content"]]
            steps, rates = reply.acceptance.steps, reply.acceptance.per_position[: self.width]
            reached = [round(rate * steps) for rate in rates]
            self.accepted = tuple(sum(step < count for count in reached) for step in range(steps))
            self.text = reply.text
        return super().answer(path, body)
