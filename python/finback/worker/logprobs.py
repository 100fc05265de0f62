"""Logprobs: the log-softmax of logits. A prompt's are raw; `worker.output_logprobs` prepares the output's.

Nothing here waits for the device. Results are copied to the host behind the step and read once it has finished.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from finback.messages.requests import LogprobParams, Logprobs
from finback.worker.sampler import upload
from finback_kernels.sampling.logprobs import Queries, score_tokens

_PROMPT_BLOCK_TOKENS = 256  # bounds the logits that are alive at once


class Block(Protocol):
    def read(self) -> Iterator[Logprobs]: ...


@dataclass(frozen=True)
class _Block:
    """Host tensors for N positions."""

    logprob_params: Sequence[LogprobParams]
    logprobs: Tensor  # [N]
    top_ids: Tensor  # [N, the largest `num_top`]
    top_logprobs: Tensor
    token_ids_logprobs: Tensor  # those of every position's `token_ids`, end to end

    def read(self) -> Iterator[Logprobs]:
        asked = iter(self.token_ids_logprobs.tolist())
        top_ids, top_logprobs = self.top_ids.numpy(), self.top_logprobs.numpy()
        for index, (params, logprob) in enumerate(zip(self.logprob_params, self.logprobs.tolist(), strict=True)):
            top = (index, slice(params.num_top))
            token_ids_logprobs = list(islice(asked, len(params.token_ids)))
            yield Logprobs(logprob, top_ids[top].tolist(), top_logprobs[top].tolist(), token_ids_logprobs)


@dataclass(frozen=True)
class PendingLogprobs:
    blocks: tuple[Block, ...]

    def read(self) -> list[Logprobs]:
        """One for each position. Valid once the device has run the work queued before this object was made."""
        return [entry for block in self.blocks for entry in block.read()]


def compute_prompt_logprobs(
    head: Callable[[Tensor], Tensor], hidden: Tensor, next_ids: Tensor, logprob_params: LogprobParams
) -> PendingLogprobs:
    """The logprobs of `next_ids` [N] under the logits that `head` makes of one request's `hidden` [N, D]."""
    blocks: list[Block] = []
    for start in range(0, len(hidden), _PROMPT_BLOCK_TOKENS):
        span = slice(start, start + _PROMPT_BLOCK_TOKENS)
        blocks += gather_logprobs(head(hidden[span]), next_ids[span], [logprob_params] * len(hidden[span])).blocks
    return PendingLogprobs(tuple(blocks))


def gather_logprobs(
    logits: Tensor,
    token_ids: Tensor,
    logprob_params: Sequence[LogprobParams],
    rows: Tensor | None = None,
    temperatures: Sequence[float] | None = None,
) -> PendingLogprobs:
    """The logprobs of `token_ids` [T] under `logits` [T, V], in all rows or in `rows`, as each one asks."""
    count, asked = len(logprob_params), [params.token_ids for params in logprob_params]
    columns = (
        np.arange(count, dtype=np.int32),
        np.array(temperatures or [1] * count, np.float32).view(np.int32),
        np.cumsum([0, *map(len, asked)], dtype=np.int32),
        np.fromiter(chain.from_iterable(asked), np.int32),
    )
    every_row, divisors, *spans = upload(np.concatenate(columns), logits.device).split(list(map(len, columns)))
    queries = Queries(every_row if rows is None else rows, divisors.view(torch.float32), *spans)
    num_top = min(max(params.num_top for params in logprob_params), logits.shape[1])
    scores = score_tokens(logits, token_ids, queries, num_top)
    return PendingLogprobs((_Block(logprob_params, *(part.to("cpu", non_blocking=True) for part in scores)),))
