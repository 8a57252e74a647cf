"""`trace --states`, by following the commands that it prints."""

import shlex
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from tests.support.cli import assert_fits_schema, forge
from tests.support.listing import listing
from tests.support.traces import Serving, launch_settings, steps_of, write_states


def prepare(pair, folder, *options):
    """The two printed commands, and a function that runs the second against a server."""
    first = pair.trace(folder / "trace", "--states", folder / "st ates", *options)
    assert_fits_schema(first.json, "trace")
    assert (first.status, first.json["output"], first.codes) == (0, None, ["states-awaited"])
    launch, again = map(shlex.split, first.json["commands"])

    def run_again(server):
        at = again.index("--server") + 1
        return forge(*again[1:at], server.url, *again[at + 1 :], "--json")

    return launch, run_again


def write_all(launch, pair):
    texts = [ids + reply for ids, reply in zip(pair.ids, pair.replies, strict=True)]
    return [write_states(launch, pair, text[:-1], 9 - n) for n, text in enumerate(texts)]


@pytest.mark.parametrize("way", ["replies", "prompts alone", "text"])
def test_vllms_files_replay_as_the_live_loop(pair, tmp_path, way):
    source = ("--text", pair.text) if way == "text" else pair.asked
    launch, run_again = prepare(pair, tmp_path, *source, "--layers", "0,2")
    assert launch_settings(launch)[0] == [1, 3, 4]
    with Serving(pair=pair, owner="vllm", launch=launch, saves_replies=way == "replies") as server:
        report = run_again(server).json
    assert (report["layers"], report["target_passes"], report["own_share"]) == ([0, 2, 3, -1], 0, 1)
    assert ("/v1/completions" in server.requests) == (way != "replies")
    assert steps_of(pair.smoke("--trace", tmp_path / "trace").json) == steps_of(pair.live)


def test_the_gpus_are_vllms_and_need_not_be_visible_here(pair, tmp_path):
    launch, _ = prepare(pair, tmp_path, *pair.asked, "--gpus", "91,90")
    assert launch[0] == "CUDA_VISIBLE_DEVICES=90,91"
    assert launch[launch.index("--tensor-parallel-size") + 1] == "2"


@pytest.mark.parametrize(("gpus", "visible"), [((), "4,GPU-b,6"), (("--gpus", "1,2"), "GPU-b,6")])
def test_the_line_keeps_to_the_gpus_that_this_shell_sees(
    pair, tmp_path, monkeypatch, gpus, visible
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,GPU-b,6")
    launch, _ = prepare(pair, tmp_path, *pair.asked, *gpus)
    assert launch[0] == f"CUDA_VISIBLE_DEVICES={visible}"


def test_a_revision_is_a_flag_of_its_own(pair, tmp_path, monkeypatch):
    shutil.copytree(pair.target, tmp_path / "models--org--big/snapshots" / ("a" * 40))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    options = ("--states", tmp_path / "states", "-o", tmp_path / "trace", "--json")
    launch, _ = forge("trace", "--target", f"org/big@{'a' * 40}", *options).json["commands"]
    assert launch.startswith("vllm serve org/big ") and f"--revision {'a' * 40}" in launch


def test_files_that_were_requested_by_other_means_are_matched_by_their_tokens(pair, tmp_path):
    launch, _ = prepare(pair, tmp_path, *pair.asked)
    write_all(launch, pair)
    assert pair.trace(tmp_path / "trace", "--states", tmp_path / "st ates").status == 0
    assert steps_of(pair.smoke("--trace", tmp_path / "trace").json) == steps_of(pair.live)


@pytest.mark.parametrize(
    ("damage", "code", "named"),
    [
        (lambda states: None, "states-missing", "1 of 4"),
        (lambda states: states[:, :2].contiguous(), "states-invalid", "manifest needs"),
        (lambda states: states.index_fill(0, torch.tensor(3), torch.nan), "states-invalid", "NaN"),
        (lambda states: states.bfloat16(), "states-invalid", "BF16"),
    ],
)
def test_a_file_that_cannot_be_used_is_named(pair, tmp_path, damage, code, named):
    launch, _ = prepare(pair, tmp_path, *pair.asked)
    path = Path(write_all(launch, pair)[1])
    tensors = {name: each.clone() for name, each in load_file(path).items()}
    path.unlink()
    if (states := damage(tensors["hidden_states"])) is not None:
        save_file(tensors | {"hidden_states": states}, path)
    outcome = pair.trace(tmp_path / "trace", "--states", path.parent)
    assert (outcome.codes, named in outcome.text) == ([code], True)
    assert [each.name for each in tmp_path.iterdir()] == ["st ates"]


def test_files_without_a_manifest_are_not_guessed_at(pair, tmp_path):
    launch, _ = prepare(pair, tmp_path, *pair.asked, "--layers", "0,2")
    write_all(launch, pair)
    states = ("--states", tmp_path / "st ates", *pair.asked)
    assert pair.trace(tmp_path / "trace", *states, "--layers", "1").codes == ["states-invalid"]
    (tmp_path / "st ates" / "manifest.json").unlink()
    assert pair.trace(tmp_path / "trace", *states).codes == ["states-invalid"]
    assert pair.trace(tmp_path / "trace", *states, "--layers", "0,2").codes == ["states-invalid"]
    assert pair.trace(tmp_path / "trace", *states, "--layers", "0,2,3").json["own_share"] == 1


def test_only_the_server_that_began_a_folder_completes_it(pair, tmp_path):
    launch, run_again = prepare(pair, tmp_path, *pair.asked)
    card = {"id": "m", "owned_by": "vllm", "root": "/a"}
    with Serving(pair=pair, owner="vllm", launch=launch, override=listing(card)) as server:
        assert run_again(server).status == 0
        for path in (tmp_path / "trace", min((tmp_path / "st ates").glob("*.safetensors"))):
            path.unlink()
        card["root"] = "/b"
        refused = run_again(server)
        assert (refused.codes, "root /a" in refused.text) == (["states-invalid"], True)
        card["root"] = "/a"
        assert run_again(server).status == 0


def test_a_server_that_writes_no_states_is_noticed_and_its_replies_are_dropped(pair, tmp_path):
    launch, run_again = prepare(pair, tmp_path, *pair.asked)
    with Serving(pair=pair, owner="vllm") as wrong:
        assert run_again(wrong).codes == ["states-missing"]
        with Serving(pair=pair, owner="vllm", launch=launch) as right:
            assert run_again(right).status == 0
    assert len(right.bodies) == len(wrong.bodies) == len(pair.replies)
