"""What the simplest commands print, for a $(command) in a bash script. None of them is run."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import PurePosixPath

from dflash_forge.engines.launch.scripts.bash_tree import Node
from dflash_forge.engines.launch.scripts.expansion import Expander
from dflash_forge.engines.launch.shell import Text, Word, included_text


def output_of(
    shell: Expander, name: str, words: tuple[Word, ...], documents: list[Node]
) -> Text | None:
    if name == "cat" and documents and not words:
        return shell.document(documents[0])
    if name == "pwd":
        _, folder = shell.looked_up("PWD", "0", {})
        return folder if isinstance(folder, Text) else None
    if name == "printf":
        return _formatted(words)
    if not words or (last := words[-1]).value.startswith("-") or not last.is_known:
        return None
    if (name == "echo" and len(words) == 1) or name == "which" or words[0].value == "-v":
        return last.content if name in ("echo", "which", "command") else None
    if name == "cat" and len(words) == 1 and last.value.endswith(".json") and shell.is_here:
        text = included_text(shell.file(last.value))
        return None if text is None else Text.inherited(text, f"$(cat {last.shown})")
    if name == "dirname":
        parent = str(PurePosixPath(last.value).parent)
        return Text(parent, parent if last.value == last.shown else f"$(dirname {last.shown})")
    if shell.is_here and (name == "realpath" or (name == "readlink" and words[0].value == "-f")):
        whole = os.path.realpath(shell.state.folder / last.value)
        return Text(whole, whole if last.value == last.shown else last.shown)
    return None


def _formatted(words: Sequence[Word]) -> Text | None:
    """By printf, with nothing but %s and %d in its format."""
    pieces = re.split("%[sd]", words[0].value.removesuffix("\\n")) if words else []
    if len(pieces) != len(words) or not words or re.search(r"[%\\$]", "".join(pieces)):
        return None
    texts = [Text.typed(pieces[0])]
    for word, piece in zip(words[1:], pieces[1:], strict=True):
        texts += [word.content, Text.typed(piece)]
    return Text.joined(texts)
