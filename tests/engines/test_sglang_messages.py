"""SGLang's messages that no CPU can make it print, worded as in its source."""

from functools import partial

import pytest

LOADING = ("speculative/dflash_worker_v2.py", "__init__", "self.draft_worker = TpModelWorker(")
OF_TARGET = ("managers/scheduler.py", "init_tp_model_worker", "self.tp_worker = TpModelWorker(")
UNPACKING = ("models/deepseek_v2.py", "forward", "hidden_states, aux_hidden_states = hidden_states")
QWEN4 = ("models/qwen4_exp.py", "forward", "output = super().forward(")
QWEN3_VL = ("models/qwen3_vl.py", *UNPACKING[1:])
STAGING = ("speculative/dflash_worker_v2.py", "stage_sampling_params", "mask[:bs].copy_(")
SAMPLING = ("speculative/dflash_utils.py", "verify", "probs = top_p_renorm_prob(")
NO_CLASS = "ValueError: Cannot find model module. '{}' is not a registered model in the library"
UNTAPPED = "ValueError: Model {} does not implement set_dflash_layers_to_capture, which is required"
FC = (
    "ValueError: DFLASH fc.weight shape mismatch. Expected fc.weight.shape=(4096, 20480) "
    "(num_context_features=5, hidden_size=4096), but got {} for weight 'fc.weight'."
)
CAPTURED = (
    "ValueError: DFLASH target_hidden feature dim mismatch. Expected shape [N, 20480] "
    "(num_context_features=5, hidden_size=4096), but got shape=(6, {})."
)
CONTEXT = (
    "Warning: Target model's context_length (131072) is greater than the derived context_length "
    "(40960). This may lead to incorrect model outputs or CUDA errors."
)
BLOCK = (
    "DFLASH block size mismatch: using speculative_num_draft_tokens={} but draft config "
    "block_size=16."
)
FALLBACK = "[2026-05-01 11:59:59 TP0] {} has no SGLang implementation, falling back to it.\n"
NO_STATE = "AttributeError: 'NoneType' object has no attribute 'prepare_for_decode'"
NO_TAPS = "ValueError: too many values to unpack (expected 2)"
TOO_MANY = "RuntimeError: The size of tensor a (6) must match the size of tensor b (11)"
NO_KERNEL = "TypeError: 'NoneType' object is not callable"
STALE_CALL = "TypeError: {}.forward_batch_generation() got an unexpected keyword argument '{}'"


@pytest.fixture
def diagnose(diagnose):
    return partial(diagnose, engine="sglang")


def crash(error, *frames):
    stack = "".join(
        f'  File "/sgl-workspace/sglang/python/sglang/srt/{file}", line 9, in {function}\n'
        f"    {code}\n"
        for file, function, code in frames or [OF_TARGET]
    )
    return (
        "[2026-05-01 12:00:00 TP0] Scheduler hit an exception: Traceback (most recent call last):\n"
        f"{stack}{error}\n\n"
        "[2026-05-01 12:00:01] Received sigquit from a child process. It usually means the child "
        "failed."
    )


