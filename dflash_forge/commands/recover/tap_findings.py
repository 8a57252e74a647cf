"""What the peaks mean for the user."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from dflash_forge.commands.recover.peak import EMBEDDING_TAP, Peak, likeliest_taps
from dflash_forge.config.provenance import Sourced
from dflash_forge.core.findings import Finding, info, warning
from dflash_forge.targets.facts import TargetFacts


def taps_field(peaks: Sequence[Peak]) -> Sourced:
    """The taps, as far as the weights alone tell them."""
    taps = likeliest_taps(peaks)
    if all(peak.is_clear for peak in peaks):
        times = min(peak.score / peak.null for peak in peaks)
        reason = f"every slot of fc peaks at {times:.0f} times its null or more, on either half"
        return Sourced(taps, "measured", f"{reason} of the text")
    doubted = [(slot, peak) for slot, peak in enumerate(peaks) if not peak.is_clear]
    others = tuple(
        (*taps[:slot], layer, *taps[slot + 1 :])
        for slot, peak in doubted
        for layer in peak.ranking[:2]
        if layer not in taps
    )
    reasons = "; ".join(f"tap {taps[slot]} is in doubt: {peak.doubt}" for slot, peak in doubted)
    return Sourced(taps, "assumed", reasons, others)


def why_no_peak(peaks: Sequence[Peak], target: TargetFacts) -> str:
    """For weights in which no slot has a peak."""
    if all(peak.trained is False for peak in peaks):
        return "fc cannot be told from random numbers, so the weights are untrained, or hardly so"
    if any(peak.trained for peak in peaks):
        return f"fc has been trained, but it seems for another model than {target.name}"
    return f"the weights are untrained, or were trained for another model than {target.name}"


def on_peaks(peaks: Sequence[Peak], target: TargetFacts) -> Iterator[Finding]:
    if any(peak.among_blunt for peak in peaks):
        yield warning(
            "taps-blunt",
            f"fc resembles the layers of {target.name}, but singles out few of them. A drafter "
            "for a relative looks like this: a base model, a distillation, a distant fine-tune.",
            "Check --target. A full recover races the layers by drafter passes.",
        )
    if any(peak.stands_out and peak.tap == EMBEDDING_TAP for peak in peaks):
        yield warning(
            "tap-is-embedding",
            "A slot of fc fits the target's embedding better than any layer, and target_layer_ids "
            "cannot name that. In transformers, layer k is hidden_states[k + 1].",
            "If the trainer read hidden_states[k], correct it and train again.",
        )
    clear = [peak.tap for peak in peaks if peak.is_clear]
    if len(set(clear)) < len(clear):
        yield warning(
            "taps-duplicate",
            f"More than one slot of fc reads the same layer: {clear}. Engines that collect each "
            "layer once then give fc too few states.",
            "Add those slots' columns together into one slot, and list the layer once.",
        )
    if clear != sorted(clear):
        yield warning(
            "taps-unsorted",
            f"The slots of fc read layers {clear}, in that order. z-lab's loader feeds them so, "
            "but vLLM and SGLang feed fc in layer order, whatever the config lists.",
            f"Reorder fc's blocks of {target.hidden_size} columns by layer, and sort the taps.",
        )


def last_tap(how: str | None, target: TargetFacts, *, is_settled: bool) -> Finding:
    reads = f"The drafter reads layer {target.num_hidden_layers - 1}, the target's last"
    if how is None:
        seen = "; fc does not show whether before or after the final norm, but a full recover does"
    else:
        side = "before" if how == "raw" else "after"
        seen = (
            f", {how}: {side} the final norm{'' if is_settled else ', though that is not settled'}"
        )
    return warning(
        "last-tap-found",
        f"{reads}{seen}. No config key says which, and engines differ; "
        "z-lab's loop reads it normed.",
        "`dflash-forge validate --engine NAME` checks this tap for your engine; "
        "`smoke` reads it raw with --raw-last-tap.",
    )


def taps_differ(stated: Sequence[int] | None, peaks: Sequence[Peak], origin: str) -> list[Finding]:
    """Only clear peaks contradict a config."""
    pairs = zip(stated or (), peaks, strict=False)
    if not stated or (
        len(stated) == len(peaks) and not any(p.is_clear and p.tap != tap for tap, p in pairs)
    ):
        return []
    read = ", ".join(str(peak.tap) if peak.is_clear else "?" for peak in peaks)
    message = f"{origin} has taps {list(stated)}, but fc reads [{read}]."
    return [warning("taps-differ", message, "Use the taps that were read.")]


def without_config(obstacle: str, taps: Sequence[int]) -> Finding:
    return info(
        "taps-only",
        f"{obstacle} So no config is written. The taps are zero-based layers. "
        f"EAGLE-3's and speculators' configs, and GGUF, store {[tap + 1 for tap in taps]}.",
    )
