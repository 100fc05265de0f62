"""How far a kernel's results, and what it wrote into its arguments, are from the twin's."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from finback.worker.self_test.verdicts import INFINITE, Measure
from finback.worker.trees import fields_of
from finback_kernels.formats import Format, Records, Rows

MIN_ROWS_FOR_MEDIAN = 8
# Outlier channels count as at most this many times the median one, or they would hide all the others in a row's norm.
MAX_CHANNEL_WEIGHT, MIN_CHANNELS = 16, 128
# A last bit before a cache's quantiser flips a code, or a scale and with it a block's codes. The kernel tests see this
# in under 0.3% of the values. A flipped scale of a short FP4 row moves it by up to a fifth.
FLIPPED_SHARE, FLIPPED_ANYWAY, FLIPPED_ROW = 0.02, 64, 0.35


class Tolerance(NamedTuple):
    """Of a row's error over its norm. The default is above what BF16's last bit in every element would give."""

    median: float = 0.008
    worst: float = 0.016


FLOAT32 = Tolerance(0.001, 0.004)  # for float32 results, which may follow from rounded BF16 values


def compare_results(name: str, actual: Any, expected: Any, tolerance: Tolerance) -> Iterator[Measure]:
    """Expected `Rows` are those before the quantiser, since a last bit there can flip a code."""
    if (actual is None) != (expected is None):
        yield Measure(f"{name}, missing", 1, 0)
    elif isinstance(expected, Rows):
        values, exact = actual.dequantize().flatten(1), expected.dequantize()
        half_steps = (exact.view(torch.int32) & 0x7F800000).view(torch.float32) / 16  # of E4M3
        half_steps = half_steps.clamp_(min=exact.abs().amax(-1, keepdim=True) * 2.0**-17)  # see `Rows`
        yield from _by_row(name, row_errors(values, exact.flatten(1), half_steps.flatten(1)), tolerance)
    elif isinstance(expected, Tensor):
        yield from _compare_tensors(name, actual, expected, tolerance)
    else:
        for field, part in fields_of(expected).items():
            yield from compare_results(f"{name}.{field}", fields_of(actual)[field], part, tolerance)


def compare_writes(name: str, actual: Any, expected: Any, before: Any, tolerance: Tolerance) -> Iterator[Measure]:
    """Compares the rows that either side changed. A tensor that both sides share is a weight."""
    if isinstance(expected, Records) and expected.codes.dtype == torch.uint8:
        if actual.codes is not expected.codes:
            changed = torch.stack([_changed_rows(*parts) for parts in zip(actual, expected, before, strict=True)]).any(
                0
            )
            yield from _compare_records(name, *(Records(*(p[changed] for p in side)) for side in (actual, expected)))
    elif isinstance(expected, Tensor):
        if actual is not expected and actual.numel() and (changed := _changed_rows(actual, expected, before)).any():
            yield from _compare_tensors(name, _as_rows(actual)[changed], _as_rows(expected)[changed], tolerance)
    else:
        for field, part in fields_of(expected).items():
            own, old = fields_of(actual)[field], fields_of(before)[field]
            yield from compare_writes(f"{name}.{field}" if name else field, own, part, old, tolerance)


def bits_of(tensor: Tensor) -> Tensor:
    """As integers, so that NaN equals itself."""
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize])


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def _changed_rows(actual: Tensor, expected: Tensor, before: Tensor) -> Tensor:
    return _as_rows((bits_of(actual) != bits_of(before)) | (bits_of(expected) != bits_of(before))).any(1)


def _compare_tensors(name: str, actual: Tensor, expected: Tensor, tolerance: Tolerance) -> Iterator[Measure]:
    if actual.shape != expected.shape:
        yield Measure(f"{name}, other shape", 1, 0)
    elif not expected.is_floating_point():
        yield Measure(f"{name}, wrong values", int((actual != expected).sum()), 0)
    elif expected.numel():
        errors = row_errors(actual.float(), expected.float())
        yield from _by_row(name, errors, FLOAT32 if expected.dtype == torch.float32 else tolerance)


def _compare_records(name: str, actual: Records, expected: Records) -> Iterator[Measure]:
    if len(expected.codes):
        bytes_per_scale = expected.codes.shape[1] // expected.scales.shape[1]
        format = {8: Format.Q4C, 16: Format.Q4I}.get(bytes_per_scale, Format.Q8)
        values, wanted = format.decode(actual), format.decode(expected)
        num_flipped = int((~_are_same(values, wanted)).sum())
        yield Measure(f"{name}, other codes", num_flipped, FLIPPED_ANYWAY + FLIPPED_SHARE * wanted.numel())
        if len(errors := row_errors(values, wanted)):
            yield Measure(f"{name}, worst row", float(errors.max()), FLIPPED_ROW)


def _are_same(actual: Tensor, expected: Tensor) -> Tensor:
    return (actual == expected) | (actual.isnan() & expected.isnan())


def row_errors(actual: Tensor, expected: Tensor, allowed: Tensor | float = 0.0) -> Tensor:
    """A row that is far smaller than the others is held to their size, and one that is zero on both sides left out."""
    excess = ((actual - expected).abs_() - allowed).clamp_(min=0).masked_fill_(_are_same(actual, expected), 0)
    excess, finite = _as_rows(excess), _as_rows(expected.nan_to_num(0, 0, 0))
    if finite.shape[1] >= MIN_CHANNELS:
        sizes = finite.abs().mean(0)
        most = MAX_CHANNEL_WEIGHT * sizes.median()
        weights = torch.where((sizes > most) & (most > 0), most / sizes, 1)
        excess, finite = excess.mul_(weights), finite.mul_(weights)
    gaps, norms = excess.norm(dim=1), finite.norm(dim=1)
    errors = (gaps / norms.clamp(min=0.01 * float(norms.median()) + 1e-30)).nan_to_num(INFINITE).clamp(max=INFINITE)
    return errors[(norms > 0) | (errors > 0)]


def _by_row(name: str, errors: Tensor, tolerance: Tolerance) -> Iterator[Measure]:
    if len(errors):
        yield Measure(f"{name}, worst row", float(errors.max()), tolerance.worst)
    if len(errors) >= MIN_ROWS_FOR_MEDIAN:
        yield Measure(f"{name}, median row", float(errors.median()), tolerance.median)
