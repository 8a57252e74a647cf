"""A container of any Kubernetes object that holds a pod's spec, and KServe's predictors."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from yaml import Node, ScalarNode

from dflash_forge.engines.launch.container import Container
from dflash_forge.engines.launch.manifests.document import (
    Document,
    Traced,
    child,
    entries,
    items,
    mappings,
    string,
)
from dflash_forge.engines.launch.manifests.workload import (
    Addition,
    Argument,
    Workload,
    escaped,
    image_word,
    listed_arguments,
)
from dflash_forge.engines.launch.shell import Budget

_VARIABLE = r"\$\$|\$\((?P<name>[\w.-]+)\)"
_KSERVE_MODELS = "/mnt/models"


def pod_container(document: Document, node: Node, pod: Node | None, budget: Budget) -> Workload:
    """`pod` is the mapping that holds the volumes."""
    keys = entries(node)
    image = image_word(keys.get("image"), string(node, "image"))
    container = Container(image, is_new=True, workdir=string(node, "workingDir"), is_here=False)

    def meaning(found: re.Match[str]) -> str:
        value = container.environment.get(found["name"], found[0]) if found["name"] else "$"
        budget.spend(len(value))
        return value

    def filled(scalar: ScalarNode) -> Traced:
        return document.traced(scalar).decoded(_VARIABLE, meaning, escaped)

    for variable in items(node, "env"):
        name = string(variable, "name")
        value = re.sub(_VARIABLE, meaning, string(variable, "value"))
        container.environment[name] = f"${{{name}}}" if "valueFrom" in entries(variable) else value
    volumes = {string(each, "name"): each for each in items(pod, "volumes")}
    storage = string(node, "storageUri") or container.environment.get("STORAGE_URI", "")
    if storage or string(node, "modelFormat", "name") or "kserve" in document.text:
        container.mount(_KSERVE_MODELS, "KServe's storage")
    for mount in items(node, "volumeMounts"):
        part = string(mount, "subPath") or re.sub(_VARIABLE, meaning, string(mount, "subPathExpr"))
        _mount(document, container, mount, volumes.get(string(mount, "name")), part)
    args = list(listed_arguments(document, keys.get("args"), filled))
    command = list(listed_arguments(document, keys.get("command"), filled))
    command = command or list(_implied(node, args, storage))
    container.entrypoint = "" if command else None
    return Workload(
        document,
        node,
        container,
        [*command, *args],
        arguments_key="args",
        mounting=lambda folder: _mounting(node, pod, folder),
        unread_variables=["the variables of envFrom"] if "envFrom" in keys else [],
    )


def _implied(node: Node, args: list[Argument], storage: str) -> Iterator[Argument]:
    """KServe's runtimes for these formats hand their arguments to vLLM."""
    runtime = f"{string(node, 'modelFormat', 'name')} {string(node, 'runtime')}"
    if not re.search("huggingface|vllm", runtime, re.IGNORECASE):
        return
    given = " ".join(each.value.text for each in args)
    named = re.search(r"--model[_-]id[=\s](\S+)", given) or re.match(r"hf://([^:]+)", storage)
    for word in ("vllm", "serve", "--model", named[1] if named else _KSERVE_MODELS):
        yield Argument(Traced(word, (), str), node.start_mark.index, node.start_mark.index)


def _mount(
    document: Document, container: Container, mount: Node, volume: Node | None, part: str
) -> None:
    target, name = string(mount, "mountPath"), string(mount, "name")
    host = string(volume, "hostPath", "path")
    container.mount(target, Path(host, part) if host else f"the volume {name}")
    if not (wanted := string(volume, "configMap", "name")):
        return
    listed = items(volume, "configMap", "items")
    renamed = {string(each, "key"): string(each, "path") for each in listed}
    for each in (mapping for root in document.roots for mapping in mappings(root)):
        if (string(each, "kind"), string(each, "metadata", "name")) == ("ConfigMap", wanted):
            for key, content in entries(child(each, "data")).items():
                if (file := renamed.get(key) if renamed else key) and part in ("", file):
                    place = target if part else str(PurePosixPath(target, file))
                    container.mount(place, f"the ConfigMap {wanted}", string(content))


def _mounting(node: Node, pod: Node | None, folder: Path) -> list[Addition]:
    taken = {string(each, "name") for each in items(pod, "volumes")}
    name = next(n for at in range(len(taken) + 1) if (n := f"drafter{at or ''}") not in taken)
    mount = {"name": name, "mountPath": str(folder), "readOnly": True}
    volume = {"name": name, "hostPath": {"path": str(folder), "type": "Directory"}}
    return [Addition(node, "volumeMounts", [mount]), Addition(pod, "volumes", [volume])]
