"""Changing one container in a YAML or JSON file's own text, so that comments and layout stay.

Each result is read again, and is given only if it says what was meant and nothing else changed.
"""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from dflash_forge.core.findings import ForgeError
from dflash_forge.engines.launch.manifests.document import Document, Traced, items, pairs, string
from dflash_forge.engines.launch.manifests.manifest import workloads
from dflash_forge.engines.launch.manifests.workload import Addition, Argument, Workload, escaped
from dflash_forge.engines.launch.shell import Edit, applied

_OF_ARGUMENTS = ("entrypoint", "command", "args")
_OF_MOUNTS = ("volumes", "volumeMounts")


def with_arguments(workload: Workload, values: Sequence[str]) -> str | None:
    """The file's text, in which the container has these arguments. None if that is not safe."""
    for each in (workload, _as_block(workload)):
        after = each and _after(each, list(_argument_edits(each, values)), _OF_ARGUMENTS)
        if after and _trimmed(after.values) == _trimmed(values):
            return after.document.text
    return None


def with_mount(workload: Workload, folder: Path) -> str | None:
    additions = workload.mounting(folder)
    if not all(addition.mapping for addition in additions):
        return None
    after = _after(workload, [_added(workload.document, each) for each in additions], _OF_MOUNTS)
    expected = workload.container.mounts | {folder: folder}
    return after.document.text if after and after.container.mounts == expected else None


def mount_in_words(workload: Workload, folder: Path) -> str:
    additions = workload.mounting(folder)
    return ", and ".join(f"{json.dumps(each.items[0])} to {each.key}" for each in additions)


def _trimmed(values: Sequence[str]) -> list[str]:
    return [value.strip() for value in values]


def _after(workload: Workload, edits: Sequence[Edit], keys: Sequence[str]) -> Workload | None:
    """The container after the edits, if only these keys changed, and only for it and its copies."""
    document = workload.document
    try:
        edited = Document(applied(edits, document.text), document.path)
        before, after = workloads(document), workloads(edited)
    except ForgeError:
        return None
    if len(before) != len(after) or _outline(edited.roots, keys) != _outline(document.roots, keys):
        return None
    for old, new in zip(before, after, strict=True):
        is_copy = _server(old) == _server(workload)
        if not is_copy and (old.values, old.container.mounts) != (new.values, new.container.mounts):
            return None
    return after[[each.node for each in before].index(workload.node)]


def _server(workload: Workload) -> object:
    return workload.container.image.value, workload.values


def _outline(nodes: Sequence[Node], without: Sequence[str]) -> list[object]:
    """An anchored list or string at the top is compared where it is used."""
    outline: list[object] = []
    for node in nodes:
        kept = {k: v for k, (_, v) in pairs(node).items() if k not in without and k[:2] != "x-"}
        outline.append((string(node), [*kept], _outline([*items(node), *kept.values()], without)))
    return outline


def _as_block(workload: Workload) -> Workload | None:
    """A string without quotes cannot hold ': ', as JSON does. One after >- can."""
    document, edits = workload.document, []
    for node in {
        a.scalar for a in workload.arguments if a.scalar is a.holder or " " in a.value.text
    }:
        if isinstance(node, ScalarNode) and not node.style:
            start, end = document.start(node), document.end(node)
            comment = document.text[end : document.line_end(end)]
            lines = [line.strip() for line in document.text[start:end].split("\n")]
            text = f"\n{document.inner_indent(start)}".join([f">-{comment}", *lines])
            edits.append(Edit(start, document.line_end(end), text))
    return _after(workload, edits, ()) if edits else None


def _argument_edits(workload: Workload, values: Sequence[str]) -> Iterator[Edit]:
    document, old = workload.document, workload.arguments
    changes = SequenceMatcher(None, workload.values, values, autojunk=False).get_opcodes()
    for _, first, last, start, end in (change for change in changes if change[0] != "equal"):
        paired = min(last - first, end - start)
        for argument, value in zip(old[first : first + paired], values[start:end], strict=False):
            yield from _replaced(document, argument, value)
        first, added = first + paired, values[start + paired : end]
        if first < last:
            yield from _removed(document, old, first, last)
        elif added and first and old[first - 1].holder:
            yield _inserted(document, old[:first], added)
        elif added:
            texts = list(map(escaped, added))
            yield _added(document, Addition(workload.node, workload.arguments_key, texts))


def _replaced(document: Document, argument: Argument, value: str) -> Iterator[Edit]:
    if re.match(r"\s*[^{\s]+\s", argument.value.text):  # a script, whose layout is the user's
        yield from _changed_words(argument.value, value)
    else:
        yield Edit(argument.start, argument.end, _spelled(document, argument, value))


