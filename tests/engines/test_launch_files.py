"""Compose, Kubernetes and --config files: what is read from them, and how they are edited."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from dflash_forge import ForgeError
from dflash_forge.engines.launch.read import launch_lines, read_launch_line
from dflash_forge.engines.launch.switch import switched
from dflash_forge.rules.launch import unread_parts
from dflash_forge.rules.launch_file import arguments_arrive, container_sees
from tests.support.launch_lines import IMAGE, compose, saved

SPEC = '{"method": "dflash", "model": "org/old", "num_speculative_tokens": 7}'
COMPACT = SPEC.replace(" ", "")
ESCAPED = SPEC.replace('"', '\\"')


def pod(body, volumes="", image=IMAGE):
    lines = "".join(f"    {line}\n" for line in body.split("\n"))
    return f"# ours\nkind: Pod\nspec:\n  containers:\n  - image: {image}\n{lines}{volumes}"


# Each serves org/big on two GPUs. SPECULATION stands for its drafter's flag, or for nothing.
FORMS = {
    "folded": (
        compose("command: > # why\n  --model org/big\n  -tp 2\n  SPECULATION\n# ports\nipc: host"),
        f"--speculative-config '{SPEC}'",
    ),
    "literal": (compose("command: |\n  org/big\n  SPECULATION\n  -tp 2"), f"-sc '{SPEC}'"),
    "plain": (compose("command: org/big -tp 2 SPECULATION  # why"), f"-sc '{COMPACT}'"),
    "plain lines": (compose("command:\n  org/big\n  -tp 2 SPECULATION"), f"-sc '{COMPACT}'"),
    "double quotes": (compose('command: "org/big\\t-tp 2 SPECULATION"'), f"-sc '{ESCAPED}'"),
    "single quotes": (compose("command: 'org/big SPECULATION -tp 2'"), f"-sc ''{SPEC}''"),
    "list": (
        compose(
            "command:\n  - org/big # why\nSPECULATION\n  - -tp\n  - '2' # two\nvolumes:\n- a:/a"
        ),
        f"  - --speculative-config\n      - '{SPEC}'",
    ),
    "flow": (
        compose('command: [org/big, SPECULATION "-tp", "2"]\nvolumes: ["./a:/a"] # why'),
        '"-sc.method", dflash, "-sc.model", org/old, -sc.num_speculative_tokens=7,',
    ),
    "variables": (
        compose("command: >\n  ${BIG:-org/big} -tp ${GPUS-${MORE:-2}} --x $$HOME\n  SPECULATION"),
        f"-sc '{SPEC}'",
    ),
    "shell in a string": (
        compose(
            'entrypoint: ""\nenvironment: [N=2]\n'
            'command: >\n  bash -c "cd /tmp && vllm serve org/big -tp $$N\n  SPECULATION"'
        ),
        f"-sc '{ESCAPED}'",
    ),
    "shell in a list": (
        compose(
            "entrypoint: [/bin/bash, -lc]\ncommand:\n- |\n  set -e # why\n"
            "  exec vllm serve ${BIG:-org/big} \\\n    -tp 2 SPECULATION\n  echo $$? done"
        ),
        f"-sc '{SPEC}'",
    ),
    "words passed on": (
        compose(
            "entrypoint: [bash, -c, 'exec vllm serve \"$$@\" -tp 2', --]\n"
            "command:\n- org/big\nSPECULATION"
        ),
        f"- '-sc={SPEC}'",
    ),
    "anchors": (
        f"x-base: &base\n  image: {IMAGE}\n  command: &flags >-\n    org/big -tp 2 SPECULATION\n"
        "services:\n  llm:\n    <<: *base\n    ipc: host # why\n",
        f"-sc '{SPEC}'",
    ),
    "fragment": (
        f"  llm:\n    image: {IMAGE}\n    command: >\n      org/big -tp 2 SPECULATION",
        f"-sc '{SPEC}'",
    ),
    "pod": (
        pod(
            'env:\n- {name: N, value: "2"}\nargs:\n- org/big\n- -tp=$(N)\nSPECULATION\n'
            "volumeMounts:\n- name: drafter\n  mountPath: /dev/shm",
            "  volumes:\n  - name: drafter\n    emptyDir: {}\n---\nkind: Service\n",
        ),
        f"- '--speculative-config={SPEC}'",
    ),
    "pod with a shell": (
        pod('command: [sh, -c]\nargs: ["vllm serve org/big -tp 2 SPECULATION"]'),
        f"-sc '{ESCAPED}'",
    ),
    "json": (
        json.dumps(
            {"spec": {"containers": [{"image": IMAGE, "args": ["org/big", "-tp=2", "HERE"]}]}},
            indent="\t",
        ).replace('"HERE"', 'SPECULATION "--enforce-eager"'),
        f'"-sc", "{ESCAPED}",',
    ),
}
ODD_FOLDER = "it's: a $HOME #1"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def form(name, *, speculates=True):
    text, speculation = FORMS[name]
    return text.replace("SPECULATION", speculation * speculates)


def without_launch(value):
    if isinstance(value, dict):
        edited = ("command", "args", "volumes", "volumeMounts")
        return {key: without_launch(each) for key, each in value.items() if key not in edited}
    return list(map(without_launch, value)) if isinstance(value, list) else value


def loaded(text):
    return json.loads(text) if text.startswith("{") else list(yaml.safe_load_all(text))


@pytest.mark.parametrize("name", FORMS)
def test_each_form_is_read(name):
    text = form(name)
    line = read_launch_line(text)
    assert (line.target, line.tensor_parallel, line.release.version) == ("org/big", 2, "0.35.0")
    assert (line.speculation.drafter, line.drafts) == ("org/old", 7)
    assert not [*unread_parts(line), *arguments_arrive.check(line), *container_sees.check(line)]
    for quote, part in (
        (line.quote("--speculative-config"), "dflash"),
        (line.quote_image(), IMAGE),
    ):
        assert part in quote.text
        assert quote.text.startswith(text.split("\n")[quote.line - 1].strip())


@pytest.mark.parametrize("drafter", ["new", ODD_FOLDER])
@pytest.mark.parametrize("speculates", [True, False])
@pytest.mark.parametrize("name", FORMS)
def test_an_edit_changes_the_drafter_and_its_mount_and_nothing_else(name, speculates, drafter):
    text, drafter = form(name, speculates=speculates), Path(drafter).absolute()
    before = read_launch_line(text)
    edited = switched(before, drafter, 5, "")[0].text
    after = read_launch_line(edited)
    assert (after.speculation.drafter, after.drafts) == (str(drafter), 5)
    assert after.container.mounts == before.container.mounts | {drafter: drafter}
    others = [{k: v for k, v in x.flags.items() if "specul" not in k} for x in (before, after)]
    assert others[0] == others[1]
    assert without_launch(loaded(edited)) == without_launch(loaded(text))
    for kept in ("# ours", "# why", "# ports", "# two", "${BIG:-org/big}", "$$", "$(N)"):
        assert edited.count(kept) >= text.count(kept)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("docker-compose"), reason="needs docker-compose")
@pytest.mark.parametrize("name", [name for name in FORMS if "services:" in form(name)])
def test_compose_itself_reads_the_same_words(name):
    text = form(name) + "volumes: {a: {}}\n"
    for each in (text, switched(read_launch_line(text), Path("/", ODD_FOLDER), 5, "")[0].text):
        line = read_launch_line(saved("compose.yaml", each))
        command = ["docker-compose", "-p", "test", "config", "--format", "json"]
        printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        service = json.loads(printed.replace("$$", "$"))["services"]["llm"]
        assert line.workload.values == (service.get("entrypoint") or []) + service["command"]
        binds = [volume for volume in service.get("volumes", ()) if volume["type"] == "bind"]
        for bind in binds:
            assert line.container.outside(bind["target"]).absolute() == Path(bind["source"])


def test_an_edit_keeps_to_the_layout():
    text = compose("command: >\n  --model-path org/big\n  --port 1\nports:\n  - 1:1", "sglang")
    text = text.replace("--model-path", "sglang serve\n      --model-path")
    assert switched(read_launch_line(text), Path("/d"), 7, "")[0].text == text.replace(
        "--port 1\n",
        "--port 1\n      --speculative-algorithm DFLASH\n      --speculative-draft-model-path /d\n"
        "      --speculative-num-draft-tokens 8\n",
    ).replace("- 1:1\n", "- 1:1\n    volumes:\n      - /d:/d:ro\n")


def test_a_leader_and_its_workers_are_one_server_and_are_all_edited():
    def template(rank):
        return {"spec": {"containers": [{"image": IMAGE, "args": ["a/b", f"--node-rank={rank}"]}]}}

    group = {"leaderTemplate": template(0), "workerTemplate": template(1)}
    text = yaml.safe_dump({"kind": "LeaderWorkerSet", "spec": {"leaderWorkerTemplate": group}})
    edited = switched(read_launch_line(text), Path("/d"), 7, "")[0].text
    assert [each.container.outside(each.speculation.drafter) for each in launch_lines(edited)] == [
        Path("/d")
    ] * 2


def test_of_several_servers_the_one_that_speculates_is_meant():
    text = form("folded") + f"  embed:\n    image: {IMAGE}\n    command: org/small\n"
    assert [line.target for line in launch_lines(text)] == ["org/big", "org/small"]
    assert read_launch_line(text).target == "org/big"


def test_another_container_s_script_is_not_read():
    text = form("folded") + '  side:\n    command: [sh, -c, "echo don\'t"]\n'
    assert read_launch_line(text).target == "org/big"


def test_a_new_flag_comes_after_words_that_could_not_be_read():
    body = "entrypoint: [sh, -c, 'vllm serve $$@ $$MORE', --]\ncommand: [a/b]"
    after = switched(read_launch_line(compose(body)), Path("/d"), 7, "")[0]
    assert after.words[2:5] == ("a/b", "$MORE", "--speculative-config")


def test_what_cannot_be_edited_safely_is_put_in_words():
    saved(".env", f"MORE=-tp 2 -sc '{COMPACT}'")
    with pytest.raises(ForgeError, match=r"set these arguments yourself: --speculative-config"):
        switched(read_launch_line(compose("command: a/b ${MORE}")), Path("/d"), 7, "")
    shared = compose("command: a/b\nvolumes: &all [./a:/a]") + "    volumes: *all\n"
    after, findings = switched(read_launch_line(shared), Path("/d"), 7, "")
    assert yaml.safe_load(after.text)["services"]["db"]["volumes"] == ["./a:/a"]
    assert [f.fix for f in findings if f.severity == "warning"] == ['Add "/d:/d:ro" to volumes.']


def test_variables_and_paths_count_from_the_file_s_folder(monkeypatch):
    saved("app/.env", "# ours\nexport TAG=v0.21.0 # old\nROOT='./m'\nBIG=\"/m/${TAG}\"\nN=1")
    saved("app/m/v0.21.0/config.json", "{}")
    monkeypatch.setenv("N", "4")
    body = "command: $BIG -tp $N\nvolumes:\n- {type: bind, source: '${ROOT}', target: /m}"
    line = read_launch_line(saved("app/compose.yaml", compose(body, "vllm/vllm-openai:${TAG}")))
    assert (line.release.version, line.tensor_parallel) == ("0.21.0", 4)
    assert line.on_this_machine(line.target) == "app/m/v0.21.0"
    assert line.quote().source == "app/compose.yaml"


def test_llama_cpp_takes_flags_from_variables():
    saved("llama.env", "LLAMA_ARG_MODEL=/m/a.gguf\nLLAMA_ARG_CTX_SIZE=1")
    body = "env_file: llama.env\nenvironment:\n  LLAMA_ARG_CTX_SIZE: 4096"
    line = read_launch_line(compose(body, "ghcr.io/ggml-org/llama.cpp:server-cuda"))
    assert (line.target, line.flags["--ctx-size"]) == ("/m/a.gguf", "4096")
    after = switched(line, Path("/d/drafter.gguf"), 7, "")[0]
    assert "/d/drafter.gguf" in yaml.safe_load(after.text)["services"]["llm"]["command"]


def test_kserve_s_predictor_is_a_vllm_server():
    model = {"modelFormat": {"name": "huggingface"}, "storageUri": "hf://org/big"}
    text = yaml.safe_dump({"kind": "InferenceService", "spec": {"predictor": {"model": model}}})
    after = switched(read_launch_line(text), Path("/d"), 7, "")[0]
    assert (after.target, after.speculation.drafter) == ("org/big", "/d")
    assert yaml.safe_load(after.text)["spec"]["predictor"]["volumes"]


@pytest.mark.parametrize(
    "text",
    [
        compose("command: a/b -tp ${FORGE_TEST_UNSET}"),
        compose("environment: [N_=2]\ncommand: sh -c 'vllm serve a/b -tp $N_'"),
        compose("command: a/b\nextends: {file: base.yaml, service: base}"),
        compose("command: --config /in/the/image.yaml"),
        compose("env_file: absent.env", "ghcr.io/ggml-org/llama.cpp:server"),
        pod("env: [{name: VLLM_ADDITIONAL_ARGS, value: --speculative-config x}]"),
        pod("env:\n- {name: N, valueFrom: {}}\nargs: [a/b, -tp, $(N)]"),
    ],
)
def test_what_is_set_elsewhere_is_not_guessed(text):
    assert [each.code for each in unread_parts(read_launch_line(text))] == [
        "launch-line-partly-read"
    ]


def test_a_hidden_variable_is_named_once():
    body = "environment: [LLAMA_ARG_CTX_SIZE]\ncommand: -m a.gguf"
    line = read_launch_line(compose(body, "ghcr.io/ggml-org/llama.cpp:server"))
    assert line.hidden_flags == ["LLAMA_ARG_CTX_SIZE"]


def test_secrets_stay_out_of_quotes_and_arguments():
    saved(".env", "DOOR=open-sesame")
    line = read_launch_line(compose('command: [a/b, --api-key, typed-in, --x, "${DOOR}"]'))
    assert "typed-in" not in line.quote().text
    assert line.words[-1] == "${DOOR}"


SETTINGS = (
    "model: org/big\ntensor_parallel_size: 2\nenforce-eager: true\ntrust-remote-code: false\n"
    "served-model-name: [a, b]\nspeculative-config:\n  method: dflash\n  model: org/old\n"
    "  num_speculative_tokens: 7\n"
)
CONFIG_MAP = yaml.safe_dump(
    {"kind": "ConfigMap", "metadata": {"name": "flags"}, "data": {"s.yaml": SETTINGS}}
)


@pytest.mark.parametrize(
    "source",
    [
        "etc/s.yaml",
        SETTINGS,
        "cd etc && vllm serve --config s.yaml",
        f"docker run -v ./etc:/c {IMAGE} --config /c/s.yaml",
        compose("working_dir: /c\ncommand: --config s.yaml\nvolumes: [./etc/s.yaml:/c/s.yaml:ro]"),
        pod(
            "args: [--config, /c/s.yaml]\nvolumeMounts: [{name: c, mountPath: /c}]",
            f"  volumes: [{{name: c, configMap: {{name: flags}}}}]\n---\n{CONFIG_MAP}",
        ),
    ],
)
def test_a_settings_file_is_followed_and_the_line_carries_the_change(source):
    saved("etc/s.yaml", SETTINGS)
    line = read_launch_line(source)
    assert (line.target, line.tensor_parallel, line.drafts) == ("org/big", 2, 7)
    assert "--enforce-eager" in line.flags and "--trust-remote-code" not in line.flags
    assert line.quote("--speculative-config").line == 6 and not list(unread_parts(line))
    after = read_launch_line(switched(line, Path("/d"), 5, "")[0].text)
    assert (after.target, after.speculation.drafter, after.drafts) == ("org/big", "/d", 5)


def test_the_line_wins_over_its_settings_file():
    line = read_launch_line(f"vllm serve a/b -tp 4 --config {saved('s.yaml', SETTINGS)}")
    assert (line.target, line.tensor_parallel) == ("a/b", 4)
    alone = read_launch_line("model-path: a/b\nspeculative-algorithm: DFLASH")
    assert (alone.engine.name, alone.speculation.is_dflash) == ("sglang", True)


@pytest.mark.parametrize(
    "text",
    [
        compose("command: >\n  --model a/b \\\n  --port 1"),
        compose("command: |\n  --model a/b \\\n  --port 1"),
        pod('args: ["--model a/b"]'),
        compose("command: [a/b, --port, 8000]"),
        "vllm serve a/b --config=s.yaml",
    ],
)
def test_a_flag_that_does_not_arrive_as_one_is_an_error(text):
    (finding,) = arguments_arrive.check(read_launch_line(text))
    assert finding.severity == "error" and "--" in finding.evidence[0].text


@pytest.mark.parametrize(
    ("volume", "drafter", "image", "expected"),
    [
        ("./hub:/m", "/m/snapshot", IMAGE, None),
        ("./hub:/m", "org/name", IMAGE, None),
        ("./hub/snapshot:/m", "/m", IMAGE, ("error", "launch-path-unseen")),
        ("./hub:/m", "HERE/hub/snapshot", IMAGE, ("error", "launch-path-unseen")),
        ("./hub:/m", "/other/snapshot", IMAGE, ("error", "launch-path-unseen")),
        ("./hub:/m", "HERE/hub/snapshot", "my/vllm", ("warning", "launch-path-unseen")),
        ("./hub:/m", "/m/absent", IMAGE, ("warning", "launch-path-unseen")),
        ("./hub:/m", "/other/snapshot", "my/vllm", ("warning", "launch-line-partly-read")),
        ("named:/m", "/m/snapshot", IMAGE, ("warning", "launch-line-partly-read")),
    ],
)
def test_a_drafter_that_the_container_cannot_see_is_noticed(volume, drafter, image, expected):
    saved("hub/blobs/1", "{}")
    Path("hub/snapshot").mkdir()
    Path("hub/snapshot/config.json").symlink_to("../blobs/1")
    flags = f"a/b -sc.model {drafter.replace('HERE', str(Path.cwd()))}"
    in_compose = compose(f"command: {flags}\nvolumes: [{volume}]", image)
    for text in (in_compose, f"docker run -v {volume} {image} {flags}"):
        found = list(container_sees.check(read_launch_line(text)))
        assert [(each.severity, each.code) for each in found] == [expected] * bool(expected)
        assert all("-sc.model" in each.evidence[0].text for each in found)


def test_a_pod_s_mounts_are_followed(folder):
    mounts = "[{name: h, mountPath: /m, subPath: new}, {name: p, mountPath: /m/claim}]"
    volumes = f"  volumes: [{{name: h, hostPath: {{path: {folder}}}}}, {{name: p}}]"
    line = read_launch_line(
        pod(f"args: [/m/a, -sc.model, /m/claim/d]\nvolumeMounts: {mounts}", volumes)
    )
    assert line.on_this_machine(line.target) == str(folder / "new/a")
    assert [each.code for each in container_sees.check(line)] == ["launch-line-partly-read"]


def test_a_drafter_that_the_container_may_fetch_is_no_error():
    script = "hf download a/d --local-dir /d && vllm serve a/b -sc.model /d"
    line = read_launch_line(compose(f"entrypoint: [sh, -c, {script}]"))
    assert [each.code for each in container_sees.check(line)] == ["launch-line-partly-read"]


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (compose(f"command: a/b -sc '{SPEC}'"), "not valid YAML at line 5"),
        (compose(f"command:\n- -sc\n- {SPEC}"), "line 7 is not a string"),
        (compose('command: a/b -sc "{'), "quote that is not closed"),
        (pod("args:\n{{- toYaml .Values.args | nindent 4 }}"), "helm template"),
        (pod('args: ["{{ model }}"]'), "is a template"),
        (compose("command: a/b") + BOMB, "aliases"),
        (compose("command: &a [*a]"), "nested too deeply"),
        (compose("command: sleep infinity"), "starts none"),
        (pod("command: [/start.sh]"), "starts none"),
        (f"docker run --entrypoint '' {IMAGE} --model a/b", "starts none"),
        ("model: a/b\nport: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("my file\n" + compose("command: vllm serve a/b"), "not valid YAML"),
        ("absent.yaml", "does not exist"),
    ],
    ids=lambda value: value[-25:],
)
def test_a_broken_file_is_refused_with_its_cause(text, cause):
    with pytest.raises(ForgeError, match=cause):
        read_launch_line(text)


@pytest.mark.parametrize(
    "text", ["model: a/b\ndtype: bf16\nepochs: 3", '{"model": "a/b"}', "image: [", "Don't"]
)
def test_other_files_start_nothing(text):
    assert launch_lines(text) == []


@settings(max_examples=60)
@given(st.sampled_from(list(FORMS)), st.data())
def test_a_damaged_file_is_refused_or_edited_into_valid_yaml(name, data):
    text = form(name)
    at = data.draw(st.integers(0, len(text)))
    damage = data.draw(st.text("\n -:#'\"\\$&*[]{},|>!", max_size=2))
    try:
        line = read_launch_line(text[:at] + damage + text[at + data.draw(st.integers(0, 3)) :])
        after = switched(line, Path("/d"), 5, "")[0]
    except ForgeError:
        return
    assert after.speculation.drafter == "/d"
    assert not line.workload or list(yaml.compose_all(after.text.replace("\t", " ")))
