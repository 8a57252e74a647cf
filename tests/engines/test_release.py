"""Naming a release, learning it from a server or an image, and saying no more than is known."""

import pytest

from dflash_forge import ForgeError, validate
from dflash_forge.engines.release import Release
from tests.support.validate import FAULTS, TARGET, severities, write_drafter


@pytest.mark.parametrize(
    ("text", "option"),
    [
        ("vLLM==v0.28.0", "vllm@0.28.0"),
        ("llama_cpp", "llama.cpp"),
        (" MLX-VLM ", "mlx-vlm"),
        *((f"vllm{between}0.28", "vllm@0.28.0") for between in ("-", " v", ":", "=")),
        *((f"vllm@0.28.0{end}", "vllm@0.28.0") for end in ("+cu129", "+rocm7.2", "-x86_64")),
        (
            "vllm@0.23.1rc1.dev1340+g0123abcde.d20260801",
            "vllm@0.23.1rc1.dev1340+g0123abcde.d20260801",
        ),
        ("vllm/vllm-openai:v0.21.0-cu129-ubuntu2404", "vllm@0.21.0"),
        ("localhost:5000/vllm/vllm-openai-rocm:v0.21.0@sha256:0a1b", "vllm@0.21.0"),
        ("public.ecr.aws/q9t5s3a7/vllm-cpu-release-repo:v0.21.0", "vllm@0.21.0"),
        ("mirror.example/vllm-openai:v0.21.0", "vllm@0.21.0"),
        ("lmsysorg/sglang:v0.5.15.post1-rocm720-mi35x", "sglang@0.5.15.post1"),
        (
            "lmsysorg/sglang-rocm:v0.5.19-rocm720-mi35x-20260917",
            "sglang@0.5.19+rocm720.mi35x.20260917",
        ),
        *((f"vllm/vllm-openai{end}", "vllm") for end in ("", ":latest", ":nightly-0a1b2c3")),
        ("vllm/vllm-openai@sha256:0a1b", "vllm"),
        ("nvcr.io/nvidia/vllm:26.01-py3", "vllm"),
        ("someone/vllm-fork:v0.21.0", "vllm"),
    ],
)
def test_spellings(text, option):
    assert Release.parse(text).option == option
    assert Release.parse(text) == Release.parse(option)


@pytest.mark.parametrize("text", ["ollama", "vllm@latest", "sglang@1", "vllm@26.01", "a/b:1.2"])
def test_what_names_no_release_is_refused(text):
    with pytest.raises(ForgeError) as refusal:
        Release.parse(text)
    assert refusal.value.finding.code == "engine-unknown"


@pytest.mark.parametrize("version", [None, "dev", "main", "26.01"])
def test_a_server_that_names_no_release_is_judged_as_the_newest(version):
    release = Release.of_server("vllm", version)
    assert (release.is_named, release.version) == (False, release.engine.version)


@pytest.mark.parametrize(
    ("version", "has_them"),
    [("0.20.1+cu128", True), ("0.21.1rc1.dev5+gabc", True), ("0.1.dev1", True), ("0.26.0", False)],
)
def test_a_running_release_has_only_its_own_silent_faults(version, has_them):
    ids = {fault.id for fault in Release.of_server("vllm", version).silent_faults}
    assert ({"vllm/taps-early", "vllm/sliding-ignored"} <= ids) == has_them
    assert "vllm/token-budget" not in ids


@pytest.mark.parametrize(
    ("text", "first", "last"),
    [
        ("vllm@0.25.1+cpu", "0.25.1", "0.25.1"),
        ("vllm@0.25.1.post1", "0.25.1", "0.25.1"),
        ("sglang@0.5.12.post1", "0.5.12.post1", "0.5.12.post1"),
        ("vllm@0.26.0rc2", "0.25.1", "0.26.0"),
        ("sglang@1.0.0", "0.5.23", "1.0.1"),
        ("vllm@0.23.1rc1.dev1340+g0123abcde", "0.23.0", None),
        ("sglang@0.5.19.dev20260901+gf959851eb", "0.5.18", None),
        ("vllm@0.23.0+faa43dbf.nv26.7.cu131", "0.23.0", None),
    ],
)
def test_a_version_stands_for_the_releases_that_it_may_be(text, first, last):
    release = Release.parse(text)
    read = release.engine.releases
    assert release.candidates == read[read.index(first) : read.index(last or read[-1]) + 1]
    assert release.is_exact == (first == last and "vllm@0.25.1.post" not in text)


@pytest.fixture
def check(tmp_path):
    """A drafter of mixed layers, which vLLM misreads up to 0.24.0 and refuses in 0.25."""

    def check(engine, fault=None, **options):
        folder = write_drafter(tmp_path / "drafter", *([FAULTS[fault].config] if fault else []))
        return validate(folder, target=TARGET, engine=engine, **options)

    return check


