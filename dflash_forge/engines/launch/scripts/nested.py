"""The script that one shell hands to another, as after `bash -c`: out of its word, and back."""

from __future__ import annotations

import re

from dflash_forge.engines.launch.shell import BASH, Dialect, Word, unreadable

_PIECE = re.compile(r"""'[^']*'|"(?:[^"\\]|\\.)*"|(?:\\.|[^'"\\])+""", re.DOTALL)

# Stand-ins mark what the outer shell must not expand.
_FOR_INNER_SHELL = str.maketrans("$`", "\ue000\ue001")
IN_INNER_SHELL = str.maketrans("\ue000\ue001", "$`")
_IN_DOUBLE_QUOTES = str.maketrans(
    {"\ue000": r"\$", "\ue001": r"\`", '"': r"\"", "!": "\"'!'\""}  # bash's history acts on !
)


def inner_script(word: Word, dialect: Dialect) -> str:
    if dialect is not BASH:
        return word.shown
    if is_single_quoted(word):
        return word.value

    def unquoted(piece: str) -> str:
        if piece.startswith("'"):
            return for_inner_shell(piece[1:-1])
        text, escapable = (piece[1:-1], r'[$`"\\]') if piece.startswith('"') else (piece, ".")
        return re.sub(rf"\\({escapable})", lambda found: for_inner_shell(found[1]), text)

    return "".join(map(unquoted, _PIECE.findall(word.text)))


def is_single_quoted(word: Word) -> bool:
    """With nothing in it for the outer shell to expand."""
    others = [piece for piece in _PIECE.findall(word.text) if not piece.startswith("'")]
    return not word.text.startswith('"') and not re.search("[$`]", "".join(others))


def for_inner_shell(text: str) -> str:
    return text.translate(_FOR_INNER_SHELL)


def handed_over(script: str, like: Word, dialect: Dialect) -> str:
    if dialect is not BASH and re.search("[$%]", like.text.replace("$$", "").replace("%%", "")):
        raise unreadable(
            f"has variables in a script that {dialect.name} hands to a shell, so it cannot be "
            "edited safely",
            "Save that script in a file of its own, and give that file.",
        )
    if dialect is not BASH or is_single_quoted(like):
        return dialect.quote(script.translate(IN_INNER_SHELL))
    return '"' + re.sub(r"\\(?!\n)", r"\\\\", script).translate(_IN_DOUBLE_QUOTES) + '"'
