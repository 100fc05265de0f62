"""Sampling in two launches.

The first splits each row over programs, which adjust their block of logits and find its best draw. The second takes
the best of those, which ends the work unless the row has a filter and the winner is not its likeliest token.

Then it searches for the filter's threshold, with each winner as the pivot. One pass counts and weighs the tokens above
the pivot and finds the best draw among them. If the pivot passes, it is the token. If it fails, so does everything
below it, and that best draw is the next pivot. The result is the best draw of the tokens that pass, with no sort. A
pass is needed about once for each factor of e by which the filter cuts the probability.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback_kernels.gpu.common import launch_options, pdl_wait_and_trigger
from finback_kernels.sampling import masking
from finback_kernels.sampling import tokens as spec
from finback_kernels.sampling.tokens import Pending, SamplingTables

_BLOCK = 1024
_SEARCH_BLOCK = 8192

TEMPERATURE, TOP_P, LOG_MIN_P = map(tl.constexpr, (spec.TEMPERATURE, spec.TOP_P, spec.LOG_MIN_P))
FREQUENCY, PRESENCE, REPETITION = map(tl.constexpr, (spec.FREQUENCY, spec.PRESENCE, spec.REPETITION))
SEED, TOP_K, STOPS_FROM, ADJUSTED = map(tl.constexpr, (spec.SEED, spec.TOP_K, spec.STOPS_FROM, spec.ADJUSTED))
THOUGHT_END, THOUGHT_ENDS_FROM = map(tl.constexpr, (spec.THOUGHT_END, spec.THOUGHT_ENDS_FROM))
NUM_REALS, NUM_INTEGERS = map(tl.constexpr, (spec.NUM_REALS, spec.NUM_INTEGERS))
STOP_MARK, ONE_USE, BANNED = map(tl.constexpr, (spec.STOP_MARK, spec.ONE_USE, spec.BANNED))
FORCED, MASKED = map(tl.constexpr, (spec.FORCED, masking.MASKED))
STEP, FIRST, SECOND = map(tl.constexpr, (spec.SPLITMIX_STEP, spec.SPLITMIX_FIRST, spec.SPLITMIX_SECOND))
LARGEST_UNIFORM = tl.constexpr(spec.LARGEST_UNIFORM)

# What a block reports: its best draw, that draw's token (-1 if a logit is not finite) and, for a filtered row, its
# largest logit and the sum of exponentials below that.
BEST_DRAW, BEST_TOKEN, LARGEST, MASS, NUM_REPORTED = map(tl.constexpr, range(5))
INF = tl.constexpr(float("inf"))


def sample(
    logits: Tensor, req_indices: Tensor, positions: Tensor, tables: SamplingTables, pending: Pending | None = None
) -> Tensor:
    num_segments, vocab_size = logits.shape
    assert logits.dtype == torch.float32 and vocab_size == tables.tallies.shape[1]
    num_blocks = triton.cdiv(vocab_size, _BLOCK)
    tokens = logits.new_empty(num_segments, dtype=torch.int32)
    reports = logits.new_empty(num_segments, NUM_REPORTED.value, num_blocks)
    searched = logits.new_empty(num_segments, 2, vocab_size)  # a filtered row's adjusted logits and its draws
    if num_segments:
        req_indices = req_indices.contiguous()
        shared = (req_indices, tables.reals, tables.integers, tables.tallies, reports, searched)
        inputs = (logits.contiguous(), positions.contiguous(), tables.biases)
        drafts = (None, None, 0) if pending is None else (*pending, pending.token_ring.shape[1])
        _draw_kernel[num_segments, num_blocks](*inputs, *shared, *drafts, vocab_size, _BLOCK, **launch_options())
        sizes = (vocab_size, num_blocks, triton.next_power_of_2(num_blocks), _SEARCH_BLOCK)
        _choose_kernel[(num_segments,)](tokens, *shared, *sizes, pending is None, num_warps=16, **launch_options())
    return tokens


@triton.jit
def _mix(words: tl.tensor) -> tl.tensor:
    words = (words ^ (words >> 30)) * FIRST
    words = (words ^ (words >> 27)) * SECOND
    return words ^ (words >> 31)


@triton.jit
def _gumbel_noise(seed: tl.tensor, position: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    stream = _mix(_mix(seed.to(tl.uint64, bitcast=True)) + (position + 1).to(tl.uint64) * STEP)
    bits = _mix(stream + (tokens + 1).to(tl.uint64) * STEP)
    uniform = tl.minimum(((bits >> 11).to(tl.float32) + 0.5) * 2.0**-53, LARGEST_UNIFORM)
    # -log(1 - u), by its series where the subtraction would lose u.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform * (1 / 4 + uniform * (1 / 5)))))
    return -tl.log(tl.where(uniform < 0.05, series, -tl.log(1 - uniform)))


@triton.jit
def _is_filtered(reals: tl.tensor, integers: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    narrowed = (tl.load(integers + TOP_K) < VOCAB) | (tl.load(reals + TOP_P) < 1) | (tl.load(reals + LOG_MIN_P) > -INF)
    return narrowed & (tl.load(reals + TEMPERATURE) > 0)


@triton.jit
def _penalise(logits: tl.tensor, counts: tl.tensor, reals: tl.tensor) -> tl.tensor:
    lowered = logits - (counts * tl.load(reals + FREQUENCY) + tl.load(reals + PRESENCE))
    repetition = tl.load(reals + REPETITION)
    return tl.where(counts > 0, tl.where(lowered < 0, lowered * repetition, lowered / repetition), logits)


@triton.jit(do_not_specialize_on_alignment=["logits", "positions", "req_indices"])
def _draw_kernel(
    logits: tl.tensor,
    positions: tl.tensor,
    biases: tl.tensor,
    req_indices: tl.tensor,
    reals: tl.tensor,
    integers: tl.tensor,
    tallies: tl.tensor,
    reports: tl.tensor,
    searched: tl.tensor,
    token_ring: tl.tensor,
    anchors: tl.tensor,
    RING_WIDTH: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pdl_wait_and_trigger()
    segment, block, num_blocks = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    tokens = block * BLOCK + tl.arange(0, BLOCK)
    inside = tokens < VOCAB
    values = tl.load(logits + segment * VOCAB + tokens, inside, 0.0)
    req_index, position = tl.load(req_indices + segment).to(tl.int64), tl.load(positions + segment)
    if req_index == 0:
        return
    reals += req_index * NUM_REALS
    integers += req_index * NUM_INTEGERS
    temperature, seed = tl.load(reals + TEMPERATURE), tl.load(integers + SEED)
    filtered = _is_filtered(reals, integers, VOCAB)
    all_finite = tl.min((tl.abs(values) < INF).to(tl.int32)) == 1

    divisor = tl.where(temperature > 0, temperature, 1.0)
    if tl.load(integers + ADJUSTED) != 0:
        tally = tl.load(tallies + req_index * VOCAB + tokens, inside, 0)
        if RING_WIDTH > 0:
            for earlier in range(tl.load(anchors + req_index) + 1, position + 1):
                draft = tl.load(token_ring + req_index * RING_WIDTH + earlier % RING_WIDTH)
                tally += tl.where(tokens == draft, ONE_USE, 0)
        is_due = position >= tl.load(integers + THOUGHT_ENDS_FROM)
        forced = (tokens == tl.load(integers + THOUGHT_END)) & is_due & (tally < ONE_USE) & (values > MASKED / 2)
        values = _penalise(values, tally // ONE_USE, reals) + tl.load(biases + req_index * VOCAB + tokens, inside, 0.0)
        banned = ((tally & STOP_MARK) != 0) & (position < tl.load(integers + STOPS_FROM))
        values = tl.where(banned, BANNED, tl.where(forced, FORCED, tl.div_rn(values, divisor)))
    elif temperature > 0:
        values = tl.div_rn(values, divisor)
    values = tl.where(inside, values, -INF)
    draws = values
    if temperature > 0:
        draws += _gumbel_noise(seed, position, tokens)

    reports += segment * NUM_REPORTED * num_blocks + block
    best_draw, best_index = tl.max(draws, 0, return_indices=True)
    best_token = tl.where(all_finite, block * BLOCK + best_index, -1)
    tl.store(reports + BEST_DRAW * num_blocks, best_draw)
    tl.store(reports + BEST_TOKEN * num_blocks, best_token.to(tl.float32))
    if filtered:
        largest = tl.max(values)
        tl.store(reports + LARGEST * num_blocks, largest)
        tl.store(reports + MASS * num_blocks, tl.sum(tl.exp(values - largest)))
        tl.store(searched + segment * 2 * VOCAB + tokens, values, inside)
        tl.store(searched + (segment * 2 + 1) * VOCAB + tokens, draws, inside)


@triton.jit
def _survey_above(
    searched: tl.tensor,
    pivot: tl.tensor,
    largest: tl.tensor,
    lowest: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The count and mass of the logits above `pivot`, and the token of best draw among those that reach `lowest`."""
    counts, masses = tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.float32)
    best_draws, best_starts = tl.full([BLOCK], -INF, tl.float32), tl.zeros([BLOCK], tl.int32)
    lanes = tl.arange(0, BLOCK)
    for start in range(0, VOCAB, BLOCK):
        values = tl.load(searched + start + lanes, start + lanes < VOCAB, 0.0)
        draws = tl.load(searched + VOCAB + start + lanes, start + lanes < VOCAB, 0.0)
        above = (values > pivot) & (start + lanes < VOCAB)
        counts += above.to(tl.int32)
        masses += tl.where(above, tl.exp(tl.minimum(values - largest, 0.0)), 0.0)
        better = above & (values >= lowest) & (draws > best_draws)
        best_draws, best_starts = tl.where(better, draws, best_draws), tl.where(better, start, best_starts)
    token = tl.min(tl.where(best_draws == tl.max(best_draws), best_starts + lanes, VOCAB))
    return tl.sum(counts), tl.sum(masses), token


