"""A folder that vLLM's `extract_hidden_states` fills with a file for each request.

Those files say neither which layers they hold nor where each reply begins, so a manifest does.
"""

from __future__ import annotations

import os
import shlex
import sys
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import torch

from dflash_forge.checkpoint.safetensors import read_safetensors
from dflash_forge.checkpoint.table import Tensor as Stored
from dflash_forge.core import jsontext, limits
from dflash_forge.core.files import in_bytes
from dflash_forge.core.findings import ForgeError, info, listed, too_new
from dflash_forge.core.progress import announce
from dflash_forge.core.sampling import GREEDY
from dflash_forge.core.writing import FileKind, Output, require_room
from dflash_forge.engines.catalog.vllm import EXTRACTION_REQUEST, extraction_arguments
from dflash_forge.engines.client import Client
from dflash_forge.measure.own_text import choices_after, with_own_counts
from dflash_forge.measure.texts import Text
from dflash_forge.measure.trace import Trace, TraceInfo
from dflash_forge.measure.tracer import Tracer
from dflash_forge.targets.facts import NORMED
from dflash_forge.targets.load import served_target
from dflash_forge.targets.model import is_finite
from dflash_forge.targets.streamed import StreamedTarget
from dflash_forge.targets.tensors import FLOATS, read_rows, read_tensor

MANIFEST = "manifest.json"
FORMAT, VERSION = "dflash-forge-states", 1
CONTEXT_MARGIN = 256  # tokens, for a server whose chat template is wordier
ROWS = 256  # read at once; a row holds every layer


class _StatesFile(NamedTuple):
    tokens: list[int]
    states: Stored  # [tokens, layers, hidden]


