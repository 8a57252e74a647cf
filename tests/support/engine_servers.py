"""Loopback stand-ins for the three servers. Each reply has the shape that the named source builds.

Every request "decodes" the same steps: `accepted` lists the drafts that each one accepts.
"""

import json
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.cli import assert_fits_schema, forge

CHAT = "/v1/chat/completions"
# By default eight steps accept 18 drafts, and so many steps reach each position.
LENGTH = 1 + 18 / 8
PER_POSITION = [5 / 8, 4 / 8, 3 / 8, 2 / 8, 2 / 8, 1 / 8, 1 / 8]


class StandIn:
    owner = None
    pages = {}  # noqa: RUF012

    def __init__(self, accepted=(0, 1, 3, 7, 0, 2, 5, 0), width=7, **options):
        self.accepted, self.width = accepted, width
        self.key, self.speculating, self.metrics, self.text = None, True, True, "Sure, here it is."
        self.model, self.started = "org/target", 1.7e9  # None: the page does not mark the process
        self.others = lambda number: False  # whether another client overlaps that request
        self.override = lambda handler: False  # answers in the stand-in's place
        vars(self).update(options)
        self.totals, self.requests, self.bodies = Counter(), [], []

    def __enter__(self):
        self.server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self.server.stand_in, self.server.handle_error = self, lambda *_: None
        self.url = f"http://127.0.0.1:{self.server.server_port}"
        threading.Thread(target=self.server.serve_forever, args=(0.002,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.server.shutdown()
        self.server.server_close()

    @property
    def tokens(self):
        return 1 + len(self.accepted) + sum(self.accepted)

    @property
    def drafted(self):
        return len(self.accepted) * self.width

    def count(self, accepted):
        self.totals["requests"] += 1
        self.totals["tokens"] += 1 + len(accepted) + sum(accepted)
        for drafts in accepted if self.speculating else ():
            self.totals.update(steps=1, accepted=drafts, drafted=self.width)
            self.totals.update(range(drafts))

    def answer(self, path, body):
        if path == "/v1/models":
            return {"object": "list", "data": [{"id": self.model, "owned_by": self.owner}]}
        if path == "/metrics" and self.metrics:
            return "".join(f"{line}\n" for line in self.metric_lines())
        if path != CHAT:
            return self.pages.get(path)
        self.bodies.append(body)
        self.count(self.accepted)
        if self.others(len(self.bodies)):
            self.count([self.width] * 3)
        choice = {"index": 0, "message": {"role": "assistant", "content": self.text}}
        usage = {"prompt_tokens": 9, "completion_tokens": self.tokens}
        return self.extend({"choices": [choice], "usage": usage}, body)

    def headers(self):
        return {}

    def histogram(self, length):
        return [self.accepted.count(drafts) for drafts in range(length)]


class Vllm(StandIn):
    """0.36.0: v1/spec_decode/metrics.py, v1/metrics/loggers.py, entrypoints/generate/base."""

    owner = "vllm"
    pages = {"/version": {"version": "0.36.0"}}  # noqa: RUF012
    per_request = False

    def metric_lines(self):
        def counter(name, total, label=""):
            # Two data-parallel engines share the work.
            for engine, part in enumerate((total // 2, total - total // 2)):
                labels = f'{{engine="{engine}",model_name="{self.model}"{label}}}'
                yield f"vllm:{name}_total{labels} {float(part)}"
                if self.started:  # absent with --api-server-count above 1
                    yield f"vllm:{name}_created{labels} {self.started}"

        yield "# TYPE process_open_fds gauge"
        yield "process_open_fds 71.0"
        if self.speculating:
            yield from counter("spec_decode_num_drafts", self.totals["steps"])
            yield from counter("spec_decode_num_draft_tokens", self.totals["drafted"])
            yield from counter("spec_decode_num_accepted_tokens", self.totals["accepted"])
            for at in range(self.width):
                label = f',position="{at}"'
                yield from counter(
                    "spec_decode_num_accepted_tokens_per_pos", self.totals[at], label
                )
                yield from counter("spec_decode_num_verified_tokens_per_pos", 999, label)
        yield "# TYPE vllm:generation_tokens_total counter"
        yield from counter("generation_tokens", self.totals["tokens"])
        yield from counter("request_success", self.totals["requests"], ',finished_reason="stop"')

    def extend(self, reply, body):
        stats = {
            "acceptance_histogram": self.histogram(self.width + 1),
            "num_spec_steps": len(self.accepted),
            "num_draft_tokens": self.drafted,
        }
        return {**reply, "metrics": {"speculative_decoding": stats} if self.per_request else None}


class Sglang(StandIn):
    """1.0.1: spec_decoding_metrics.py, serving_chat.py, metrics_collector.py. `old`: 0.5.11."""

    owner = "sglang"
    pages = {"/get_server_info": {"version": "1.0.1", "api_key": "server secret"}}  # noqa: RUF012
    old = False

    def metric_lines(self):
        yield 'sglang:spec_accept_length{tp_rank="0"} 9.0'
        if self.started:
            yield f'sglang:startup_time_seconds{{phase="load_weight"}} {self.started / 1e8}'
        yield f'sglang:spec_num_draft_tokens{{tp_rank="0"}} {self.width + 1}'
        yield f'sglang:num_requests_total{{is_streaming="false"}} {self.totals["requests"]}'
        yield f'sglang:generation_tokens_total{{is_streaming="false"}} {self.totals["tokens"]}'
        if self.speculating:
            yield f"sglang:spec_verify_calls_total {self.totals['steps']}"

    def meta_info(self):
        names = (
            "spec_num_correct_drafts",
            "spec_num_proposed_drafts",
            "spec_correct_drafts_histogram",
        )
        if self.old:
            names = ("spec_accepted_drafts", "spec_proposed_drafts", "spec_accept_histogram")
        values = (sum(self.accepted), self.drafted, self.histogram(max(self.accepted) + 1))
        stats = {
            "spec_accept_length": self.tokens / len(self.accepted),
            "spec_verify_ct": len(self.accepted),
            **dict(zip(names, values, strict=True)),
        }
        return {"completion_tokens": self.tokens, **(stats if self.speculating else {})}

    def answer(self, path, body):
        if path == "/generate":
            return {"text": self.text, "meta_info": self.meta_info()}
        return super().answer(path, body)

    def extend(self, reply, body):
        if body.get("return_meta_info") and not self.old:
            reply["choices"][0]["meta_info"] = self.meta_info()
        return reply


class LlamaCpp(StandIn):
    """f5e6915c2: tools/server/server-task.cpp, which prints counters to six digits."""

    owner = "llamacpp"
    pages = {"/props": {"build_info": "b1-f5e6915"}}  # noqa: RUF012

    def headers(self):
        return {"Process-Start-Time-Unix": int(self.started)} if self.started else {}

    def metric_lines(self):
        yield f"llamacpp:tokens_predicted_total {self.totals['tokens']:g}"
        yield f"llamacpp:spec_decode_num_draft_tokens_total {self.totals['drafted']:g}"
        yield f"llamacpp:spec_decode_num_accepted_tokens_total {self.totals['accepted']:g}"
        yield f"llamacpp:spec_decode_num_drafts_total {self.totals['steps']:g}"
        for at in range(self.width if self.totals["steps"] else 0):
            name = "llamacpp:spec_decode_num_accepted_tokens_per_pos_total"
            yield f'{name}{{position="{at}"}} {self.totals[at]}'

    def extend(self, reply, body):
        drafts = {"draft_n": self.drafted, "draft_n_accepted": sum(self.accepted)}
        timings = {"predicted_n": self.tokens, **(drafts if self.speculating else {})}
        return {**reply, "timings": timings}


ENGINES = {"vllm": Vllm, "sglang": Sglang, "llama.cpp": LlamaCpp}


def run_probe(server, *arguments):
    with server:
        outcome = forge("probe", server.url, *arguments, "--json")
    assert_fits_schema(outcome.json, "probe" if outcome.status < 2 else "failure")
    return outcome


def finding(outcome, code):
    return next(each for each in outcome.json["findings"] if each["code"] == code)


def with_traffic(server, requests=8, **changes):
    """Another client's request ends before each read of the counters but the first, for a while.

    `before_5=change` runs `change` before the fifth read.
    """

    def meanwhile(handler):
        read = sum(path.startswith("/metrics") for path in server.requests)
        if handler.path.startswith("/metrics"):
            changes.get(f"before_{read}", lambda: None)()
            if 1 < read <= 1 + requests:
                server.count(server.accepted)

    server.count([1] * 50)
    server.override = meanwhile
    return server


def warned(outcome):
    return [each["code"] for each in outcome.json["findings"] if each["severity"] != "info"]


class _Handler(BaseHTTPRequestHandler):
    def respond(self):
        stand_in, sent = self.server.stand_in, self.headers.get("Authorization")
        raw = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        stand_in.requests.append(self.path)
        if stand_in.override(self):
            return
        if stand_in.key and sent != f"Bearer {stand_in.key}":
            self.send(401, {"error": {"message": f"Invalid key: {sent}"}})
        elif (reply := stand_in.answer(self.path, raw and json.loads(raw))) is None:
            self.send(404, {"detail": "Not Found"})
        elif isinstance(reply, tuple):
            self.send(*reply)
        else:
            self.send(200, reply, **stand_in.headers())

    do_GET = do_POST = respond

    def send(self, status, reply, **headers):
        content = (reply if isinstance(reply, str) else json.dumps(reply)).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)
        return True

    def log_message(self, *_):
        pass
