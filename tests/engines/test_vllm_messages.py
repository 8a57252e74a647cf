"""Messages of vLLM that mean different things by what they name, or by where they were raised."""

import pytest

from tests.support.logs import vllm

DRAFTER = "model_executor/models/qwen3_dflash.py", "load_weights"
TARGET = "v1/worker/gpu/model_runner.py", "load_model"
FC = "model_executor/models/qwen3_dflash.py", "combine_hidden_states"
LOADER = "model_executor/layers/linear.py", "weight_loader"


@pytest.fixture
def cause_of(diagnose):
    def read(message, *frames, version="0.24.0", earlier=""):
        # The folder's name must not pass for a frame of the drafter.
        lines = [
            f'  File "/models/dflash/.venv/vllm/{file}", line 9, in {function}\n    go()\n'
            for file, function in frames
        ]
        log = f"{earlier}Traceback (most recent call last):\n{''.join(lines)}{message}"
        return diagnose(log, engine=f"vllm@{version}" if version else "vllm").cause

    return read


def unsupported(config, name):
    return (
        f"pydantic_core._pydantic_core.ValidationError: 1 validation error for {config}Config\n"
        f"  Value error, Model architectures ['{name}'] are not supported for now. Supported"
    )


@pytest.mark.parametrize(
    ("config", "name", "code", "words"),
    [
        ("Speculative", "DFlash2DraftModel", "engine-too-old", "0.28.0"),
        ("Speculative", "DFlashLagunaForCausalLM", "engine-too-old", "0.25.0"),
        ("Speculative", "DFlashQwen3ForCausalLM", "architectures-foreign", "whole model"),
        ("Speculative", "DFlashQwen3DSparkModel", "launch-flag-refused", "method to dspark"),
        ("Speculative", "Eagle3DFlashDraftModel", "launch-no-drafter", "method to dflash"),
        ("Model", "DFlash2DraftModel", "drafter-as-model", "Serve the target"),
        ("Model", "AliceAIForCausalLM", "engine-target-unknown", "0.33.0"),
        ("Model", "NobodysForCausalLM", "not-the-drafter", "NobodysForCausalLM"),
    ],
)
def test_an_unknown_class_is_told_by_its_name_and_whose_it_is(cause_of, config, name, code, words):
    cause = cause_of(unsupported(config, name), TARGET)
    assert cause.code == code and words in f"{cause.message} {cause.fix}"


@pytest.mark.parametrize("name", ["DFlashDraftModel", "NobodysMTPModel"])
def test_no_cause_is_made_up_for_a_class_that_the_release_has_or_of_another_method(cause_of, name):
    assert cause_of(unsupported("Speculative", name), TARGET) is None


@pytest.mark.parametrize(
    ("target", "upgrade"), [("AXK1ForCausalLM", True), ("GPT2LMHeadModel", False), ("New", False)]
)
def test_an_upgrade_is_offered_only_where_it_can_tap_the_target(cause_of, target, upgrade):
    earlier = f"INFO 05-01 12:00:00 [model.py:8] Resolved architecture: {target}\n"
    cause = cause_of(
        "RuntimeError: Model does not support EAGLE3 interface", TARGET, earlier=earlier
    )
    assert cause.code == "engine-target-unsupported" and target in cause.message
    assert ("Upgrade to" in cause.fix) == upgrade


@pytest.mark.parametrize(
    ("tensor", "code"),
    [
        ("model.fc.weight", "engine-tensor-names"),
        ("encoder.fc.weight", "engine-too-old"),
        ("layers.0.self_attn.attention_sink_bias", "engine-too-old"),
        ("candidate_selector.hidden_projection.weight", "dflash2-under-dflash1-config"),
        ("markov_head.markov_w1.weight", "architectures-foreign"),
        ("fc.weight_scale", "engine-quantization"),
        ("router.weight", "tensor-unknown"),
    ],
)
def test_a_tensor_without_a_place_is_told_by_its_name(cause_of, tensor, code):
    assert cause_of(f"KeyError: '{tensor}'", TARGET, DRAFTER).code == code


@pytest.mark.parametrize(
    "message",
    [
        "KeyError: 'model.layers.0.mlp.down_proj.weight_packed'",
        "AssertionError",
        "AssertionError: Attempted to load weight (torch.Size([64])) into parameter "
        "(torch.Size([128]))",
        "AssertionError: Tried to load weights of size torch.Size([64, 128])to a parameter of "
        "size torch.Size([64, 192])",
    ],
)
def test_what_any_model_can_raise_is_the_drafter_s_only_under_its_frames(cause_of, message):
    assert cause_of(message, TARGET, DRAFTER, LOADER) is not None
    assert cause_of(message, TARGET, LOADER) is None


def test_a_tensor_of_the_target_clears_the_drafter(cause_of):
    message = "ValueError: There is no module or parameter named 'visual' in Qwen3ForCausalLM."
    assert cause_of(message, TARGET).code == "not-the-drafter"
    assert cause_of(message, TARGET, ("v1/spec_decode/draft_model.py", "load_model")) is None