class StatesFolder:
    def __init__(self, folder: Path, tracer: Tracer, layers: tuple[int, ...] | None) -> None:
        """Reads the folder's manifest, or writes one for the tracer's text and these `layers`."""
        self.folder, self.tracer, self.facts = folder, tracer, tracer.target.facts
        has_states = any(folder.glob("*.safetensors"))
        last = self.facts.num_hidden_layers - 1
        wanted = layers or tuple(range(last + 1))
        if not has_states:
            wanted = tuple(sorted({*wanted, last}))  # shows whether the text is the target's
        texts = tracer.chat.texts(tracer.options)
        if any(each.later_turns for each in texts.prompts):
            message = "--states needs every prompt beforehand, and a second turn holds a reply."
            raise ForgeError("option-invalid", message, "Give another --suite.")
        texts = replace(texts, source="text" if texts.source == "text" else "server")
        self.manifest = TraceInfo(self.facts.name, tracer.target.fingerprint, wanted, texts)
        self.server_words: dict[str, Any] = {}  # of the server that was last asked
        if (folder / MANIFEST).exists():
            planned = self.manifest
            self.manifest, self.server_words = _read_manifest(folder / MANIFEST)
            self._require_same(planned, layers)
        elif has_states and layers is None:
            raise ForgeError(
                "states-invalid",
                f"{folder} has no {MANIFEST}, and vLLM's files do not say which layers they hold.",
                "Name an empty folder. Or name their prompts with --prompts, and their layers with "
                "--layers: each of vLLM's eagle_aux_hidden_state_layer_ids, less one.",
            )
        else:
            self._files()  # a manifest that contradicts the files is not written
            self._write_manifest()

    def launch_line(self, gpus: Sequence[int] | None) -> str:
        longest = max(text.capacity for text in self.manifest.texts) + CONTEXT_MARGIN
        longest = min(longest, self.facts.max_position_embeddings or longest)
        count = len(gpus) if gpus else torch.cuda.device_count()
        layers, folder = self.manifest.layers, self.folder.absolute()
        arguments = extraction_arguments(*served_target(self.facts), layers, folder, longest, count)
        line, visible = shlex.join(arguments), _visible_devices(gpus)
        return line if visible is None else f"CUDA_VISIBLE_DEVICES={shlex.quote(visible)} {line}"

    def missing(self) -> list[int]:
        return [index for index, file in enumerate(self._files()) if file is None]

    def request_missing(self, server: Client) -> None:
        if not (missing := self.missing()):
            return
        self._keep_to_one_server(has_states=len(missing) < len(self.manifest.texts))
        how, progress = self.manifest.texts, self.tracer.progress
        texts, row = list(how), len(self.manifest.layers) * self.facts.hidden_size * 2
        size = row * sum(texts[index].capacity for index in missing)
        announce(progress, f"vLLM will write up to {in_bytes(size)} to {self.folder}.")
        require_room(self.folder / MANIFEST, size)
        try:
            for index in missing:
                if not texts[index].reply:
                    progress("Asking the server for replies", index, len(texts))
                    texts[index] = self.tracer.chat.ask(
                        server, texts[index], how, **EXTRACTION_REQUEST
                    )
        finally:
            self.manifest = replace(self.manifest, texts=how.with_items(texts))
            self._write_manifest()
        # Text that was written elsewhere, and the replies of a vLLM that saves prompts alone.
        for done, index in enumerate(missing := self.missing()):
            progress("Having vLLM read the text", done, len(missing))
            server.prefill(texts[index].tokens)
        if self.missing():
            raise ForgeError(
                "states-missing",
                f"{server.url} answered, but did not write the states to {self.folder}.",
                "Start vLLM with the line that this command prints without --server, "
                "on a machine that shares this folder.",
            )

    def to_trace(self, output: Output) -> Trace:
        """Where the files hold the last layer, the target's norm and head complete the trace."""
        asked, raw = self.manifest.texts, self.manifest.layers
        found, head, normed = list(filter(None, self._files())), self._head(), []
        texts = [
            text if text.reply else replace(text, tokens=file.tokens[: text.limit])
            for text, file in zip(asked, found, strict=True)
        ]
        layers = (*raw, NORMED) if head else raw
        dtype = FLOATS[found[0].states.dtype]
        if other := next((x.states for x in found if FLOATS[x.states.dtype] != dtype), None):
            cause = f"its states are {other.dtype}, and others {found[0].states.dtype}"
            raise _invalid(other.file, f"{cause}, so two servers wrote them")
        with self.tracer.writing(asked.with_items(texts), layers, output, dtype) as writer:
            writer.lay_out(texts)
            for index, (text, file) in enumerate(zip(texts, found, strict=True)):
                self.tracer.progress("Copying vLLM's states", index, len(texts))
                count, last = min(len(text.tokens), len(file.tokens)), []
                for start in range(0, count, ROWS):
                    states = read_rows(file.states, start, min(ROWS, count - start))
                    if not is_finite(states):
                        raise _invalid(
                            file.states.file, "it is damaged, with NaN or infinite states"
                        )
                    for slot, layer in enumerate(raw):
                        writer.write_states(index, layer, start, states[:, slot])
                    last.append(states[:, -1].clone())
                if head:
                    normed.append(head.final_norm(torch.cat(last)))
                    writer.write_states(index, NORMED, 0, normed[-1])
            if head:
                choices = choices_after(texts, normed, head, asked.sampling)
                for text, before, chosen in zip(texts, asked, choices, strict=True):
                    is_short = not before.reply and len(text.tokens) < text.limit
                    if is_short and chosen.chances is None:  # by the token left out
                        text.tokens.append(chosen.tokens[-1])
                texts = with_own_counts(texts, choices, self.tracer.chat.stop_ids)
            writer.write_texts(texts)
        return self.tracer.opened(output)

    def _head(self) -> StreamedTarget | None:
        if self.manifest.layers[-1] != self.facts.num_hidden_layers - 1:
            return None
        try:
            target = self.tracer.target.streamed(self.tracer.planner.streamed_on_cpu())
        except ForgeError as failure:
            message = f"The final norm cannot be applied here. {failure.finding.message}"
            self.tracer.findings.append(info("states-unchecked", message))
            return None
        return target if target.has_final_norm else None

    def _files(self) -> list[_StatesFile | None]:
        """The file of each text."""
        for lock in self.folder.glob("*.safetensors.lock"):
            _wait_for_writer(lock)
        found = filter(None, map(self._read_file, sorted(self.folder.glob("*.safetensors"))))
        ordered = sorted(found, key=lambda file: file.tokens)
        return [_file_of(text, ordered) for text in self.manifest.texts]

    def _read_file(self, path: Path) -> _StatesFile | None:
        stored = read_safetensors(path).tensors
        states, ids = stored.get("hidden_states"), stored.get("token_ids")
        if states is None or ids is None:
            return None  # a trace, say
        if ids.dtype not in ("I64", "I32") or len(ids.shape) != 1 or states.dtype not in FLOATS:
            raise _invalid(path, "its tensors are not of the types that vLLM writes")
        wanted = (*ids.shape, len(self.manifest.layers), self.facts.hidden_size)
        if states.shape != wanted:
            cause = f"its states are {list(states.shape)}, where the manifest needs {list(wanted)}"
            raise _invalid(path, cause)
        tokens = read_tensor(ids).tolist()
        if not all(0 <= token < self.facts.vocab_size for token in tokens):
            raise _invalid(path, "it holds a token that the target lacks")
        return _StatesFile(tokens, states)

    def _require_same(self, planned: TraceInfo, layers: tuple[int, ...] | None) -> None:
        """Options that were left out are taken from the manifest."""
        options, new, old = self.tracer.options, planned.texts, self.manifest.texts
        differences = {
            "target": planned.fingerprint != self.manifest.fingerprint,
            "layers": not {*(layers or ())} <= {*self.manifest.layers},
            "prompts": options.has_own_prompts and new.prompts != old.prompts,
            "replies": new.source == "text" and new.items != old.items,
            "--max-new-tokens": options.is_limited and new.max_new_tokens != old.max_new_tokens,
            "sampling": new.sampling not in (GREEDY, old.sampling),
            "--thinking": new.thinking and not old.thinking,
            "--reasoning-effort": new.reasoning_effort not in (None, old.reasoning_effort),
        }
        if names := ", ".join(name for name, differs in differences.items() if differs):
            message = f"{self.folder / MANIFEST} is for another run, which differs in: {names}."
            raise ForgeError("states-invalid", message, "Name an empty folder with --states.")

    def _keep_to_one_server(self, *, has_states: bool) -> None:
        """Another server's states are refused. Replies without states are just asked for again."""
        before, now = self.server_words, self.tracer.server_words or {}
        self.server_words = now
        if has_states and not before:
            message = (
                f"{self.folder} does not say which server wrote its states: that is unchecked."
            )
            self.tracer.findings.append(info("states-unchecked", message))
        if not before or before == now:
            return
        if has_states:
            was = [f"{key} {value}" for key, value in before.items() if value != now.get(key)]
            raise ForgeError(
                "states-invalid",
                f"{self.folder} holds the states of another server, which had {listed(was)}.",
                "Start that server again, or name an empty folder with --states.",
            )
        if (texts := self.manifest.texts).source == "server":
            asked = (replace(text, tokens=text.tokens[: text.prompt_length]) for text in texts)
            self.manifest = replace(self.manifest, texts=texts.with_items(asked))

    def _write_manifest(self) -> None:
        texts = [
            {"tokens": text.tokens, "prompt_length": text.prompt_length, "limit": text.limit}
            for text in self.manifest.texts
        ]
        document = {"format": FORMAT, "version": VERSION, **self.manifest.to_json(), "texts": texts}
        document["server"] = self.server_words
        # One that is there already has just been read as a manifest.
        kind = FileKind("a manifest of states", lambda _: True)
        Output(self.folder / MANIFEST, kind, force=True).write_text(jsontext.dump_json(document))


