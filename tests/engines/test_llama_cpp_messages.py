"""Logs of a real llama-server, and what no CPU can make it print, worded as in its source."""

from pathlib import Path

import pytest

from dflash_forge import doctor

LOGS = Path(__file__).parents[1] / "fixtures" / "logs" / "llama.cpp"
CAUSES = {
    "healthy": None,
    "drafter-as-model": "drafter-as-model",
    "extra-tensors": "engine-tensor-names",
    "fork-architecture": "engine-layout",
    "no-mask": "mask-missing",
    "no-target-layers": "taps-missing",
    "old-architecture": "engine-too-old",  # b9222
    "old-type": "engine-too-old",
    "other-target": "target-mismatch",
    "other-type": "speculation-off",
    "out-of-memory": "engine-out-of-memory",  # beside the line that a drafter alone gives too
    "safetensors": "engine-files",
    "type-simple": "speculation-off",
}
LOADER = "llama_model_load: error loading model: "
COUNT = LOADER + "done_getting_tensors: wrong number of tensors; expected {}, got {}"
OF_MODEL = "srv    load_model: failed to load model, '/models/a.gguf'"
OF_DRAFTER = "srv    load_model: failed to load draft model, '/models/b.gguf'"
ALONE = (
    "llama_init_from_model: failed to initialize the context: dflash requires ctx_other to be set"
)
RANGE = LOADER + "vector::_M_range_check: __n (which is {}) >= this->size() (which is {})"
SHAPE = (
    LOADER + "check_tensor_dims: tensor 'blk.0.attn_q.weight' has wrong shape; expected 1, got 2"
)
NO_KEY = LOADER + "error loading model hyperparameters: key not found in model: "
UNPLACED = "Received {} parameters not in model: \n"
NO_FIT = "/src/ggml.c:3389: GGML_ASSERT(ggml_can_mul_mat(a, b)) failed"


@pytest.mark.parametrize("log", sorted(LOGS.iterdir()), ids=lambda path: path.stem)
def test_a_real_log_gets_its_cause(log):
    report = doctor(log)
    assert (report.cause and report.cause.code) == CAUSES[log.stem]
    assert report.ok == (log.stem == "healthy") != bool(report.cure)


@pytest.mark.parametrize(
    ("lines", "code"),
    [
        ([LOADER + "unknown model architecture: 'dflash'"], "engine-too-old"),
        ([LOADER + "unknown model architecture: 'dflash'", OF_MODEL], "drafter-as-model"),
        ([LOADER + "unknown model architecture: 'qwen35-dflash-draft'"], "engine-layout"),
        ([LOADER + "unknown model architecture: 'qwen35'", OF_MODEL], "not-the-drafter"),
        ([COUNT.format(81, 58)], "engine-too-old"),  # DFlash 2, of five layers
        ([COUNT.format(62, 58), OF_DRAFTER], "engine-too-old"),  # DSpark
        ([COUNT.format(78, 58), OF_DRAFTER], "engine-tensor-names"),  # attention biases
        ([COUNT.format(76, 69), OF_DRAFTER], "engine-tensor-names"),  # a gate in each of six layers
        ([NO_KEY + "dflash.embedding_length"], "config-key-missing"),
        ([NO_KEY + "dflash.expert_count"], "engine-layout"),
        ([NO_KEY + "dflash-draft.context_length"], "engine-layout"),
        ([NO_KEY + "qwen3.context_length"], None),
        ([COUNT.format(866, 851), OF_MODEL], "not-the-drafter"),
        ([ALONE], None),
        ([ALONE, "ValueError: Failed to create llama_context"], "drafter-as-model"),
        (["srv    load_model: loading model '/m/a-DSpark.gguf'", ALONE], "drafter-as-model"),
        (["srv    load_model: loading model '/dflash/a.gguf'", ALONE], None),
        ([LOADER + "invalid vector subscript", OF_DRAFTER], "engine-out-of-memory"),
        ([RANGE.format(1, 1), OF_DRAFTER], "engine-out-of-memory"),
        ([RANGE.format(2**64 - 1, 248320), OF_DRAFTER], None),
        ([SHAPE, OF_DRAFTER], "shape-mismatch"),
        ([SHAPE, OF_MODEL], None),
        ([NO_FIT], None),
        (["srv    load_model: loading draft model '/models/b.gguf'", NO_FIT], "target-mismatch"),
        (["process: llama_decode(ctx_dft) failed rc=-1 (n_tokens=4, offset=0)"], "engine-bug"),
        (["0.02.000.000 E srv    send_error: request exceeds the available context size"], None),
        (["srv        decode: failed to process speculative batch"], "engine-bug"),
        (
            ['/src/llama-graph.cpp:9: GGML_ASSERT(src && "layer input tensor is null") failed'],
            "engine-target-unsupported",
        ),
    ],
)
def test_a_fragment_gets_what_it_proves(diagnose, lines, code):
    cause = diagnose(*lines).cause
    assert (cause and cause.code) == code


