"""What may leave the tool. Secrets never do, and what is made to be published names no place."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cache
from typing import Any
from urllib.parse import quote

REDACTED = "[redacted]"
# A shorter value, such as OPENAI_API_KEY=EMPTY, is also a word of ordinary text.
_SHORTEST_SECRET = 8
_SCHEMA = ("type", "description")  # of a tool's parameter, which may well be named password

_SECRET_NAME = re.compile(
    r"(?i:password|passwd|passphrase|secret|credential|authorization"
    r"|(api|access|private|license)[_-]?keys?$"
    r"|(^|(^|[_.-])(hf|hub|auth|access|api|bearer|session|wandb|github)[_-]?)token$)"
    r"|^[A-Z0-9_]+_(KEY|TOKEN|PASS)$"
)
_VALUE = r"""(?!["']?\$)(?P<secret>'[^'\n]*'|"[^"\n]*"|[^\s'"`]+)"""
_SECRETS = re.compile(
    r"(?<=://)[^\s/?#]+(?=@)"  # a URL's user and password
    r"|(?<=Bearer )[\w.~+/=-]{8,}"
    r"|(?<![\w-])(?:hf_[A-Za-z0-9]{20,}|sk-[\w-]{16,}|gh[pousr]_\w{20,})"
)
_QUERY = re.compile(r"""(://[^\s?#]{1,2000}\?)[^\s'"`]*[^\s'"`.,;:)]""")
_ASSIGNMENT = re.compile(
    rf"(?<![\w-])(?P<name>--[\w-]+(?=[= ][^-\s])|[A-Z_][A-Z0-9_]*(?==)).{_VALUE}"
)
_ITEM = re.compile(  # of a dict or an object, as a log prints it
    r"""(?<!\w)(?P<name>\w+)(?:['"]: ?|=)(?P<secret>\[['"][^]\n]*\]?|'[^'$\n]+'|"[^"$\n]+")"""
)

_PATH = re.compile(
    r"(?<![\w./\\:~<-])(?!/v1/)((~[\w.-]*|\.\.?|file://)?/|[A-Za-z]:[/\\])(?=[^\s/\\])"
)
_ADDRESS = re.compile(r"""\b([a-z][a-z0-9+]{1,9}://)(?!huggingface\.co/)([^\s/'"`]+)[^\s'"`]*""")
_HOST = re.compile(
    r"(?<![\w.])(?!127\.)[0-9]{2,3}(\.[0-9]{1,3}){3}(?!\.?\w)"
    r"|((?<=-{2}host[= ])|(?<=host': '))[\w.-]+"
)
_LOOPBACK = re.compile(r"(localhost|127\.[0-9.]+|\[::1\])(:[0-9]+)?\W*")


@cache
def is_secret_name(name: str) -> bool:
    """Of a variable, a flag or a key. A `mask_token` is none."""
    return _SECRET_NAME.search(name) is not None


def without_secrets(value: Any, also: Iterable[str] = ()) -> Any:
    """Text or JSON without what is a secret by its form, by its name or in the environment."""
    ours = [
        setting
        for name in filter(is_secret_name, os.environ)
        if len(setting := os.environ[name].strip()) >= _SHORTEST_SECRET
        and not os.path.exists(setting)  # noqa: PTH110  Path.exists raises on a long name
    ]
    spellings = [
        spelling
        for secret in sorted(filter(None, [*ours, *also]), key=len, reverse=True)
        for spelling in (secret, json.dumps(secret)[1:-1], quote(secret, "", errors="replace"))
    ]

    @cache  # a report repeats most of its strings
    def redacted(text: str) -> str:
        for spelling in spellings:
            text = text.replace(spelling, REDACTED)
        text = _QUERY.sub(rf"\1{REDACTED}", _SECRETS.sub(REDACTED, text))
        return _ITEM.sub(_redacted_assignment, _ASSIGNMENT.sub(_redacted_assignment, text))

    return _each_text(value, redacted)


def _redacted_assignment(found: re.Match[str]) -> str:
    if not is_secret_name(found["name"]):
        return found[0]
    return found[0].removesuffix(found["secret"]) + REDACTED


def for_a_page(report: Mapping[str, Any]) -> Any:
    """Of a path only the last name stays, and of an address only one on this machine."""
    shown = _last_names({text for text in _texts(report) if _is_path(text)})

    def placeless(text: str) -> str:
        for path in sorted(shown, key=len, reverse=True):
            text = text.replace(path, shown[path])
        return _without_folders(_HOST.sub("HOST", _ADDRESS.sub(_without_host, text)))

    return _each_text(without_secrets(report), placeless)


def publishable(settings: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """A config or a file's metadata without its secrets and places, and the keys that held them."""
    kept, dropped = {}, []
    for key, value in settings.items():
        if isinstance(value, Mapping) and not is_secret_name(key):
            kept[key], inner = publishable(value)
            dropped += [f"{key}.{name}" for name in inner]
        elif list(_texts(for_a_page({key: value}))) == list(_texts(value)):
            kept[key] = value
        else:
            dropped.append(key)
    return kept, dropped


def _each_text(value: Any, change: Callable[[str], str], is_secret: bool = False) -> Any:
    if isinstance(value, Mapping):
        return {
            key: _each_text(
                item, change, key not in _SCHEMA and (is_secret or is_secret_name(str(key)))
            )
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_each_text(item, change, is_secret) for item in value]
    if not isinstance(value, str):
        return value
    return REDACTED if is_secret else change(value)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Collection):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(item)


def _is_path(text: str) -> bool:
    """A relative one with a single slash is a hub id, unless it is there."""
    if "\n" in text or "://" in text or not re.search(r"[/\\][^/\\]", text):
        return False
    is_nested = re.fullmatch(r"[\w.@=-]+(/[\w.@=-]+){2,}/?", text)
    return bool(_PATH.match(text) or is_nested or os.path.lexists(text))


def _last_names(paths: Collection[str]) -> dict[str, str]:
    """Numbered where several end alike, as run_a/final and run_b/final do."""
    alike: dict[str, list[str]] = {}
    for path in sorted(paths):
        alike.setdefault(re.split(r"[/\\]", path.rstrip("/\\"))[-1], []).append(path)
    return {
        path: name if len(group) == 1 else f"{name} ({number})"
        for name, group in alike.items()
        for number, path in enumerate(group, 1)
    }


def _without_host(address: re.Match[str]) -> str:
    scheme, host = address.groups()
    return scheme + (host if _LOOPBACK.fullmatch(host) else "HOST")


def _without_folders(text: str) -> str:
    """In a sentence, only the disk shows whether a space belongs to a folder's name."""
    for start in reversed([found.start() for found in _PATH.finditer(text)]):
        rest = text[start : start + 4096]
        folders = (rest[: slash.end()] for slash in re.finditer(r"[/\\]", rest))
        known = [each for each in folders if " " not in each or os.path.isdir(each)]  # noqa: PTH112
        if len(known) > 1:
            text = text[:start] + text[start + len(known[-1]) :]
    return text