def _read_manifest(path: Path) -> tuple[TraceInfo, dict[str, Any]]:
    document = jsontext.read_json(path, limit=limits.LARGE_JSON_BYTES).value
    match document:
        case {"format": name, "version": int(version)} if name == FORMAT and version > VERSION:
            raise too_new(path, "manifest", version, VERSION)
        case {"format": name, "texts": list(entries)} if name == FORMAT:
            sequences = list(filter(None, map(_read_sequence, entries)))
            manifest = TraceInfo.read(document, sequences)
            server = document.get("server", {})
            is_whole = len(sequences) == len(entries) and isinstance(server, dict)
            if manifest and manifest.layers and is_whole:
                return manifest, server
    message = f"{path} is damaged, or is not a manifest that `dflash-forge trace` wrote."
    raise ForgeError("states-invalid", message, "Name another folder with --states.")


def _read_sequence(entry: Any) -> tuple[list[int], int, int] | None:
    match entry:
        case {"tokens": list(tokens), "prompt_length": int(start), "limit": int(limit)}:
            are_ids = all(type(token) is int and token >= 0 for token in tokens)
            if are_ids and 0 < start <= len(tokens) <= limit < 2**31 and start < limit:
                return tokens, start, limit
    return None


def _file_of(text: Text, files: Sequence[_StatesFile]) -> _StatesFile | None:
    """`files` are sorted by tokens. vLLM leaves out a reply's last token."""
    start = text.tokens[:-1] if text.reply else text.tokens
    first = bisect_left(files, start, key=lambda file: file.tokens)
    matching = list(takewhile(lambda file: file.tokens[: len(start)] == start, files[first:]))
    if text.reply:
        # One that goes on with another last token would misjudge what follows the text.
        matching = [x for x in matching if x.tokens[: len(text.tokens)] in (start, text.tokens)]
    else:
        matching = [file for file in matching if len(file.tokens) > len(start)]
    return max(matching, key=lambda file: len(file.tokens), default=None)


def _wait_for_writer(lock: Path) -> None:
    """vLLM answers before it has written the file, and holds a lock beside it until then."""
    if sys.platform != "win32" and lock.is_file():
        import fcntl

        with lock.open() as stream:
            fcntl.flock(stream, fcntl.LOCK_SH)


def _visible_devices(gpus: Sequence[int] | None) -> str | None:
    """For another shell. As everywhere, --gpus counts among the devices that this one sees."""
    ours = os.environ.get("CUDA_VISIBLE_DEVICES") or None
    if not gpus:
        return ours
    names = [name.strip() for name in ours.split(",")] if ours else None
    if names and max(gpus) >= len(names):
        message = f"--gpus names GPU {max(gpus)}, and CUDA_VISIBLE_DEVICES shows {len(names)}."
        raise ForgeError("option-invalid", message, "Count them from 0, or unset that variable.")
    return ",".join(names[gpu] if names else str(gpu) for gpu in gpus)


def _invalid(path: Path | None, cause: str) -> ForgeError:
    return ForgeError(
        "states-invalid",
        f"{path} cannot be used: {cause}.",
        "Remove it, and have it written again by vLLM, started with the line that `trace` printed.",
    )
