import json
from collections import Counter

from dflash_forge.commands.probe.smoke_report import read_smoke_report
from dflash_forge.core.findings import ForgeError
from dflash_forge.engines.client.counters import read_counters
from dflash_forge.engines.client.figures import cautious_acceptance, figures_json
from dflash_forge.engines.registry import SERVERS
from dflash_forge.measure.verdict import judge
from tests.support.engine_servers import LlamaCpp, Sglang, Vllm
from tests.support.fuzzing import CASES, mutated_bytes, mutated_values


def assert_usable(counts):
    json.dumps(figures_json(counts), allow_nan=False)
    assert min(counts.steps, counts.accepted, counts.drafted, *counts.reached) >= 0
    assert judge(cautious_acceptance(counts)).name


def assert_both_outcomes(read):
    """A reader that refuses everything, or nothing, has not been tested."""
    assert CASES / 10 < read < CASES


def test_fuzzed_metrics_give_counts_or_none():
    stand_in = LlamaCpp(width=2)
    stand_in.count([0, 2, 1])
    read = 0
    for page in mutated_bytes([stand_in.answer("/metrics", None).encode()]):
        if counters := read_counters(page.decode(errors="replace"), SERVERS["llama.cpp"]):
            assert_usable(counters.counts)
            read += 1
    assert_both_outcomes(read)


def test_fuzzed_replies_give_counts_or_none():
    stand_ins = (Vllm(per_request=True), Sglang(), LlamaCpp())
    seeds = [each.answer("/v1/chat/completions", {"return_meta_info": True}) for each in stand_ins]
    read = Counter()
    for reply in mutated_values(seeds):
        for name, server in SERVERS.items():
            if counts := server.read_reply(reply):
                assert_usable(counts)
                read[name] += 1
    for name in ("vllm", "sglang", "llama.cpp"):
        assert_both_outcomes(read[name])


def test_fuzzed_smoke_reports_are_read_or_refused(tmp_path):
    seed = {
        "version": 1,
        "verdict": "weak",
        "acceptance_length": 1.5,
        "per_position": [0.3, 0.2],
        "settings": {"max_new_tokens": 8, "temperature": 0.0},
        "prompts": [{"messages": [{"role": "user", "content": "Hi"}], "text": "Hello"}],
    }
    read = 0
    for report in mutated_values([seed]):
        (tmp_path / "smoke.json").write_text(json.dumps(report))
        try:
            smoke = read_smoke_report(tmp_path / "smoke.json")
        except ForgeError:
            continue
        assert smoke.length_with(1) <= smoke.acceptance_length
        assert all(isinstance(prompt.label, str) for prompt in smoke.prompts)
        read += 1
    assert_both_outcomes(read)
