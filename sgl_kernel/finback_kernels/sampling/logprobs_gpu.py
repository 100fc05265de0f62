"""Logprobs in two launches, which read the logits once and write none.

The first finds each block's largest logit and its sum of exponentials. The second joins those, and then takes the
likeliest tokens one at a time, each from the block whose largest logit is still the best.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from finback_kernels.gpu import cards
from finback_kernels.gpu.common import launch_options, pdl_wait_and_trigger
from finback_kernels.sampling.logprobs import Queries, Scores

_BLOCK = 2048
_MAX_SERIAL_TOP = 128  # beyond which a radix selection is faster
_SORTED_ROWS = 16  # at a time, which bounds the memory
INF, LOWEST = tl.constexpr(float("inf")), tl.constexpr(torch.finfo(torch.float32).min)


def score_tokens(logits: Tensor, own_ids: Tensor, queries: Queries, num_top: int) -> Scores:
    logits, count, vocab_size = logits.contiguous(), len(queries.rows), logits.shape[1]
    num_blocks, is_ranked = triton.cdiv(vocab_size, _BLOCK), num_top > _MAX_SERIAL_TOP
    if is_ranked and cards.is_deterministic(logits.device):  # `topk` breaks ties by its sizes
        orders = (
            logits[rows].argsort(dim=1, descending=True, stable=True) for rows in queries.rows.split(_SORTED_ROWS)
        )
        top_ids = torch.cat([order[:, :num_top].int() for order in orders])
    elif is_ranked:
        top_ids = logits.index_select(0, queries.rows).topk(num_top).indices.int()
    else:
        top_ids = queries.rows.new_empty(count, num_top)
    reports, new = logits.new_empty(count, 2, num_blocks), logits.new_empty
    scores = Scores(new(count), top_ids, new(count, num_top), new(len(queries.token_ids)))
    _survey_kernel[count, num_blocks](logits, *queries[:2], reports, vocab_size, _BLOCK, **launch_options())
    sizes = (num_top, 0 if is_ranked else num_top, vocab_size, num_blocks, triton.next_power_of_2(num_blocks), _BLOCK)
    _score_kernel[(count,)](logits, own_ids.contiguous(), *queries, reports, *scores, *sizes, **launch_options())
    return scores


@triton.jit
def _rankable(values: tl.tensor) -> tl.tensor:
    """Leaves minus infinity free to mark what has been taken, and lets no NaN into a comparison."""
    return tl.where(values > LOWEST, values, LOWEST)


@triton.jit(do_not_specialize_on_alignment=["rows", "temperatures"])
def _survey_kernel(
    logits: tl.tensor,
    rows: tl.tensor,
    temperatures: tl.tensor,
    reports: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pdl_wait_and_trigger()
    entry, block, num_blocks = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    tokens = block * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(logits + tl.load(rows + entry).to(tl.int64) * VOCAB + tokens, tokens < VOCAB, -INF)
    largest = tl.max(_rankable(values))
    reports += entry * 2 * num_blocks + block
    tl.store(reports, largest)
    tl.store(reports + num_blocks, tl.sum(tl.exp((values - largest) / tl.load(temperatures + entry))))


@triton.jit
def _logprob(logit: tl.tensor, largest: tl.tensor, temperature: tl.tensor, log_total: tl.tensor) -> tl.tensor:
    return tl.div_rn(logit - largest, temperature) - log_total


@triton.jit(
    do_not_specialize=["num_top", "num_to_find"],
    do_not_specialize_on_alignment=["own_ids", "rows", "temperatures", "starts", "token_ids"],
)
def _score_kernel(
    logits: tl.tensor,
    own_ids: tl.tensor,
    rows: tl.tensor,
    temperatures: tl.tensor,
    starts: tl.tensor,
    token_ids: tl.tensor,
    reports: tl.tensor,
    own: tl.tensor,
    top_ids: tl.tensor,
    top: tl.tensor,
    asked: tl.tensor,
    num_top: int,
    num_to_find: int,
    VOCAB: tl.constexpr,
    NUM_BLOCKS: tl.constexpr,
    PADDED_BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pdl_wait_and_trigger()
    entry, blocks, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_BLOCKS), tl.arange(0, BLOCK)
    row, temperature = tl.load(rows + entry).to(tl.int64), tl.load(temperatures + entry)
    logits += row * VOCAB
    top_ids += entry * num_top
    top += entry * num_top
    maxima = tl.load(reports + entry * 2 * NUM_BLOCKS + blocks, blocks < NUM_BLOCKS, -INF)
    masses = tl.load(reports + (entry * 2 + 1) * NUM_BLOCKS + blocks, blocks < NUM_BLOCKS, 0.0)
    largest = tl.max(maxima)
    log_total = tl.log(tl.sum(masses * tl.exp((maxima - largest) / temperature)))

    # Tokens are taken by falling logit and then by rising id, so the last one tells which are left.
    last_value, last_token = largest, tl.full([], -1, tl.int32)
    for rank in range(num_to_find):
        value, block = tl.max(maxima, 0, return_indices=True)
        tokens = block * BLOCK + lanes
        values = _rankable(tl.load(logits + tokens, tokens < VOCAB, 0.0))
        is_left = (tokens < VOCAB) & ((values < last_value) | ((values == last_value) & (tokens > last_token)))
        last_value, last_token = value, tl.min(tl.where(is_left & (values == value), tokens, VOCAB - 1))
        tl.store(top_ids + rank, last_token)
        maxima = tl.where(blocks == block, tl.max(tl.where(is_left & (tokens != last_token), values, -INF)), maxima)
    tl.debug_barrier()  # other threads read those ids

    own_logit = tl.load(logits + tl.maximum(tl.load(own_ids + row), 0))
    tl.store(own + entry, _logprob(own_logit, largest, temperature, log_total))
    for first in range(0, num_top, BLOCK):
        inside = first + lanes < num_top
        values = tl.load(logits + tl.load(top_ids + first + lanes, inside, 0), inside, 0.0)
        tl.store(top + first + lanes, _logprob(values, largest, temperature, log_total), inside)
    stop = tl.load(starts + entry + 1)
    for first in range(tl.load(starts + entry), stop, BLOCK):
        inside = first + lanes < stop
        values = tl.load(logits + tl.load(token_ids + first + lanes, inside, 0), inside, 0.0)
        tl.store(asked + first + lanes, _logprob(values, largest, temperature, log_total), inside)
