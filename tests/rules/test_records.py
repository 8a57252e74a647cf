"""A record speaks only against the drafter that it may be, and a convention against none."""

import shlex

import pytest

from dflash_forge import diff, validate
from dflash_forge.config.dialects import read_stated, write_speculators, write_zlab
from dflash_forge.drafters.reference import find_reference
from dflash_forge.drafters.registry import TABLE
from tests.support.checkpoints import write_target
from tests.support.cli import forge, refusal
from tests.support.validate import (
    GONE,
    MASK,
    TAPS,
    TARGET,
    TRUE,
    F,
    changed,
    severities,
    write_config,
    write_drafter,
)

RECORD = "z-lab/Qwen3.6-27B-DFlash"
LATE, EARLY = [2, 17, 32, 47, 62], [0, 15, 30, 45, 60]
OWN_SHAPE = changed({"intermediate_size": 10240, "num_attention_heads": 40})
OWN_VALUES = [
    {TAPS: LATE},
    {TAPS: EARLY},
    {TAPS: [4, 16, 28, 40, 52]},
    {MASK: 248077},
    {"rope_theta": 10000},
    {"block_size": 7},
    {"layer_types": ["sliding_attention"] * 5},
]
VENDORS = changed({"architectures": ["AcmeDSparkModel"], "model_type": "acme", "markov_rank": 256})


def recorded(name):
    return write_zlab(find_reference(name).stated)


def as_speculators(config, target=TARGET):
    return write_speculators(read_stated(config, "config", TABLE), target)


def noting(target, config=TRUE):
    return config | {"dflash_forge": {"version": 1, "target": target, "assumed": []}}


@pytest.fixture
def written(tmp_path):
    return lambda config: write_config(tmp_path / "config.json", config)


def found(report, code):
    return [each.severity for each in report.findings if each.code == code]


@pytest.mark.parametrize("changes", OWN_VALUES, ids=str)
def test_values_are_held_only_against_a_published_drafter_that_it_may_be(written, changes):
    path = written(changed(changes))
    for target in (TARGET, None):
        assert severities(validate(path, target=target))
    assert severities(validate(path, target="Qwen/Qwen3.8-27B")) == {}  # a sibling
    assert severities(validate(written(changed(changes, OWN_SHAPE)), target=TARGET)) == {}
    trained_anew = changed(changes, recorded("specforge/qwen3.6-27b-dspark"))
    trained_anew = changed(
        {"dflash_config.block_size": GONE, "rope_parameters": GONE}, trained_anew
    )
    assert not found(validate(written(trained_anew), target=TARGET), "differs-from-published")


def test_a_training_config_does_not_shift_the_taps_of_its_shape(written):
    config = changed({TAPS: [1, 16, 31, 46, 61]}, recorded("specforge/qwen3.6-27b-dspark"))
    assert found(validate(written(config), target=TARGET), "taps-shifted") == []


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({TAPS: LATE}, "taps-shifted"),
        ({TAPS: EARLY}, "taps-shifted"),
        ({TAPS: [1, 13, 26, 38, 50]}, "taps-other-depth"),
        ({"rope_theta": 10000}, "rope-theta-unlike-target"),
        ({MASK: 248100, "pad_token_id": 248100}, "mask-is-pad-or-eos"),
    ],
)
def test_a_convention_gives_a_note_that_says_to_measure(written, changes, code):
    report = validate(written(changed(changes, OWN_SHAPE)), target=TARGET, strict=True)
    (note,) = (each for each in report.findings if each.code == code)
    assert report.ok and note.fix.startswith(("Measure it: ", "Read the taps from the weights: "))


def test_speculators_may_store_the_even_spacing_as_it_is(written):
    own, converted = (as_speculators(changed({TAPS: EARLY}, c)) for c in (OWN_SHAPE, TRUE))
    assert found(validate(written(own)), "taps-shifted") == []
    assert found(validate(written(converted)), "taps-shifted") == ["warning"]


def test_speculators_with_another_block_is_no_conversion(written):
    path = written(as_speculators(changed({TAPS: EARLY, "block_size": 8})))
    assert severities(validate(path)) == {} and diff(path).ok


def test_a_record_of_a_few_values_still_shows_a_slip(written):
    theirs = find_reference("z-lab/Qwen3.5-27B-DFlash").values["target_layer_ids"]
    for layers, expected in ((6, ["warning"]), (4, ["info"])):
        own = {"num_hidden_layers": layers, "layer_types": [F] * layers}
        path = written(changed(own | {TAPS: [tap + 1 for tap in theirs]}))
        assert found(validate(path, target="Qwen/Qwen3.5-27B"), "taps-shifted") == expected


def test_what_was_copied_from_another_drafter_is_still_caught(written, tmp_path):
    report = validate(written(changed({TAPS: [1, 9, 17, 25, 33]}, OWN_SHAPE)), target=TARGET)
    assert found(report, "taps-other-depth") == ["warning"]
    siblings = changed({"layer_types": [F] * 5, "use_sliding_window": False})
    copy = write_target(tmp_path / "Qwen3.6-27B-AWQ", 5120, 64, 248320)
    assert found(validate(written(siblings), target=copy), "differs-from-published") == ["warning"]


