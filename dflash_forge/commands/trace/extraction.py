"""`--states`: a folder that vLLM fills with hidden states, from its manifest to a trace."""

from __future__ import annotations

import os
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from dflash_forge.commands.replies import ServerTexts, known_texts
from dflash_forge.commands.text_source import TextSource
from dflash_forge.commands.trace.manifest import NAME, Manifest, read_manifest
from dflash_forge.core.findings import Finding, ForgeError, info
from dflash_forge.core.progress import Progress, announce
from dflash_forge.core.resumable import in_bytes, require_room
from dflash_forge.core.sampling import GREEDY
from dflash_forge.core.writing import Output
from dflash_forge.engines.client.replies import Replier
from dflash_forge.engines.vllm.extraction import REQUEST, launch_arguments
from dflash_forge.export.launch import served_target
from dflash_forge.measure.extracted import StatesFile, find, read_states, record_states
from dflash_forge.measure.trace import Trace, TraceInfo
from dflash_forge.targets.chat import Chat
from dflash_forge.targets.devices import Machine, Request
from dflash_forge.targets.stream_plan import TargetSize, cpu_setting
from dflash_forge.targets.streamed import StreamedTarget
from dflash_forge.targets.target_files import TargetFiles

CONTEXT_MARGIN = 256  # tokens, for a server whose chat template is wordier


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


class Extraction:
    def __init__(
        self,
        folder: Path,
        files: TargetFiles,
        source: TextSource,
        layers: tuple[int, ...] | None,
        progress: Progress,
    ) -> None:
        """Reads the folder's manifest, or writes one for this `source` and these `layers`."""
        self.folder, self.files, self.progress = folder, files, progress
        self.findings: list[Finding] = []
        if (folder / NAME).exists():
            self.manifest = read_manifest(folder)
            self._require_same(source, layers)
        elif any(folder.glob("*.safetensors")) and layers is None:
            raise ForgeError(
                "states-invalid",
                f"{folder} has no {NAME}, and vLLM's files do not say which layers they hold.",
                "Name an empty folder. Or name their prompts with --prompts, and their layers with "
                "--layers: each of vLLM's eagle_aux_hidden_state_layer_ids, less one.",
            )
        else:
            self.manifest = self._planned(source, layers)
            self._matches()  # a manifest that contradicts the files is not written
            self.manifest.write(folder)
        self.chat = Chat(files, thinking=self.manifest.info.thinking)

    def launch_line(self, request: Request) -> str:
        facts, gpus = self.files.facts, request.gpus
        longest = max(text.capacity for text in self.manifest.texts) + CONTEXT_MARGIN
        longest = min(longest, facts.max_position_embeddings or longest)
        count = len(gpus) if gpus else Machine.here().gpu_count
        layers, folder = self.manifest.info.layers, self.folder.absolute()
        line = shlex.join(launch_arguments(*served_target(facts), layers, folder, longest, count))
        visible = _visible_devices(gpus)
        return line if visible is None else f"CUDA_VISIBLE_DEVICES={shlex.quote(visible)} {line}"

    def missing(self) -> list[int]:
        return [index for index, file in enumerate(self._matches()) if file is None]

    def request_missing(self, url: str) -> None:
        about, texts, server = self.manifest.info, self.manifest.texts, Replier(url)
        if not (missing := self.missing()):
            return
        server.connect(self.files.facts.name)
        size = self._size(sum(texts[index].capacity for index in missing))
        announce(self.progress, f"vLLM will write up to {in_bytes(size)} to {self.folder}.")
        require_room(self.folder / NAME, size)
        source = TextSource(
            "server", about.prompts, True, about.max_new_tokens, about.thinking, about.sampling
        )
        asked = ServerTexts(replace(source, server=server), self.chat, self.progress, **REQUEST)
        try:
            for index in missing:
                if not texts[index].reply:
                    texts[index] = asked.answer(index, texts[index])
        finally:
            self.manifest.write(self.folder)
        self.findings += asked.findings
        # Text that was written elsewhere, and the replies of a vLLM that saves prompts alone.
        for done, index in enumerate(missing := self.missing()):
            self.progress("Having vLLM read the text", done, len(missing))
            server.read(texts[index].tokens)
        if self.missing():
            raise ForgeError(
                "states-missing",
                f"{server.client.url} answered, but did not write the states to {self.folder}.",
                "Start vLLM with the line that this command prints without --server, "
                "on a machine that shares this folder.",
            )

    def to_trace(self, output: Output, request: Request) -> Trace:
        pairs = zip(self.manifest.texts, filter(None, self._matches()), strict=True)
        about, stop_ids = self.manifest.info, self.chat.stop_ids
        head = self._head(request)
        return record_states(list(pairs), about, head, stop_ids, output, self.progress)

    def _head(self, request: Request) -> StreamedTarget | None:
        """For its final norm and its head alone, if the files hold the layer before those."""
        if self.manifest.info.layers[-1] != self.files.facts.num_hidden_layers - 1:
            return None
        try:
            weights = self.files.weights
            setting = cpu_setting(request, TargetSize.of(weights), Machine.here())
            target = StreamedTarget(weights, setting.device, setting.dtype)
        except ForgeError as failure:
            message = f"The final norm cannot be applied here. {failure.finding.message}"
            self.findings.append(info("states-unchecked", message))
            return None
        return target if target.has_final_norm else None

    def _matches(self) -> list[StatesFile | None]:
        facts, layers = self.files.facts, len(self.manifest.info.layers)
        found = read_states(self.folder, layers, facts.hidden_size, facts.vocab_size)
        return [find(found, text) for text in self.manifest.texts]

    def _size(self, tokens: int) -> int:
        return tokens * len(self.manifest.info.layers) * self.files.facts.hidden_size * 2

    def _planned(self, source: TextSource, layers: tuple[int, ...] | None) -> Manifest:
        facts, depth = self.files.facts, self.files.facts.num_hidden_layers
        layers = layers or tuple(range(depth))
        if not any(self.folder.glob("*.safetensors")):
            layers = tuple(sorted({*layers, depth - 1}))  # shows whether the text is the target's
        about = TraceInfo(
            facts.name,
            self.files.fingerprint,
            layers,
            source.prompts,
            source.new_tokens,
            source.thinking,
            "text" if source.replies else "server",
            source.sampling,
        )
        return Manifest(about, known_texts(source, Chat(self.files, thinking=source.thinking)))

    def _require_same(self, source: TextSource, layers: tuple[int, ...] | None) -> None:
        """Options that were left out are taken from the manifest."""
        about = self.manifest.info
        planned = self._planned(source, layers)
        is_text = bool(source.replies)
        differences = {
            "target": about.fingerprint != self.files.fingerprint,
            "layers": not {*(layers or ())} <= {*about.layers},
            "prompts": source.has_own_prompts and source.prompts != about.prompts,
            "replies": is_text and planned.texts != self.manifest.texts,
            "--max-new-tokens": source.is_limited and source.new_tokens != about.max_new_tokens,
            "sampling": source.sampling not in (GREEDY, about.sampling),
            "--thinking": source.thinking and not about.thinking,
        }
        if names := [name for name, differs in differences.items() if differs]:
            raise ForgeError(
                "states-invalid",
                f"{self.folder / NAME} is for another run, which differs in: {', '.join(names)}.",
                "Name an empty folder with --states.",
            )
