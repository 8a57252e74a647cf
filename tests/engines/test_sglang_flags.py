"""The bounds of the flags that SGLang cannot combine with a drafter."""

import pytest

from dflash_forge import validate
from tests.support.sglang_lines import (
    DECODE,
    DECODE_CACHE,
    DP,
    DP_HEAD,
    LORA,
    NEW_DP,
    PREFILL,
    line_writer,
)
from tests.support.validate import severities


@pytest.fixture(scope="module")
def severity(tmp_path_factory):
    line = line_writer(tmp_path_factory.mktemp("models"))

    def of(algorithm, flags, version):
        report = validate(None, command=line(algorithm, flags), engine=f"sglang@{version}")
        return severities(report).get("launch-flag-refused")

    return of


@pytest.mark.parametrize(
    ("algorithm", "flags", "refusing", "taking"),
    [
        ("DFLASH", DECODE, "0.5.11", "0.5.20"),
        ("DFLASH", DECODE, "0.5.19", "0.5.20"),
        ("DSPARK", DECODE, "0.5.16", "0.5.17"),
        ("DFLASH", DECODE_CACHE, "0.5.23", "1.0.1"),
        ("DSPARK", DECODE_CACHE, "0.5.20", "0.5.21"),
        ("DFLASH", f"{PREFILL} --pp-size 2", "0.5.23", "1.0.1"),
        ("DSPARK", f"{PREFILL} --pp-size 2", "0.5.20", "0.5.21"),
        ("DFLASH", f"{DP} {DP_HEAD}", "0.5.22", "0.5.23"),
        ("DSPARK", f"{DP} {DP_HEAD}", "1.0.1", "0.5.16"),
        ("DFLASH", "--tp-size 2 --dcp-size 2 --enable-hierarchical-cache", "0.5.23", "1.0.1"),
        ("DFLASH", "--tp 2 --dcp 2 --enable-hicache", "0.5.23", "1.0.1"),
        ("DFLASH", LORA, "0.5.18", "0.5.19"),
        ("DFLASH", "--enable-unified-memory", "0.5.21", "0.5.22"),
        ("DSPARK", "--enable-unified-memory", "0.5.17", "0.5.18"),
        ("DFLASH", "--enable-lmcache", "0.5.21", "0.5.20"),
    ],
)
def test_a_refusal_has_its_bounds(severity, algorithm, flags, refusing, taking):
    assert severity(algorithm, flags, refusing) == "error"
    assert severity(algorithm, flags, taking) is None


@pytest.mark.parametrize(
    ("algorithm", "flags", "expected"),
    [
        ("DFLASH", "--tp-size 2 --ep-size 2 --weight-cache-mode off --dwdp-size 1", None),
        ("DFLASH", "--attention-backend flex_attention", "error"),
        ("DFLASH", f"{NEW_DP} {DP_HEAD} --attn-cp-size 2", "error"),
        ("DFLASH", f"{NEW_DP} {DP_HEAD} --moe-a2a-backend deepep", None),
        ("DSPARK", f"{NEW_DP} {DP_HEAD} --moe-a2a-backend deepep", "error"),
        ("DFLASH", "--enable-two-batch-overlap", "warning"),
    ],
)
def test_the_newest_release(severity, algorithm, flags, expected):
    assert severity(algorithm, flags, "1.0.1") == expected