@pytest.mark.parametrize(
    "version",
    [
        "0.25.1rc1.dev9+gabc",
        "0.19.1rc1.dev110",
        "0.1.dev1+gabc",
        "0.0.0",
        "0.25.1+fork",
        "0.26.0rc1",
    ],
)
def test_a_fault_of_a_part_of_the_range_is_no_error(check, version):
    assert severities(check("vllm@0.25.1"))["engine-too-old"] == "error"
    report = check(f"vllm@{version}")
    (refusal,) = [each for each in report.findings if "refuses a mix" in each.message]
    assert report.ok and refusal.severity == "warning" and "If it is like 0.25" in refusal.message
    assert ("may be newer" in refusal.message) == (version != "0.26.0rc1")


@pytest.mark.parametrize("version", ["0.5.14.dev9+gabc", "0.0.0.dev0", "1.0.2.dev1"])
@pytest.mark.parametrize("flag", ["--speculative-draft-window-size 4", "--enable-dp-attention"])
def test_a_fault_of_the_whole_range_stays_an_error(check, version, flag):
    line = f"sglang serve {TARGET} --speculative-algorithm DFLASH --speculative-draft-model-path d"
    assert check(f"sglang@{version}", command=line).ok
    assert not check(f"sglang@{version}", command=f"{line} --dp 2 {flag}").ok


def test_what_only_a_part_of_the_range_reads_or_refuses_is_left_open(check):
    def taps(version):
        use = check(f"vllm@{version}").engines[0].effective["target_layer_ids"]
        return use.status, use.value

    assert taps("0.21.0rc1") == ("differs", [0, 15, 30, 45, 60])
    assert taps("0.21.1rc1.dev9") == ("unknown", None)
    assert taps("0.22.1rc1.dev9") == ("stated", [1, 16, 31, 46, 61])
    assert check("vllm@0.24.1rc1.dev9", "window switched off").ok
    assert not check("vllm@0.26.1rc1.dev9", "window switched off").ok


@pytest.mark.parametrize(
    ("engine", "severity"),
    [
        *((engine, "info") for engine in ("vllm", "sglang@1.0.0", "vllm@0.34.0.post1", "z-lab")),
        *((engine, "warning") for engine in ("vllm@1.0", "vllm@nightly", "mlx-vlm@0.6.0")),
    ],
)
def test_an_unknown_release_is_said_to_be_so(check, engine, severity):
    (note,) = [each for each in check(engine).findings if each.code == "engine-not-verified"]
    assert note.severity == severity and "unknown" in note.message


def test_no_version_need_be_named_to_pass_a_strict_check(check):
    assert check("vllm", strict=True).ok and not check("vllm@1.0", strict=True).ok


@pytest.mark.parametrize(
    ("said", "option"),
    [
        *((said, "llama.cpp@b9222") for said in ("b9222", "9222", "b9222-abcdef12")),
        ("version: 0.3.0-dev (build 10666, commit 4e97ac86e)", "llama.cpp@b10666"),
        ("version: 10700 (abc1234)", "llama.cpp@b10700"),
        ("b9222-turboquant", "llama.cpp@b9222+turboquant"),
        ("b1-f5e6915", "llama.cpp@b12651"),
        *((said, "llama.cpp") for said in ("b0-unknown", "b1-1234567", "b10f9ca58", "v0.4.1")),
    ],
)
def test_a_build_of_llama_cpp_goes_by_its_number_or_a_known_commit(said, option):
    assert Release.of_server("llama.cpp", said).option == option


@pytest.mark.parametrize(
    ("engine", "expected"),
    [
        ("ghcr.io/ggml-org/llama.cpp:server-cuda-b9222", {"engine-too-old": "error"}),
        ("llama.cpp@f5e6915c2", {}),
        *((f"llama.cpp@{x}", {"engine-not-verified": "warning"}) for x in (10066, 13000, "0.4.1")),
    ],
)
def test_the_builds_of_llama_cpp_are_ordered(check, engine, expected):
    assert severities(check(engine)) == severities(check("llama.cpp")) | expected


def test_a_fork_of_llama_cpp_may_have_what_its_build_lacks(check):
    report = check("llama.cpp@b9222-turboquant")
    assert report.ok and severities(report)["engine-too-old"] == "warning"


@pytest.mark.parametrize(
    ("version", "like"),
    [("9.0", "{0}"), ("nightly", "{0}"), ("0.31.1rc1.dev9", "0.31.0 to {0}")],
)
def test_nothing_is_stated_as_a_fact_of_code_that_was_not_read(check, version, like):
    settings = '{"method": "dflash", "model": "d", "num_speculative_tokens": 15}'
    line = f"vllm serve {TARGET} -pp 2 -sc '{settings}'"
    report = check(f"vllm@{version}", "window switched off", command=line)
    said = [each.message for each in report.findings if each.code != "engine-not-verified"]
    claims = [claim for message in said for claim in message.split(f"vLLM {version} ")[1:]]
    presumed = f"is taken to be like {like.format(report.engines[0].rules_version)}, "
    assert not report.ok and len(claims) >= 3 and all(c.startswith(presumed) for c in claims)
