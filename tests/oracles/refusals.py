"""How each engine fails, for each reason that we give for a stop. Any other exception is a bug."""

import re
import traceback

_ANY_ENGINE = {
    "architectures-foreign": r"ValueError .*\] is not registered",
    "layer-types-length": r"Validation.*must be equal to the number of `layer_types`",
    "model-type-foreign": r"ValueError .*Should have a `model_type` key",
    "engine-layout": r"ValueError .*Should have a `model_type` key",
    "taps-duplicate": r"ValueError .*fc takes 5 hidden states, not 4",
    "rope-partial": r"RuntimeError in apply_rotary_pos_emb: The size of tensor a \(128\) .* \(64\)",
    "config-value-type": r"FieldValidationError .*Field '(hidden_size|sliding_window)'"
    r"|TypeError .*(concatenate str|operand type\(s\) for .*: 'str')",
}
_NO_WINDOW = {
    "z-lab": r"TypeError .*'NoneType' object cannot be interpreted as an integer",
    "vllm": r"ValueError .*sliding attention requires a window size",
    "sglang": r"ValueError .*sliding_attention layers require config.sliding_window",
}
_BY_ENGINE = {
    "z-lab": {
        "tap-out-of-range": r"IndexError in extract_context_feature",
        "mask-missing": r"TypeError .*'fill_value' .* not NoneType",
        "mask-out-of-range": r"IndexError in embedding",
        "layer-types-foreign": r"AttributeError .*'LinearAttentionLayer'",
        "num-target-layers-missing": r"AttributeError .*no attribute 'num_target_layers'",
        "config-value-type": _ANY_ENGINE["config-value-type"] + r"|'fill_value' .* not str",
    },
    "vllm": {
        "tap-out-of-range": r"ValueError .*fc takes 5 hidden states, not 4",
        "taps-missing": r"ValueError .*fc takes 5 hidden states, not 3",
        "mask-missing": r"ValueError .*must specify `dflash_config.mask_token_id`",
        "rope-mrope": r"AssertionError .*sum\(self.mrope_section\)",
        "config-key-missing": r"KeyError .*'(mask_token_id|aux_hidden_state_layer_ids)'",
    },
    "sglang": {
        "tap-out-of-range": r"ValueError .*out-of-range layer id.*target_num_layers=64",
        "num-target-layers-is-tap-count": r"ValueError .*out-of-range .*target_num_layers=5\.",
        "layer-types-foreign": r"ValueError .*Unsupported DFLASH draft layer type",
        "config-value-type": _ANY_ENGINE["config-value-type"] + r"|mask_token_id must be an int",
    },
    "llama.cpp": {
        "tap-out-of-range": r"IndexError .*the target has no such layer",
        "taps-missing": r"KeyError .*'target_layers'",
        "mask-missing": r"KeyError .*'tokenizer.ggml.mask_token_id'",
        "config-key-misplaced": r"KeyError .*'tokenizer.ggml.mask_token_id'",
        # Given the target's architecture, the converter takes the drafter for that model.
        "architectures-foreign": r"NotImplementedError .*Architecture .* not supported"
        r"|AssertionError .*mtp",
        "config-value-type": r"required argument is not (an integer|a float)|concatenate str",
        "engine-layout": r"KeyError .*could not find any of: .*'num_hidden_layers'"
        r"|NotImplementedError .*'DFlashSpeculator' not supported",
    },
    "speculators": {
        "tap-out-of-range": r"IndexError .*the target has no such hidden state",
        "taps-missing": r"ValueError .*has no `dflash_config.target_layer_ids`"
        r"|TypeError .*'NoneType' has no len\(\).*target_layer_ids",
        "block-size-missing": r"ValueError .*has no `block_size`",
        "vocab-mismatch": r"AssertionError .*Padding_idx must be within num_embeddings",
        "config-value-type": _ANY_ENGINE["config-value-type"] + r"|hidden_size=5120 but base_model",
    },
}


def describe(failure):
    """One line: the type, the function that raised, the message and the line of code."""
    frames = traceback.extract_tb(failure.__traceback__)
    frame = [each for each in frames if not each.name.startswith("<")][-1]
    return " ".join(f"{type(failure).__name__} in {frame.name}: {failure} {frame.line}".split())


def explains(engine, code, failure):
    window = dict.fromkeys(("sliding-window-off", "sliding-window-missing"), _NO_WINDOW.get(engine))
    pattern = (_ANY_ENGINE | window | _BY_ENGINE[engine]).get(code)
    return bool(pattern and re.search(pattern, describe(failure)))
