"""How versions are spelled by servers, images and users, and how they are ordered."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from functools import cache

_NUMBER = re.compile(
    r"v?([0-9]{1,9}(?:\.[0-9]{1,9})+(?:[.-]?(?:a|b|rc|post|dev)[0-9]{0,14})*)(?:[-+]([\w.+-]+))?"
)
# As in b9222-abcdef12 and server-cuda-b9222. A shallow clone or an archive counts 0 or 1.
_BUILD = re.compile(r"(?:^b?|-b|build |version: )([1-9][0-9]{3,4})\b(?:[-+]([\w.+-]+))?")
COMMIT = re.compile(r"\b[0-9a-f]{7,40}\b")
# Words after a version that say only what it was built for. Any other may mean other code.
_PLATFORM = re.compile(
    r"(cu|cuda|rocm|cann|ubuntu|py|sm|gfx|mi|a|b|gb|h|x|aarch|arm|amd|)[0-9]{1,4}[abx]?"
    r"|[cxthn]pu|rocm|xeon|runtime|empty|precompiled|cuda|vulkan|unknown"
)
_FIRST_YEAR = 23  # vendors number their images by year and month, as in 26.01


@cache
def version_numbers(version: str) -> tuple[int, ...]:
    """To sort by. 0.22, 0.22.0rc1 and 0.22.0+cu129 count as 0.22.0. Empty if it is no version."""
    from packaging.version import Version

    try:
        parsed = Version(version.removeprefix("b"))  # as in llama.cpp's b9222
    except ValueError:
        return ()
    numbers = (*parsed.release, 0) if len(parsed.release) == 2 else parsed.release
    return (*numbers, parsed.post) if parsed.post else numbers


def version_in(said: str, releases: Iterable[str]) -> str | None:
    """Spelled as `releases` are, without the platform. None if it has no number."""
    if not (found := _NUMBER.fullmatch(said.strip().lower())):
        return None
    number, label = found.groups()
    numbers = version_numbers(number)
    if not numbers or numbers[0] >= _FIRST_YEAR:
        return None
    if fork := _fork_label(label or ""):
        return number + fork
    is_final = not re.search("[a-z]", number)
    same = (each for each in releases if is_final and version_numbers(each) == numbers)
    return next(same, number)


def build_in(said: str, builds: Mapping[str, str]) -> str | None:
    """The same, for an engine that counts builds. `builds` has those of the known commits."""
    said = said.strip().lower()
    for commit, build in builds.items():
        if any(map(commit.startswith, COMMIT.findall(said))):
            return build
    if not (found := _BUILD.search(said)):
        return None
    return f"b{found[1]}{_fork_label(COMMIT.sub('', found[2] or ''))}"


def _fork_label(label: str) -> str:
    """What follows a number, as a local version. Empty if it names only a platform."""
    words = re.findall("[a-z0-9]+", label)
    return "" if all(map(_PLATFORM.fullmatch, words)) else f"+{'.'.join(words)}"
