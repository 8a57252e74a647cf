"""DSpark and Domino in the commands that read only headers and configs."""

import json

import pytest

import dflash_forge
from dflash_forge.checkpoint.open import open_checkpoint
from dflash_forge.config.dialects import schema_problem
from tests.support.cli import assert_fits_schema, forge, refusal
from tests.support.heads import HEADS, write_with_head

SERVED_BY = {
    "vanilla": "vllm sglang llama.cpp speculators mlx-vlm",
    "gated": "sglang speculators",
    "rnn": "sglang speculators",
    "narrow": "vllm sglang llama.cpp speculators mlx-vlm",
    "none": "vllm speculators",
    "confidence alone": "vllm speculators",
    "domino": "sglang",
}


@pytest.fixture
def drafter(tmp_path):
    return lambda kind, name="drafter", **changes: write_with_head(tmp_path / name, kind, **changes)


def faults(*arguments):
    found = forge("validate", *arguments, "--json").json["findings"]
    return {each["code"]: each["severity"] for each in found if each["severity"] != "info"}


@pytest.mark.parametrize("kind", [kind for kind in HEADS if kind != "none"])
def test_the_head_is_read_from_shapes_and_the_anchor_is_a_guess(kind, drafter, target):
    folder = drafter(kind)
    (folder / "config.json").unlink()
    report = forge("infer-config", folder, "-t", target, "--json").json
    assert_fits_schema(report, "infer-config")
    for name in HEADS[kind].keys() - {"shift_label", "pure_draft_prefix_len"}:
        field = report["fields"][name]
        assert (field["value"], field["source"]) == (HEADS[kind][name], "shape")
    anchor = report["fields"]["sample_from_anchor"]
    assert (anchor["value"], anchor["source"], anchor["alternatives"]) == (True, "assumed", [False])
    assert schema_problem(report["config"]) is None
    assert "error" not in faults(folder, "--engine", SERVED_BY[kind].split()[0]).values()
    assert forge("diff", folder / "config.json", folder / "model.safetensors").status == 0


@pytest.mark.parametrize(
    "engine", ["vllm", "sglang", "llama.cpp", "speculators", "mlx-vlm", "z-lab"]
)
@pytest.mark.parametrize("kind", HEADS)
def test_export_goes_to_the_engines_that_serve_the_head(kind, engine, drafter, export, tmp_path):
    folder = drafter(kind)
    outcome = export(folder, engine)
    if engine not in SERVED_BY[kind].split():
        assert outcome.status == 2 and not (tmp_path / "out").exists()
        return
    assert outcome.status == 0, outcome.stdout
    assert "engine-differs" not in outcome.codes
    exported = next((tmp_path / "out").glob("*.gguf"), tmp_path / "out")
    assert not {"error"} & {*faults(exported, "--engine", engine).values()}
    assert "config-key-misplaced" not in faults(exported, "--engine", engine)
    drafts = 7 if kind == "domino" else 8
    assert outcome.json["draft_tokens"] == drafts + (engine in ("sglang", "mlx-vlm"))
    if kind != "none" and (kind, engine) != ("narrow", "llama.cpp"):
        assert forge("diff", folder, exported, "--json").status == 0


def test_specforges_own_config_stops_the_servers_until_it_is_fixed(drafter):
    folder = drafter("vanilla", nested={"sample_from_anchor": False})
    for engine in ("vllm", "sglang"):
        assert faults(folder, "--engine", engine)["config-key-misplaced"] == "error"
    forge("validate", folder, "--fix")
    assert json.loads((folder / "config.json").read_text())["sample_from_anchor"] is False
    assert faults(folder, "--engine", "vllm") == faults(folder, "--engine", "sglang") == {}


def test_dominos_class_name_is_rewritten_for_sglang(drafter, export):
    folder = drafter("domino", nested={"shift_label": None})
    assert faults(folder, "--engine", "sglang")["architectures-foreign"] == "error"
    config = export(folder, "sglang").json["config"]
    assert config["architectures"] == ["DFlashDraftModel"]
    assert (
        config["dflash_config"].items()
        >= {"projector_type": "domino", "shift_label": False}.items()
    )


