"""Read every value once: NaN, infinity, zeros, untrained tensors, and the weight of each tap."""

from __future__ import annotations

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from dflash_forge.checkpoint import values
from dflash_forge.checkpoint.anatomy import Anatomy
from dflash_forge.checkpoint.table import Checkpoint, Tensor
from dflash_forge.commands.inspect.report import Scan, TensorScan
from dflash_forge.commands.inspect.untrained import initializer_of
from dflash_forge.core.findings import Finding, error, info, listed, warning
from dflash_forge.core.progress import Progress, silent

# Bytes per value and the lowest bit pattern that is not finite, for sign-and-magnitude floats.
_BIT_LAYOUTS = {
    "BF16": (2, 0x7F80),
    "F16": (2, 0x7C00),
    "F32": (4, 0x7F80_0000),
    "F64": (8, 0x7FF0_0000_0000_0000),
    "F8_E4M3": (1, 0x7F),
    "F8_E5M2": (1, 0x7C),
}
_INTEGERS = {"I64", "I32", "I16", "I8", "U64", "U32", "U16", "U8", "BOOL"}
_MOST_READERS = 4


def scan_checkpoint(checkpoint: Checkpoint, anatomy: Anatomy, progress: Progress = silent) -> Scan:
    """Scan a local checkpoint."""
    readable = {name: t for name, t in checkpoint.tensors.items() if values.can_decode(t.dtype)}
    in_file_order = sorted(readable.items(), key=lambda item: (str(item[1].file), item[1].offset))
    total, done, scans = sum(tensor.nbytes for tensor in readable.values()), 0, []
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_READERS))
    try:
        pending_norms = pool.submit(_tap_norms, readable, anatomy)
        for scan in pool.map(lambda item: _scan_tensor(*item), in_file_order):
            scans.append(scan)
            done += readable[scan.name].nbytes
            progress("Scanning", done, total)
        tap_norms = pending_norms.result()
    finally:
        pool.shutdown(cancel_futures=True)
    suspects = tuple(scan for scan in scans if scan.suspect)
    skipped = [name for name in checkpoint.tensors if name not in readable]
    findings = _findings(checkpoint.source, suspects, tap_norms, skipped)
    return Scan(len(scans), total, suspects, tap_norms, tuple(findings))


def _scan_tensor(name: str, tensor: Tensor) -> TensorScan:
    nan = inf = 0
    nonzero = False
    if tensor.dtype in _BIT_LAYOUTS:
        width, lowest_special = _BIT_LAYOUTS[tensor.dtype]
        for piece in values.iter_bytes(tensor):
            peak = _peak_bits(piece, width)
            nonzero = nonzero or peak > 0
            if peak >= lowest_special:
                decoded = values.decode(piece, tensor.dtype)
                nan, inf = nan + int(np.isnan(decoded).sum()), inf + int(np.isinf(decoded).sum())
    else:
        for decoded in values.iter_values(tensor):
            nonzero = nonzero or bool(decoded.any())
            nan, inf = nan + int(np.isnan(decoded).sum()), inf + int(np.isinf(decoded).sum())
    # Index tables, zero points and biases may hold nothing but zeros by design.
    zeros_are_normal = name.endswith("bias") or (tensor.dtype in _INTEGERS and not _is_weight(name))
    all_zero = tensor.elements > 0 and not nonzero and not zeros_are_normal
    untrained = _untrained(name, tensor) if nonzero and not (nan or inf) else None
    return TensorScan(name, nan, inf, all_zero, untrained)


def _peak_bits(piece: values.Bytes, width: int) -> int:
    """The bit pattern of the largest magnitude, from two integer maxima and no conversion.

    Read as signed integers the largest is the largest positive float; read as unsigned, the
    most negative one.
    """
    magnitude = (1 << 8 * width - 1) - 1
    positive, negative = int(piece.view(f"<i{width}").max()), int(piece.view(f"<u{width}").max())
    return max(positive, negative & magnitude)


def _is_weight(name: str) -> bool:
    return name.endswith(("weight", "weight_packed", "codebook"))


def _untrained(name: str, tensor: Tensor) -> str | None:
    if not _is_weight(name) or tensor.dtype in _INTEGERS or tensor.elements < 2:
        return None
    sample = next(values.iter_rows(tensor))
    first = sample.flat[0]
    if first and (sample == first).all():
        constant = all((piece == first).all() for piece in values.iter_values(tensor))
        return f"constant {first:g}" if constant else None
    return initializer_of(sample) if len(tensor.shape) == 2 else None


