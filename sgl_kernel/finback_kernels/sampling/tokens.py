"""Draws one token from each row of logits.

In order: the frequency and presence penalties are subtracted, the repetition penalty scales what is left (all three
count generated tokens only), the bias is added and the temperature divides. Top-k, top-p and min-p are each judged on
that whole distribution, and a token must pass all three; tokens that tie pass or fail together. A thought that has
used up its budget is ended: the token that ends it gets all the probability, as soon as no grammar forbids it.

The draw is the largest sum of a scaled logit and Gumbel noise. The noise is SplitMix64 of (seed, position, token), so
it does not depend on the batch, and a small change in the logits seldom changes the token.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from finback_kernels.op import any_dtype_op
from finback_kernels.sampling.masking import MASKED

# Columns of `SamplingTables.reals` and `SamplingTables.integers`.
TEMPERATURE, TOP_P, LOG_MIN_P, FREQUENCY, PRESENCE, REPETITION = range(6)
SEED, TOP_K, STOPS_FROM, ADJUSTED, THOUGHT_END, THOUGHT_ENDS_FROM = range(6)
NUM_REALS, NUM_INTEGERS = 6, 6

# `tallies` holds a token's count above a bit that marks the stop tokens.
STOP_MARK, ONE_USE = 1, 2
BANNED = -1e38  # finite, so that a row with every token banned still has a distribution
FORCED = 1e38

SPLITMIX_STEP, SPLITMIX_FIRST, SPLITMIX_SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
LARGEST_UNIFORM = 1.0 - 2.0**-24


@dataclass(frozen=True)
class SamplingTables:
    """The state of R requests. A row of zeros is greedy.

    TOP_K lies in 1..V. Stop tokens are banned at positions below STOPS_FROM. From THOUGHT_ENDS_FROM on, the token
    THOUGHT_END (-1 for none) is forced unless it has been generated. These rules, a row's penalties, `tallies` and
    `biases` are used only if ADJUSTED is set, so plain requests never touch the two large tables.
    """

    reals: Tensor  # float32 [R, NUM_REALS]
    integers: Tensor  # int64 [R, NUM_INTEGERS]
    tallies: Tensor  # int32 [R, V]
    biases: Tensor  # float32 [R, V]


class Pending(NamedTuple):
    """Drafts, which count as generated for the positions after them though they are not tallied yet."""

    token_ring: Tensor  # int32 [R, a power of two] ids by position modulo the width
    anchors: Tensor  # int32 [R] the position of the last tallied token


@any_dtype_op
def sample(
    logits: Tensor, req_indices: Tensor, positions: Tensor, tables: SamplingTables, pending: Pending | None = None
) -> Tensor:
    """Float32 [S, V] logits of the int32 [S] `req_indices` at `positions`, to int32 [S] tokens, which are tallied.

    Request 0 gives token 0 whatever its logits; others appear once at most. Logits that are not all finite give -1.
    Greedy ones take the lowest id among equals. With `pending`, one may appear at several positions, and nothing is
    tallied.
    """
    tokens = [
        _sample_row(own_logits, req_index, position, tables, pending) if req_index else 0
        for own_logits, req_index, position in zip(logits, req_indices.tolist(), positions.tolist(), strict=True)
    ]
    return torch.tensor(tokens, dtype=torch.int32, device=logits.device)


def adjust_logits(
    logits: Tensor, req_indices: Tensor, positions: Tensor, counts: Tensor, temperatures: Tensor, tables: SamplingTables
) -> Tensor:
    """The [S, V] logits that top-k, top-p and min-p see, after tokens were generated `counts` [S, V] times.

    It takes `temperatures` [S] in place of the tables', and never waits for the device.
    """
    reals, integers = (table.index_select(0, req_indices).T[..., None] for table in (tables.reals, tables.integers))
    positions, temperatures = positions[:, None], temperatures[:, None]
    scaled = logits - (counts * reals[FREQUENCY] + reals[PRESENCE])
    scaled = torch.where(scaled < 0, scaled * reals[REPETITION], scaled / reals[REPETITION])
    scaled = torch.where(counts > 0, scaled, logits).add_(tables.biases.index_select(0, req_indices)).div_(temperatures)
    is_end = torch.arange(logits.shape[1], device=logits.device) == integers[THOUGHT_END]
    is_due = positions >= integers[THOUGHT_ENDS_FROM]
    scaled.masked_fill_(is_end & is_due & (counts == 0) & (logits > MASKED / 2), FORCED)
    is_stop = (tables.tallies.index_select(0, req_indices) & STOP_MARK).bool()
    scaled.masked_fill_(is_stop & (positions < integers[STOPS_FROM]), BANNED)
    return torch.where(integers[ADJUSTED] != 0, scaled, logits / temperatures)


def gumbel_noise(seed: int, position: int, vocab_size: int, device: torch.device) -> Tensor:
    step = _signed(SPLITMIX_STEP)
    stream = _mix(_mix(torch.tensor(seed, device=device)) + _signed((position + 1) * step))
    bits = _mix(stream + torch.arange(1, vocab_size + 1, device=device) * step)
    # Winning draws come from uniforms near zero, where floats are dense enough for the rarest tokens.
    uniform = ((_shift_right(bits, 11).float() + 0.5) * 2.0**-53).clamp(max=LARGEST_UNIFORM)
    return -(-torch.log1p(-uniform)).log()


def _sample_row(logits: Tensor, req_index: int, position: int, tables: SamplingTables, pending: Pending | None) -> int:
    if not torch.stack(logits.aminmax()).isfinite().all():
        return -1
    reals, integers = tables.reals[req_index].tolist(), tables.integers[req_index].tolist()
    divisor = reals[TEMPERATURE] or 1.0
    if integers[ADJUSTED]:
        req_indices, positions = torch.tensor([[req_index], [position]], device=logits.device)
        counts, divisors = _counts(req_index, position, tables, pending), logits.new_tensor([divisor])
        logits = adjust_logits(logits[None], req_indices, positions, counts[None], divisors, tables)[0]
    else:
        logits = logits / divisor
    if reals[TEMPERATURE]:
        lowest = _lowest_kept(logits, integers[TOP_K], reals[TOP_P], reals[LOG_MIN_P])
        noise = gumbel_noise(integers[SEED], position, len(logits), logits.device)
        logits = (logits + noise).masked_fill(logits < lowest, -torch.inf)
    token = int(logits.argmax())
    if integers[ADJUSTED] and pending is None:
        tables.tallies[req_index, token] += ONE_USE
    return token


def _counts(req_index: int, position: int, tables: SamplingTables, pending: Pending | None) -> Tensor:
    counts = tables.tallies[req_index] // ONE_USE
    if pending is not None:
        ring = pending.token_ring[req_index]
        for earlier in range(int(pending.anchors[req_index]) + 1, position + 1):
            counts[ring[earlier % len(ring)]] += 1
    return counts


def _lowest_kept(logits: Tensor, top_k: int, top_p: float, log_min_p: float) -> Tensor:
    lowest = logits.max() + log_min_p
    if top_k == len(logits) and top_p == 1:
        return lowest
    ranked = logits.topk(top_k).values
    mass = (ranked.double() - logits.double().logsumexp(0)).exp().cumsum(0)
    last = int((mass[:-1] < top_p).sum()) if top_p < 1 else top_k - 1
    return torch.maximum(lowest, ranked[last])


def _mix(words: Tensor) -> Tensor:
    words = (words ^ _shift_right(words, 30)) * _signed(SPLITMIX_FIRST)
    words = (words ^ _shift_right(words, 27)) * _signed(SPLITMIX_SECOND)
    return words ^ _shift_right(words, 31)


def _shift_right(words: Tensor, num_bits: int) -> Tensor:
    """The logical shift, which torch lacks for 64 bits."""
    return (words >> num_bits) & ((1 << (64 - num_bits)) - 1)


def _signed(word: int) -> int:
    return (word + 2**63) % 2**64 - 2**63