@pytest.mark.parametrize("engine", ["vllm", "llama.cpp"])
def test_domino_under_dflashs_class_name_stops_other_engines(engine, drafter):
    folder = drafter("domino", architectures=["DFlashDraftModel"])
    assert faults(folder, "--engine", engine)["engine-cannot-express"] == "error"


def test_a_prefix_that_sglang_cannot_run_is_refused(drafter, export):
    outcome = export(drafter("domino", nested={"pure_draft_prefix_len": 2}), "sglang")
    assert outcome.codes == ["engine-cannot-express"]


def test_without_a_head_it_is_exported_as_dflash(drafter, export):
    report = export(drafter("none"), "vllm").json
    assert report["config"]["architectures"] == ["DFlashDraftModel"]
    assert report["config"]["dflash_config"]["sample_from_anchor"] is True
    assert "markov" not in json.dumps(report["config"])
    assert json.loads(report["arguments"][-1])["method"] == "dflash"


@pytest.mark.parametrize(
    ("line", "wanted"),
    [
        ("vllm serve TARGET", '"method": "dspark"'),
        ("""vllm serve TARGET --speculative-config '{"method": "mtp"}'""", '"method": "dspark"'),
        ("sglang serve --model-path TARGET --speculative-algorithm DFLASH", "DSPARK"),
        ("sglang serve --model-path TARGET", "--speculative-dspark-block-size 7"),
    ],
)
def test_a_launch_line_is_switched_to_dsparks_method(line, wanted, drafter, target, tmp_path):
    folder, line = drafter("vanilla", sample_from_anchor=False), line.replace("TARGET", str(target))
    switched = dflash_forge.export(folder, tmp_path / "out", engine=None, command=line).command
    assert wanted in switched
    assert dflash_forge.validate(tmp_path / "out", command=switched).ok
    wrong = switched.replace('"dspark"', '"dflash"').replace("DSPARK", "DFLASH")
    found = dflash_forge.validate(tmp_path / "out", command=wrong).findings
    assert [each.code for each in found if each.severity == "error"] == ["launch-flag-refused"]


def test_llama_cpp_gets_no_confidence_head_that_it_cannot_load(drafter, export, tmp_path):
    assert "engine-will-ignore" in export(drafter("narrow"), "llama.cpp").codes
    written = open_checkpoint(next((tmp_path / "out").glob("*.gguf")))
    assert not any("conf" in name for name in written.tensors)
    assert written.metadata["dflash.has_confidence_head"] is False
    assert written.metadata["dflash.sample_from_anchor"] is True


def test_silence_on_the_anchor_is_reported_where_engines_disagree(drafter, export, tmp_path):
    export(drafter("vanilla"), "speculators")
    path = tmp_path / "out" / "config.json"
    config = json.loads(path.read_text())
    del config["sample_from_anchor"]
    path.write_text(json.dumps(config))
    assert faults(path.parent)["drafts-from-anchor"] == "warning"
    assert "engine-differs" in faults(path.parent, "--engine", "vllm")


@pytest.mark.parametrize(
    ("kind", "nested", "field", "impact"),
    [
        ("vanilla", {"sample_from_anchor": False}, "sample_from_anchor", "acceptance"),
        ("vanilla", {"markov_head_type": "rnn"}, "markov_head_type", "breaks"),
        ("domino", {"shift_label": False}, "sample_from_anchor", "acceptance"),
        ("domino", {"emb_dim": 16}, "emb_dim", "breaks"),
    ],
)
def test_a_changed_key_is_found(kind, nested, field, impact, drafter):
    folders = drafter(kind, "a"), drafter(kind, "b", nested=nested)
    found = forge("diff", *(folder / "config.json" for folder in folders), "--json").json
    assert {each["field"]: each["impact"] for each in found["differences"]} == {field: impact}
    assert ("shape-mismatch" in faults(folders[1])) == (impact == "breaks")