def test_too_many_states_cannot_come_of_a_missing_tap(cause_of):
    message = "RuntimeError: mat1 and mat2 shapes cannot be multiplied (16x{} and 12800x2560)"
    assert "a tap is" in cause_of(message.format(10240), FC).message
    assert "a tap is" not in cause_of(message.format(20480), FC).message


def test_a_context_that_does_not_fit_is_cut_to_vllm_s_estimate(cause_of):
    cause = cause_of(
        "ValueError: To serve at least one request with the model's max seq len (262144), (9.5 GiB "
        "KV cache is needed, which is larger than the available KV cache memory (2.1 GiB). Based "
        "on the available memory, the estimated maximum model length is 57344. Try increasing",
        TARGET,
    )
    assert (cause.code, cause.cure.flags) == ("engine-out-of-memory", {"--max-model-len": "57344"})


def test_a_failed_kernel_names_no_cause(cause_of):
    message = "torch.AcceleratorError: CUDA error: an illegal memory access was encountered"
    assert cause_of(message, TARGET, FC) is None


def test_an_error_that_a_warning_quotes_is_no_cause(cause_of):
    earlier = (
        "ERROR 05-01 12:00:00 [repo_utils.py:47] Error retrieving safetensors: Repo id must be in "
        "the form 'repo_name' or 'namespace/repo_name': '/models/target'., retrying 1 of 2\n"
    )
    assert cause_of("TypeError: something new", TARGET, earlier=earlier) is None


@pytest.mark.parametrize(
    ("message", "code"),
    [
        ("KeyError: 'model.layers.61.mtp_block.main_proj.weight'", "launch-no-drafter"),
        ("ValueError: Window left is not the same for all layers.", "launch-flag-refused"),
        ("ValueError: Adaptive verification captures varlen decode graphs", "launch-flag-refused"),
        (
            "AttributeError: 'QKVParallelLinear' object has no attribute 'weight'",
            "engine-quantization",
        ),
        (
            "TypeError: DFlashProposer.dummy_run() got an unexpected keyword argument 'n'",
            "engine-bug",
        ),
        ("AssertionError: expected size 4==15, stride 64==64 at dim=0", "engine-bug"),
        ("AssertionError: expected size 4==4, stride 64==128 at dim=0", None),
        ("AssertionError: 6 is not divisible by 4", None),
        ("RuntimeError: NPU out of memory. Tried to allocate 2 GiB", "engine-out-of-memory"),
    ],
)
def test_a_message_needs_no_traceback_if_it_is_distinctive(cause_of, message, code):
    assert getattr(cause_of(message, version=None), "code", None) == code


def test_a_runner_that_is_shut_down_half_built_is_no_cause(cause_of):
    message = "AttributeError: 'GPUModelRunner' object has no attribute 'caches'"
    assert cause_of(message, TARGET).code == "engine-bug"
    assert cause_of(message, (TARGET[0], "shutdown")) is None


@pytest.fixture
def cause_while_serving(diagnose):
    def read(*lines, accepted=500):
        metrics = (
            f"SpecDecoding metrics: Mean acceptance length: {1 + accepted / 200:.2f}, Accepted: "
            f"{accepted} tokens, Drafted: 1400 tokens"
        )
        log = vllm("\n".join(["Application startup complete.", *lines, metrics]))
        return getattr(diagnose(log, engine="vllm@0.30.0").cause, "code", None)

    return read


def test_a_grammar_s_refusal_is_a_cause_only_if_it_ends_the_request(cause_while_serving):
    refused = "Failed to advance FSM for request a for tokens 5."
    assert cause_while_serving(refused) is None
    assert cause_while_serving(refused, "Unexpected: grammar rejected tokens [5]") == "engine-bug"


def test_a_drafter_without_graphs_is_no_cause_and_hides_none(cause_while_serving):
    eager = (
        "DFlash draft attention (X) does not support full CUDA graphs; running the draft eagerly."
    )
    assert cause_while_serving(eager) is None
    assert cause_while_serving(eager, accepted=0) == "verdict-broken"


@pytest.mark.parametrize(
    ("drafter", "accepted", "code"),
    [
        ("DFlash2DraftModel", 0, "engine-dtype"),
        ("DFlash2DraftModel", 500, None),
        ("DFlashDraftModel", 0, "verdict-broken"),
    ],
)
def test_float16_is_blamed_only_where_dflash_2_gets_nothing_accepted(
    cause_while_serving, drafter, accepted, code
):
    lines = f"Resolved architecture: {drafter}", "Casting torch.bfloat16 to torch.float16."
    assert cause_while_serving(*lines, accepted=accepted) == code


def test_a_port_that_vllm_gets_around_is_no_cause(cause_of):
    earlier = (
        "WARNING 05-01 12:00:00 [utils.py:9] Address already in use. Retrying with a new port.\n"
    )
    assert cause_of("TypeError: something new", TARGET, earlier=earlier) is None
    assert cause_of("OSError: [Errno 98] Address already in use", TARGET).code == "not-the-drafter"
