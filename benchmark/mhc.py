"""Times the hyper-connection between two sublayers at V4.1's widths: `python benchmark/mhc.py`.

The bytes are those of one pass: the streams in and out, the sublayer's outputs in, and the next input out in BF16 and
FP8. Where the update leaves the coefficients to launches of their own, those are on a side stream in a model and in
sequence here. For a few rows it only begins them, and the time of finishing them is not counted.
"""

from functools import partial

import torch
from timing import OURS, Calls, Row, Table, normal, num_calls, report

from finback_kernels.mhc.streams import MixWeights, Streams, advance_streams, mix_coefficients, split_projection

HIDDEN, NUM_STREAMS, NUM_CHOSEN, EPS = 5120, 4, 6, 1e-6
MIX_WIDTH = NUM_STREAMS * (NUM_STREAMS + 2)


def boundary(streams: Streams, norm: torch.Tensor, weights: MixWeights | None) -> None:
    advanced = advance_streams(streams, norm, EPS, True, weights)
    if weights is not None and advanced.mix is None:
        mix_coefficients(advanced.values, weights, EPS)


def boundaries(num_tokens: int, num_routed: int, with_coefficients: bool) -> Calls:
    calls: Calls = []
    for _ in range(num_calls(num_tokens)):
        routed = normal(num_tokens, num_routed, HIDDEN) if num_routed else None
        mix = normal(num_tokens, MIX_WIDTH, dtype=torch.float32).sigmoid()
        streams = Streams(normal(num_tokens, NUM_STREAMS, HIDDEN), mix, normal(num_tokens, HIDDEN), routed)
        projection = split_projection(
            normal(MIX_WIDTH, NUM_STREAMS * HIDDEN, dtype=torch.float32) / 100, torch.bfloat16
        )
        weights = MixWeights(projection, normal(MIX_WIDTH).float(), normal(3).float(), 20, EPS)
        calls.append(partial(boundary, streams, normal(HIDDEN), weights if with_coefficients else None))
    return calls


def tables() -> list[Table]:
    rows = [
        Row(
            f"after {sublayer}{', with coefficients' * with_coefficients}, {num_tokens} rows",
            {OURS: partial(boundaries, num_tokens, num_routed, with_coefficients)},
            num_bytes=num_tokens * HIDDEN * (2 * (2 * NUM_STREAMS + 1 + num_routed) + 3),
        )
        for with_coefficients in (False, True)
        for sublayer, num_routed in (("attention", 0), ("experts", NUM_CHOSEN))
        for num_tokens in (1, 64, 8192)
    ]
    return [Table("mHC boundary", rows)]


if __name__ == "__main__":
    report(tables())
