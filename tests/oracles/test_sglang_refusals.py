"""validate fails a launch line if, and only if, SGLang's own checks of its arguments do."""

from itertools import product

import pytest

from dflash_forge import validate
from tests.support.sglang_lines import (
    DECODE_CACHE,
    DP,
    DP_HEAD,
    LORA,
    NEW_DP,
    PREFILL,
    line_writer,
)
from tests.support.vendors import VENDORS

pytestmark = pytest.mark.oracle

ALWAYS = [
    *("", PREFILL, DECODE_CACHE, LORA, "--pp-size 2", f"{PREFILL} --pp-size 2"),
    *("--tp-size 2 --ep-size 2", "--tp-size 2 --dp-size 2", "--tp-size 2 --attn-cp-size 2"),
    *("--enable-lmcache", "--enable-mixed-chunk", "--attention-backend flex_attention"),
    *("--speculative-skip-dp-mlp-sync", "--speculative-num-steps 3", DP),
]
LATER = [
    *("--tp-size 2 --dcp-size 2", "--enable-unified-memory", "--weight-cache-mode daemon"),
    *("--tp-size 2 --enable-layernorm-sp", f"{PREFILL} --tp-size 2 --dwdp-size 2"),
]
BESIDE_DP = ["", DP_HEAD, f"{DP_HEAD} --attn-cp-size 2", f"{DP_HEAD} --moe-a2a-backend deepep"]
RELEASES = {
    "0.5.11": (["DFLASH"], ALWAYS),
    "0.5.20": (["DFLASH", "DSPARK"], [*ALWAYS, *LATER, *(f"{DP} {x}" for x in BESIDE_DP)]),
    "1.0.1": (["DFLASH", "DSPARK"], [*ALWAYS, *LATER, *(f"{NEW_DP} {x}" for x in BESIDE_DP)]),
}


@pytest.mark.parametrize("version", RELEASES)
def test_flags(in_release, subtests, tmp_path, version):
    cases, write = list(product(*RELEASES[version])), line_writer(tmp_path)
    lines = [write(*case) for case in cases]
    results = in_release("sglang", version, [line.split() for line in lines])
    assert {"error" in result for result in results} == {True, False}
    for case, line, result in zip(cases, lines, results, strict=True):
        with subtests.test(" ".join(case)):
            report = validate(None, command=line, engine=f"sglang@{version}")
            assert report.ok == ("error" not in result), (result, report.findings)


def test_dspark_in_the_speculators_layout(in_release, tmp_path):
    line = line_writer(tmp_path)("DSPARK", "").split()[:-1]
    changes = {"whole": {}, "reduced": {"draft_vocab_size": 100}}
    lines = [[*line, str(VENDORS["speculators"](tmp_path / k, v))] for k, v in changes.items()]
    whole, reduced = in_release("sglang", "1.0.1", lines, load=True)
    assert whole["unfilled"] == []
    assert "draft_vocab_size conflicts" in reduced["error"]