def _changed_words(old: Traced, text: str) -> Iterator[Edit]:
    margin = len(old.text) - len(old.text.lstrip())
    before = list(re.compile(r"\s+|\S+").finditer(old.text.rstrip(), margin))
    after = re.findall(r"\s+|\S+", text.strip())
    matcher = SequenceMatcher(None, [each[0] for each in before], after, autojunk=False)
    for kind, first, last, start, end in matcher.get_opcodes():
        if kind != "equal":
            to = old.spans[before[last - 1].end() - 1][1] if last else old.spans[margin][0]
            since = old.spans[before[first].start()][0] if first < last else to
            yield Edit(since, to, old.encode("".join(after[start:end])))


def _removed(document: Document, old: Sequence[Argument], first: int, last: int) -> Iterator[Edit]:
    if _is_block(old[first].holder):
        for each in old[first:last]:
            start = each.start - len(document.line_before(each.start)) - 1
            yield Edit(start, document.line_end(each.end), "")
    elif first and old[first - 1].holder is old[first].holder:
        yield Edit(old[first - 1].end, old[last - 1].end, "")
    else:
        yield Edit(old[first].start, old[last].start if old[last:] else old[-1].end, "")


def _inserted(document: Document, before: Sequence[Argument], values: Sequence[str]) -> Edit:
    """Each flag gets a line of its own if earlier ones have."""
    last = before[-1]
    assert last.holder
    spelled = [_spelled(document, last, value) for value in values]
    if _is_block(last.holder):
        end, dash = document.line_end(last.end), f"\n{_indent(document, last.holder)}- "
        return Edit(end, end, "".join(dash + each for each in spelled))
    leads = [document.line_before(each.start) for each in before if each.holder is last.holder]
    gap = next((f"\n{lead}" for lead in reversed(leads) if lead.isspace()), " ")
    comma = "," if isinstance(last.holder, SequenceNode) else ""
    gaps = [comma + (gap if value.startswith("-") else " ") for value in values]
    return Edit(last.end, last.end, "".join(map(str.__add__, gaps, spelled)))


def _spelled(document: Document, like: Argument, value: str) -> str:
    if isinstance(like.holder, ScalarNode):
        return document.traced(like.holder).encode(escaped(shlex.quote(value)))
    is_plain = _is_block(like.holder) and not getattr(like.scalar, "style", None)
    return _scalar(document, escaped(value), may_be_plain=is_plain)


def _scalar(document: Document, text: str, *, may_be_plain: bool) -> str:
    if may_be_plain and re.fullmatch(r"(--|/)[\w./=:-]*\w", text):
        return text
    if '"' in text and text.isprintable() and not document.is_json:
        return "'" + text.replace("'", "''") + "'"
    return json.dumps(text, ensure_ascii=False)


def _added(document: Document, addition: Addition) -> Edit:
    mapping, key, new = addition
    assert isinstance(mapping, MappingNode)
    name, present = pairs(mapping).get(key, (None, None))
    flow = json.dumps(list(new), ensure_ascii=False)
    if isinstance(present, SequenceNode) and present.flow_style:
        at = document.end(present.value[-1]) if present.value else document.start(present) + 1
        return Edit(at, at, ", " * bool(present.value) + flow[1:-1])
    if mapping.flow_style:
        at, lead = document.end(mapping.value[-1][1]), _lead(document, mapping)
        return Edit(at, at, f',{lead}"{key}": {flow}')
    indent = " " * (name or mapping.value[-1][0]).start_mark.column
    lines = [] if present else [f"{indent}{key}:"]
    indent = _indent(document, present) if present and items(present) else f"{indent}  "
    lines += [indent + line for item in new for line in _item_lines(document, item)]
    at = document.line_end(document.end(present or mapping))
    return Edit(at, at, "".join(f"\n{line}" for line in lines))


def _lead(document: Document, mapping: MappingNode) -> str:
    before = document.line_before(mapping.value[-1][0].start_mark.index)
    return f"\n{before}" if before.isspace() else " "


def _item_lines(document: Document, item: Any) -> list[str]:
    if isinstance(item, str):
        return [f"- {_scalar(document, item, may_be_plain=True)}"]
    return yaml.safe_dump([item], sort_keys=False, allow_unicode=True, width=10_000).splitlines()


def _is_block(node: Node | None) -> bool:
    return isinstance(node, SequenceNode) and not node.flow_style


def _indent(document: Document, block: Node) -> str:
    return " " * len(document.line_before(document.text.index("-", document.start(block))))
