"""Weights with the statistics that training leaves, quantised by the released formats' rules.

A few activation channels are 1,000 to 10,000 times the others, some rows have block scales that span 2^14, and some
blocks are zero and have the smallest scale.
"""

import torch

from finback_kernels.formats import SCALE_BLOCK, Format, Layout, Matrix, Records, e8m0_above, from_e8m0, to_e4m3

OUTLIER_GAINS = (1_000, 2_000, 5_000, 10_000)
WIDE_SPAN, WIDE_SHARE, ZERO_SHARE = 14, 0.01, 0.002


def channel_gains(width, device):
    """The size of each activation channel over the median's. The first outlier comes early in every sum."""
    gains = torch.ones(width, device=device)
    gains[[3 + index * width // 4 for index in range(4)]] = torch.tensor(OUTLIER_GAINS, device=device).float()
    return gains


def balanced_columns(gains):
    """Sizes for a weight's columns, under which the outliers together count as much as all other channels."""
    return torch.where(gains > 1, (len(gains) / len(OUTLIER_GAINS)) ** 0.5 / gains, 1.0) / 2**0.5


def _quantize(values, format, rows_per_scale):
    if format is Format.Q4I:
        return format.encode(values)
    blocks = values.unflatten(1, (-1, SCALE_BLOCK)).unflatten(0, (-1, rows_per_scale))
    scales = e8m0_above(blocks.abs().amax((1, 3)) / 448)
    return Records(to_e4m3(blocks / from_e8m0(scales)[:, None, :, None]).view(values.shape), scales)


def trained_records(format, num_outputs, columns, generator, *, wide_share=WIDE_SHARE, rows_per_scale=None):
    """A weight that maps unit inputs to outputs of about 1, with each input's weights scaled by `columns`.

    At least `wide_share` of the rows get block scales drawn over the whole span, so that no two neighbours are alike.
    """
    device, rows_per_scale = columns.device, rows_per_scale or (1 if format is Format.Q4I else SCALE_BLOCK)
    values = torch.randn(num_outputs, len(columns), device=device, generator=generator) * columns / len(columns) ** 0.5
    codes, scales = _quantize(values, format, rows_per_scale)

    def uniform(*shape):
        return torch.rand(shape, device=device, generator=generator)

    shifts = (uniform(*scales.shape) * (WIDE_SPAN + 1)).to(torch.uint8)
    shifts[:, 1], shifts[:, -1] = 0, WIDE_SPAN
    is_wide = uniform(len(scales)).argsort()[:, None] < wide_share * len(scales)
    scales = torch.where(is_wide, scales.amax(1, keepdim=True) + 1 - shifts, scales)
    is_kept = uniform(*scales.shape) >= ZERO_SHARE
    is_kept[:, 1] = is_kept[:, -1] = True
    blocks = codes.view(len(scales), rows_per_scale, scales.shape[1], -1) * is_kept[:, None, :, None]
    return Records(blocks.view(codes.shape), scales * is_kept)


def trained_matrix(format, batch, num_outputs, columns, **options):
    generator = torch.Generator(columns.device).manual_seed(1)  # with the tests' own seed, tokens would copy rows
    codes, scales = trained_records(format, batch * num_outputs, columns, generator, **options)
    parts = (codes, scales.repeat_interleave(len(codes) // len(scales), 0))
    return Matrix(*(part.unflatten(0, (batch, -1)) for part in parts), Layout.BLOCKS, format, num_outputs, len(columns))