@pytest.mark.parametrize(
    ("folder", "expected"),
    [("model", ["warning"]), ("Qwen3.6-27B-tuned", ["warning"]), ("Qwen3.8-27B-FP8", ["info"])],
)
def test_a_folder_may_hold_the_target_unless_it_is_named_after_another(
    written, tmp_path, folder, expected
):
    target = write_target(tmp_path / folder, 5120, 64, 248320)
    assert (
        found(validate(written(changed({TAPS: LATE})), target=target), "taps-shifted") == expected
    )


def test_with_no_target_the_config_s_own_description_of_it_counts(written):
    deeper = changed({"num_target_layers": 80, TAPS: [3, 20, 40, 60, 75]})
    assert severities(validate(written(deeper))) == {}
    # The record of Qwen3-4B's drafter has no vocabulary, but its target has.
    config = recorded("specforge/qwen3-4b-dflash") | {"vocab_size": 248320}
    assert (
        severities(validate(written(changed({MASK: 248070, "mask_token_id": GONE}, config)))) == {}
    )


def test_with_no_target_the_usual_taps_may_be_a_sibling_s(written):
    config = changed({TAPS: [1, 16, 31, 46, 61]}, recorded("z-lab/Qwen3.8-27B-DFlash2"))
    assert severities(validate(written(config))) == {}
    report = validate(written(config), target="Qwen/Qwen3.8-27B")
    assert severities(report) == {"differs-from-published": "warning"}


@pytest.mark.parametrize(
    ("repo", "is_copy"), [("acme/Rocket-DFlash", False), ("acme/Qwen3.6-27B-DFlash-mirror", True)]
)
def test_a_hub_repo_of_another_name_is_another_drafter(hub, tmp_path, repo, is_copy):
    hub.repos[repo, "main"] = write_drafter(tmp_path / "repo", changed({"block_size": 8}))
    assert bool(found(validate(repo), "differs-from-published")) == is_copy
    assert diff(repo).ok != is_copy


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({"partial_rotary_factor": 0.25}, "rope-partial"),
        ({"hidden_act": "gelu_pytorch_tanh"}, "hidden-act-unusual"),
        ({"vocab_size": GONE}, "config-key-missing"),
        ({"num_target_layers": GONE}, "num-target-layers-missing"),
    ],
)
def test_a_vendor_s_class_is_not_held_to_z_lab_s_habits(written, changes, code):
    assert found(validate(written(changed(changes)), target=TARGET), code)
    report = validate(written(changed(changes, VENDORS)), target=TARGET)
    assert not found(report, code) and report.repairs == ()


def test_an_engine_that_serves_a_headless_dspark_draws_no_advice(written):
    path = written(changed({"architectures": ["Qwen3DSparkModel"], "markov_rank": 0}))
    assert found(validate(path), "drafts-from-anchor") == ["warning"]
    assert found(validate(path, engine="vllm"), "drafts-from-anchor") == []


UNRECORDED = {
    "another width": changed({"hidden_size": 3072}),
    "another vocabulary": changed({"vocab_size": 262144}),
    "another depth": changed({"num_target_layers": 80}),
    "sizes of its own": OWN_SHAPE,
    "a sibling target": noting("Qwen/Qwen3.8-27B"),
    "an unknown target": noting("acme/Rocket-27B"),
    "another variant": noting(TARGET, recorded("z-lab/Qwen3.8-27B-DFlash2")),
    "not the training config's shape": recorded("specforge/qwen3.6-27b-dspark")
    | {"intermediate_size": 10240},
}


@pytest.mark.parametrize("name", UNRECORDED)
def test_diff_says_that_there_is_no_record(written, name):
    assert refusal("diff", written(UNRECORDED[name]))["code"] == "reference-not-found"


def test_what_diff_offers_instead_runs(written):
    fix = refusal("diff", written(UNRECORDED["a sibling target"]))["fix"]
    with_target, with_twin = (shlex.split(command)[1:] for command in fix.split("`")[1::2])
    assert forge(*with_target).status == 0
    assert forge(*with_twin, "--json").json["b_kind"] == "reference"


@pytest.mark.parametrize(
    "config",
    [
        noting(TARGET, OWN_SHAPE),
        as_speculators(changed({"draft_vocab_size": 32000, "block_size": 8})),
    ],
)
def test_a_second_drafter_for_the_target_is_free_to_differ(written, config):
    report = diff(written(config))
    assert report.b == RECORD and report.differences and report.ok


@pytest.mark.parametrize(
    "target", ["acme/Qwen3.6-27B-AWQ", "acme/Qwen3.6-27B-Chat", "/models/mine"]
)
def test_a_copy_or_a_fine_tune_of_the_target_keeps_its_record(written, target):
    report = diff(written(noting(target, changed({TAPS: LATE}))))
    assert report.b == RECORD and not report.ok


def test_the_weights_choose_the_record_where_the_config_is_another_s(tmp_path):
    report = diff(write_drafter(tmp_path, recorded("z-lab/Qwen3-8B-DFlash-b16")))
    assert report.b in (RECORD, "z-lab/Qwen3.5-27B-DFlash@old") and not report.ok