def _tap_norms(tensors: dict[str, Tensor], anatomy: Anatomy) -> tuple[float | None, ...]:
    """The Frobenius norm of the columns of fc that read each tap; empty if fc is packed."""
    fc = tensors.get("fc.weight") or tensors.get("encoder.fc.weight")
    if fc is None or anatomy.geometry is None or fc.dtype in _INTEGERS or len(fc.shape) != 2:
        return ()
    taps = anatomy.geometry.num_taps
    if not fc.elements or fc.shape[1] % taps:
        return ()
    scales = _block_scales(tensors, fc)
    sums, first_row = np.zeros(taps), 0
    with np.errstate(all="ignore"):
        for rows in values.iter_rows(fc):
            if scales is not None:
                down = (first_row + np.arange(len(rows))) // _block(fc.shape[0], len(scales))
                across = _block(fc.shape[1], scales.shape[1])
                rows *= scales[down].repeat(across, axis=1)[:, : fc.shape[1]]
            by_tap = rows.reshape(len(rows), taps, 1, -1)
            sums += (by_tap @ by_tap.swapaxes(2, 3)).sum(axis=(0, 2, 3))
            first_row += len(rows)
    return tuple(float(norm) if np.isfinite(norm) else None for norm in np.sqrt(sums))


def _block_scales(tensors: dict[str, Tensor], fc: Tensor) -> values.Floats | None:
    """The scales of an FP8 fc as a grid: one for the tensor, for each row, or for each block."""
    scale = tensors.get("fc.weight_scale") or tensors.get("fc.weight_scale_inv")
    if scale is None or not scale.elements or not fc.dtype.startswith("F8_"):
        return None
    return values.read_values(scale).reshape(scale.shape[0] if scale.shape else 1, -1)


def _block(length: int, blocks: int) -> int:
    """The shapes give only the number of blocks; their length is a power of two if one fits."""
    even = -(-length // blocks)
    power = 1 << (even - 1).bit_length()
    return power if -(-length // power) == blocks else even


def _findings(
    source: str, scans: Sequence[TensorScan], norms: Sequence[float | None], skipped: list[str]
) -> list[Finding]:
    found = []
    redo = "No config can repair this. Compare the file's checksum, or use an earlier checkpoint."
    if names := [f"{scan.name} ({scan.nan:,})" for scan in scans if scan.nan]:
        found.append(error("tensor-nan", f"{source} has NaN in {listed(names)}.", redo))
    if names := [f"{scan.name} ({scan.inf:,})" for scan in scans if scan.inf]:
        found.append(error("tensor-inf", f"{source} has infinity in {listed(names)}.", redo))
    zero = [scan.name for scan in scans if scan.all_zero]
    if zero:
        message = f"{source} has nothing but zeros in {listed(zero)}."
        fix = "An interrupted download or a sharded save leaves zeros: fetch or save it again."
        found.append(warning("tensor-all-zero", message, fix))
    if "fc.weight" not in zero and (dead := [str(i) for i, n in enumerate(norms) if n == 0]):
        message = f"fc.weight is zero for tap {listed(dead)} (counting from 0): it is never read."
        found.append(warning("tap-unused", message, "Check how fc was trained and saved."))
    found += _untrained_findings([scan for scan in scans if scan.untrained])
    if skipped:
        message = f"The values of {listed(skipped)} were not read: their type is not supported."
        found.append(warning("tensor-not-scanned", message, "Scan the unquantized checkpoint."))
    return found


def _untrained_findings(scans: Sequence[TensorScan]) -> list[Finding]:
    found = []
    norms = [s.name for s in scans if "norm" in s.name and s.untrained == "constant 1"]
    if others := [f"{s.name} ({s.untrained})" for s in scans if s.name not in norms]:
        message = f"{listed(others)} cannot be told from freshly initialised values."
        fix = "Check that training updated them and that this is the trained checkpoint."
        found.append(warning("tensor-untrained", message, fix))
    if norms:
        message = f"Every value is still exactly 1, as initialised, in {listed(norms)}."
        fix = "Check that the norms were trained: in pure BF16, small updates to 1.0 round away."
        found.append(info("norm-untrained", message, fix))
    return found