@pytest.mark.parametrize(
    ("words", "code"),
    [
        ("wrong number of tensors", "engine-tensor-names"),
        ("unknown model architecture", "engine-too-old"),
        ("requires 'target_layers'", "taps-missing"),
        ("invalid vector subscript", "engine-out-of-memory"),
        ("_M_range_check", "engine-out-of-memory"),
        ("Received 69 parameters not in model", "drafter-as-model"),
    ],
)
def test_the_bare_words_of_a_message_get_a_likely_cause(diagnose, words, code):
    cause = diagnose(words).cause
    assert cause.code == code and "likely" in cause.message


@pytest.mark.parametrize(
    ("flags", "code"),
    [("--spec-type draft-dflash", "engine-too-old"), ("--spec-type dflash", None), ("", None)],
)
def test_a_low_build_number_alone_may_be_a_fork_s(diagnose, flags, code):
    cause = diagnose(f"$ llama-server -m a.gguf -md b.gguf {flags}", "build: 4800 (abcdef1)").cause
    assert (cause and cause.code) == code


def test_a_build_that_has_dflash2_is_not_called_too_old_for_it(diagnose):
    assert diagnose(COUNT.format(81, 58), engine="llama.cpp@b10000").cause.code == "engine-too-old"
    assert diagnose(COUNT.format(81, 58), engine="llama.cpp@b11000").cause.code != "engine-too-old"


@pytest.mark.parametrize(
    ("names", "is_a_drafter"),
    [
        ("fc.weight,\nhidden_norm.weight,\nnorm.weight.", True),
        ("language_model.fc.weight,\nlanguage_model.hidden_norm.weight.", True),
        ("candidate_selector.hidden_projection.weight,\nfc.weight,\nhidden_norm.weight.", True),
        ("mtp.fc.weight,\nmtp.pre_fc_norm_hidden.weight.", False),
    ],
)
def test_mlx_s_list_of_names_tells_a_drafter_loaded_as_a_model(diagnose, names, is_a_drafter):
    report = diagnose(f"ValueError: Received 58 parameters not in model: \n{names}")
    assert (report.cause and report.cause.code) == ("drafter-as-model" if is_a_drafter else None)


@pytest.mark.parametrize(
    ("why", "code"),
    [
        (UNPLACED.format(1) + "lm_head.weight.", "engine-tensor-names"),
        (UNPLACED.format(15) + "candidate_selector.a.weight.", "architectures-foreign"),
        (UNPLACED.format(2) + "markov_head.a,\nmarkov_head.b.", "engine-cannot-express"),
        (UNPLACED.format(72) + "fc.biases,\nfc.scales.", "quantization-config-missing"),
        (UNPLACED.format(40) + "mtp.fc.weight,\nmtp.norm.weight.", "not-the-drafter"),
        (UNPLACED.format(40) + "vision_tower.norm.weight.", "speculation-off"),
        (
            "DFlashDraftModelArgs.__init__() missing 1 required positional argument: 'rope_theta'",
            "config-key-misplaced",
        ),
        ("Unsupported target text model: <class 'a.B'>", "engine-target-unsupported"),
        ("404 Client Error", "file-not-found"),
        ("load() got an unexpected keyword argument 'lazy'", "engine-bug"),
        ("something new", "speculation-off"),
    ],
)
def test_a_message_is_known_inside_a_wrapper_s_own(diagnose, why, code):
    line = (
        f"WARNING omlx.engine_pool - DFlash start failed for m: {why}. Falling back to vlm engine."
    )
    assert diagnose(line).cause.code == code


@pytest.mark.parametrize(
    "line",
    [
        "ValueError: Received 2 parameters not in model",
        "TypeError: load() got an unexpected keyword argument 'lazy'",
    ],
)
def test_mlx_s_words_with_no_sign_of_a_drafter_get_no_cause(diagnose, line):
    assert diagnose(line).cause is None


@pytest.mark.parametrize(
    ("lead", "is_llama_cpp_s"), [("error:", True), ("RuntimeError: [METAL] It failed:", False)]
)
def test_a_full_mac_gets_the_cure_of_the_engine_that_says_so(diagnose, lead, is_llama_cpp_s):
    line = f"{lead} Insufficient Memory (00000008:kIOGPUCommandBufferCallbackErrorOutOfMemory)"
    cause = diagnose(line).cause
    assert cause.code == "engine-out-of-memory" and ("--ctx-size" in cause.fix) == is_llama_cpp_s
