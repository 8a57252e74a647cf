"""The files of vLLM's `extract_hidden_states`, one for each request, and a trace made of them."""

from __future__ import annotations

import sys
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path

import torch

from dflash_forge.checkpoint.header import read_file_header
from dflash_forge.checkpoint.table import Tensor as Stored
from dflash_forge.core.findings import ForgeError
from dflash_forge.core.progress import Progress
from dflash_forge.core.writing import Output
from dflash_forge.measure.recording import Layout, recording
from dflash_forge.measure.rollouts import Rollout
from dflash_forge.measure.trace import Trace, TraceInfo, is_finite, open_trace
from dflash_forge.measure.written import choices_after, judged
from dflash_forge.targets.model import NORMED
from dflash_forge.targets.streamed import StreamedTarget
from dflash_forge.targets.tensors import FLOATS, read_rows, read_tensor

ROWS = 256  # read at once; a row holds every layer


@dataclass(frozen=True)
class StatesFile:
    tokens: list[int]
    states: Stored  # [tokens, layers, hidden]


def read_states(folder: Path, layers: int, hidden: int, vocabulary: int) -> list[StatesFile]:
    """Sorted by their tokens, for `find`."""
    found = []
    for lock in folder.glob("*.safetensors.lock"):
        _wait_for_writer(lock)
    for path in sorted(folder.glob("*.safetensors")):
        stored = {tensor.stored_name: tensor for tensor in read_file_header(path).tensors}
        states, ids = stored.get("hidden_states"), stored.get("token_ids")
        if states is None or ids is None:
            continue  # a trace, say
        if ids.dtype not in ("I64", "I32") or len(ids.shape) != 1 or states.dtype not in FLOATS:
            raise _invalid(path, "its tensors are not of the types that vLLM writes")
        if states.shape != (wanted := (*ids.shape, layers, hidden)):
            cause = f"its states are {list(states.shape)}, where the manifest needs {list(wanted)}"
            raise _invalid(path, cause)
        tokens = read_tensor(ids).tolist()
        if not all(0 <= token < vocabulary for token in tokens):
            raise _invalid(path, "it holds a token that the target lacks")
        found.append(StatesFile(tokens, states))
    return sorted(found, key=lambda file: file.tokens)


def find(files: Sequence[StatesFile], text: Rollout) -> StatesFile | None:
    """The file of this text. vLLM leaves out a reply's last token, which it never ran."""
    start = text.tokens[:-1] if text.reply else text.tokens
    first = bisect_left(files, start, key=lambda file: file.tokens)
    matching = list(takewhile(lambda file: file.tokens[: len(start)] == start, files[first:]))
    if text.reply:
        # One that goes on with another last token would misjudge what follows the text.
        matching = [x for x in matching if x.tokens[: len(text.tokens)] in (start, text.tokens)]
    else:
        matching = [file for file in matching if len(file.tokens) > len(start)]
    return max(matching, key=lambda file: len(file.tokens), default=None)


def record_states(
    pairs: Sequence[tuple[Rollout, StatesFile]],
    info: TraceInfo,
    target: StreamedTarget | None,
    stop_ids: frozenset[int],
    output: Output,
    progress: Progress,
) -> Trace:
    """With a `target`, whose last layer the files hold, its norm and head complete the trace."""
    raw, first = info.layers, pairs[0][1].states
    texts = [x if x.reply else replace(x, tokens=file.tokens[: x.limit]) for x, file in pairs]
    if target:
        info = replace(info, layers=(*raw, NORMED))
    layout, normed = Layout(info, first.shape[2], FLOATS[first.dtype]), []
    with (
        recording(output, layout, texts) as started,
        started.writer([text.capacity for text in texts]) as writer,
    ):
        for index, (text, (_, file)) in enumerate(zip(texts, pairs, strict=True)):
            progress("Copying vLLM's states", index, len(texts))
            count, last = min(len(text.tokens), len(file.tokens)), []
            for start in range(0, count, ROWS):
                states = read_rows(file.states, start, min(ROWS, count - start))
                if not is_finite(states):
                    raise _invalid(file.states.file, "it is damaged, with NaN or infinite states")
                for slot, layer in enumerate(raw):
                    writer.write_hidden(index, layer, start, states[:, slot])
                last.append(states[:, -1].clone())
            if target:
                normed.append(target.final_norm(torch.cat(last)))
                writer.write_hidden(index, NORMED, 0, normed[-1])
        if target:
            choices = choices_after(texts, normed, target)
            for index, (text, (asked, _)) in enumerate(zip(texts, pairs, strict=True)):
                is_short = not asked.reply and len(text.tokens) < text.limit
                if is_short and not info.sampling.temperature:  # by the token left out
                    texts[index] = replace(text, tokens=[*text.tokens, choices[index][-1]])
            texts = judged(texts, choices, stop_ids)
        writer.write_rollouts(texts)
    return open_trace(output.path)


def _wait_for_writer(lock: Path) -> None:
    """vLLM answers before it has written the file, and holds a lock beside it until then."""
    if sys.platform != "win32" and lock.is_file():
        import fcntl

        with lock.open() as stream:
            fcntl.flock(stream, fcntl.LOCK_SH)


def _invalid(path: Path | None, cause: str) -> ForgeError:
    return ForgeError(
        "states-invalid",
        f"{path} cannot be used: {cause}.",
        "Remove it, and have it written again by vLLM, started with the line that `trace` printed.",
    )