@triton.jit(do_not_specialize_on_alignment=["req_indices"])
def _choose_kernel(
    tokens: tl.tensor,
    req_indices: tl.tensor,
    reals: tl.tensor,
    integers: tl.tensor,
    tallies: tl.tensor,
    reports: tl.tensor,
    searched: tl.tensor,
    VOCAB: tl.constexpr,
    NUM_BLOCKS: tl.constexpr,
    PADDED_BLOCKS: tl.constexpr,
    SEARCH_BLOCK: tl.constexpr,
    TALLY: tl.constexpr,
) -> None:
    pdl_wait_and_trigger()
    segment = tl.program_id(0).to(tl.int64)
    blocks = tl.arange(0, PADDED_BLOCKS)
    inside = blocks < NUM_BLOCKS
    reports += segment * NUM_REPORTED * NUM_BLOCKS
    draws = tl.load(reports + BEST_DRAW * NUM_BLOCKS + blocks, inside, -INF)
    candidates = tl.load(reports + BEST_TOKEN * NUM_BLOCKS + blocks, inside, VOCAB)
    req_index = tl.load(req_indices + segment).to(tl.int64)
    if req_index == 0:
        tl.store(tokens + segment, 0)
        return
    reals += req_index * NUM_REALS
    integers += req_index * NUM_INTEGERS
    filtered, adjusted = _is_filtered(reals, integers, VOCAB), tl.load(integers + ADJUSTED) != 0
    token = tl.min(tl.where((draws == tl.max(draws)) | (candidates < 0), candidates, VOCAB)).to(tl.int32)

    if filtered & (token >= 0):
        searched += segment * 2 * VOCAB
        maxima = tl.load(reports + LARGEST * NUM_BLOCKS + blocks, inside, -INF)
        largest = tl.max(maxima)
        total = tl.sum(tl.load(reports + MASS * NUM_BLOCKS + blocks, inside, 0.0) * tl.exp(maxima - largest))
        top_k, top_p, lowest = tl.load(integers + TOP_K), tl.load(reals + TOP_P), largest + tl.load(reals + LOG_MIN_P)
        pivot = tl.load(searched + token)
        while pivot < largest:
            count, mass, next_token = _survey_above(searched, pivot, largest, lowest, VOCAB, SEARCH_BLOCK)
            passes = (count < top_k) & ((mass < top_p * total) | (top_p == 1)) & (pivot >= lowest)
            token = tl.where(passes, token, next_token)
            pivot = tl.where(passes, largest, tl.load(searched + token))

    tl.store(tokens + segment, token)
    if adjusted & (token >= 0) & TALLY:
        tl.atomic_add(tallies + req_index * VOCAB + token, ONE_USE, sem="relaxed")