@pytest.mark.parametrize(
    ("kind", "shapes", "code"),
    [
        ("vanilla", {"markov_head.markov_w2.weight": None}, "tensor-missing"),
        ("gated", {"markov_head.gate_proj.weight": (8, 32)}, "tensor-contradiction"),
        ("rnn", {"confidence_head.proj.weight": (1, 33)}, "tensor-contradiction"),
        ("domino", {"prefix_gru.weight_ih_l0": (30, 16)}, "tensor-contradiction"),
    ],
)
def test_a_damaged_head_is_named(kind, shapes, code, drafter, target, export):
    folder = drafter(kind, shapes=shapes)
    assert faults(folder)[code] == "error"
    assert next(iter(shapes)) in refusal("infer-config", folder, "-t", target, "-o", "-")["message"]
    assert export(folder, "sglang").status == 2


def test_domino_with_a_transformer_is_exported_as_it_is_and_not_run(drafter, export, target):
    gru = dict.fromkeys(["prefix_gru.weight_ih_l0", "prefix_gru.weight_hh_l0"])
    folder = drafter(
        "domino",
        shapes={**gru, "corrector.norm.weight": (10,)},
        nested={"conditional_head": "transformer", "gru_hidden_dim": None, "shift_label": False},
        architectures=["DFlash2DominoDraftModel"],
    )
    assert faults(folder, "--engine", "sglang") == {}
    assert export(folder, "sglang").json["config"]["architectures"] == ["DFlash2DominoDraftModel"]
    assert refusal("infer-config", folder, "-t", target, "-o", "-")["code"] == "variant-unsupported"


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_vendors_class_is_not_held_to_these_rules(engine, drafter):
    folder = drafter("rnn", architectures=["MistralLarge4DSparkModel"])
    assert set(faults(folder, "--engine", engine)) == {"engine-not-verified"}


@pytest.mark.parametrize(("engine", "oldest"), [("vllm", "0.27.0"), ("sglang", "0.5.19")])
def test_an_idle_anchor_needs_a_release_that_reads_the_key(engine, oldest, drafter, export):
    report = export(drafter("vanilla", sample_from_anchor=False), engine).json
    assert report["minimum_version"]["version"] == oldest


def test_modelopts_names_for_dsparks_keys(drafter, export):
    own = {"shift_label": False, "use_confidence_head": True, "enable_confidence_head": None}
    folder = drafter("vanilla", nested=own, architectures=["DFlashDraftModel"])
    for engine in ("vllm", "sglang"):
        assert faults(folder, "--engine", engine)["architectures-foreign"] == "error"
    outcome = export(folder, "vllm")
    wanted = {"sample_from_anchor": False, "enable_confidence_head": True}
    assert outcome.json["config"].items() >= wanted.items()
    assert outcome.json["config"]["architectures"] == ["Qwen3DSparkModel"]
    assert "config-key-unread" not in outcome.codes


def test_set_takes_dominos_own_name_for_the_anchor(drafter, target):
    options = ("-t", target, "-o", "-", "--set", "shift_label=false")
    config = forge("infer-config", drafter("domino"), *options).json
    assert config["dflash_config"]["shift_label"] is False
    assert "sample_from_anchor" not in config["dflash_forge"]["assumed"]


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_the_speculators_layout_is_exported_under_a_servers_class(
    engine, drafter, target, tmp_path
):
    own = tmp_path / "own"
    source = drafter("vanilla", sample_from_anchor=False)
    config = dflash_forge.export(source, own, engine="speculators", target=target).config
    names = {"architectures": ["DSparkSpeculator"], "model_type": "dspark"}
    (own / "config.json").write_text(json.dumps(config | names))
    config = dflash_forge.export(own, tmp_path / "out", engine=engine, target=target).config
    wanted = {"architectures": ["Qwen3DSparkModel"], "sample_from_anchor": False, "markov_rank": 8}
    assert config.items() >= (wanted | {"model_type": "qwen3"}).items()