@pytest.mark.parametrize(
    ("log", "code", "words"),
    [
        (crash(NO_STATE), "launch-flag-refused", "0.5.20"),
        (crash(NO_TAPS, UNPACKING), "launch-flag-refused", "--enable-two-batch-overlap"),
        (crash(NO_TAPS, QWEN4, QWEN3_VL), "engine-target-unsupported", "Upgrade to SGLang 1.0.1"),
        (crash(NO_TAPS, QWEN3_VL), "engine-target-unsupported", "without collecting"),
        (crash(TOO_MANY, STAGING), "engine-bug", "--max-running-requests 6"),
        (crash(NO_KERNEL, SAMPLING), "engine-bug", "0.5.17"),
        (crash(STALE_CALL.format("DSparkWorkerV2", "pp_proxy_tensors")), "engine-bug", "0.5.21"),
        (crash(STALE_CALL.format("DFlashWorkerV2", "plan")), "engine-bug", "afresh"),
        (crash(NO_CLASS.format("DFlash2DraftModel")), "engine-too-old", "0.5.19"),
        (crash(NO_CLASS.format("BeamForCausalLM")), "engine-target-unknown", "0.5.23"),
        (crash(NO_CLASS.format("MyDrafter"), LOADING), "architectures-foreign", "MyDrafter"),
        (crash(UNTAPPED.format("Gemma4ForCausalLM")), "engine-target-unsupported", "0.5.14"),
        (crash(UNTAPPED.format("DbrxForCausalLM")), "engine-target-unsupported", "Another engine"),
        (FALLBACK.format("DFlash2DraftModel") + crash("KeyError: 0"), "engine-too-old", "0.5.19"),
        (
            FALLBACK.format("BeamForCausalLM") + crash(UNTAPPED.format("TransformersForCausalLM")),
            "engine-target-unsupported",
            "0.5.23",
        ),
        (
            crash("Exception: Capture cuda graph failed: CUDA out of memory."),
            "engine-out-of-memory",
            "--mem-fraction-static",
        ),
        (crash(FC.format((4096, 32768))), "tap-count-mismatch", " 8"),
        (crash(FC.format((2048, 10240))), "shape-mismatch", "2048"),
        (crash(FC.format((4096, 10240))), "engine-cannot-express", "quantized"),
        (crash(CAPTURED.format(16384)), "tap-count-mismatch", "4 states"),
        (crash(CAPTURED.format(12800)), "target-mismatch", "2560"),
        (crash(f"ValueError: {CONTEXT} To allow overriding this"), "engine-context", "40960"),
        (
            crash("RuntimeError: Cannot find any model weights with", LOADING),
            "engine-files",
            "*.pt",
        ),
    ],
    ids=lambda value: value if len(value) < 30 else "",
)
def test_the_cause_and_its_cure(diagnose, log, code, words):
    cause = diagnose(log).cause
    assert cause.code == code
    assert words in f"{cause.message} {cause.fix}"


@pytest.mark.parametrize(
    "error",
    [
        NO_TAPS,
        TOO_MANY,
        NO_KERNEL,
        NO_CLASS.format("MyModel"),
        NO_CLASS.format("Qwen3ForCausalLM"),
        "RuntimeError: Cannot find any model weights with `target`",
        "ValueError: Cannot find the config file for awq",
        "AssertionError: Attempted to load weight (torch.Size([16])) into parameter "
        "(torch.Size([128]))",
    ],
)
def test_a_failure_of_the_target_is_not_blamed_on_the_drafter(diagnose, error):
    codes = {each.code for each in diagnose(crash(error)).findings if each.severity == "error"}
    assert codes <= {"log-unexplained", "not-the-drafter"}
    assert codes


@pytest.mark.parametrize(
    ("message", "code"),
    [
        (FC.partition(" Expected")[0], "shape-mismatch"),
        (CAPTURED.partition(" Expected")[0], "tap-count-mismatch"),
        (f"ValueError: {CONTEXT}", "engine-context"),
        ("ValueError: Loaded weights leave no GPU memory for the KV cache", "engine-out-of-memory"),
    ],
)
def test_a_message_without_its_end_still_gives_the_cause(diagnose, message, code):
    assert diagnose(message).cause.code == code


def test_another_unpacking_under_the_same_target_is_not_explained(diagnose):
    kernel = ("layers/attention/qsa.py", "select", "rows, width = scores.shape")
    assert diagnose(crash(NO_TAPS, QWEN4, QWEN3_VL, kernel)).cause is None


def test_a_release_that_has_the_class_is_not_told_to_upgrade(diagnose):
    report = diagnose(crash(NO_CLASS.format("DFlash2DraftModel")), engine="sglang@0.5.19")
    assert "engine-too-old" not in {each.code for each in report.findings}


@pytest.mark.parametrize(
    ("line", "code"),
    [
        (BLOCK.format(32), "launch-draft-count"),
        (BLOCK.format(8), "log-harmless"),
        (CONTEXT, "log-harmless"),
    ],
)
def test_warnings(diagnose, line, code):
    ready = "[2026-05-01 12:00:09] The server is fired up and ready to roll!"
    report = diagnose(f"[2026-05-01 12:00:00 TP0] {line}", ready)
    assert [each.code for each in report.findings if each.evidence] == [code]
