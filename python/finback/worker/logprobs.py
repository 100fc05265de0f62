"""Logprobs: the log-softmax of logits. A prompt's are raw; `worker.output_logprobs` prepares the output's.

Nothing here waits for the device. Results are copied to the host behind the step and read once it has finished.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
from torch import Tensor

from finback.messages.requests import LogprobParams, Logprobs
from finback.worker.sampler import upload

_PROMPT_BLOCK_TOKENS = 256  # bounds the logits that are alive at once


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
    blocks: tuple[_Block, ...]

    def read(self) -> list[Logprobs]:
        """One for each position. Valid once the device has run the work queued before this object was made."""
        return [entry for block in self.blocks for entry in block.read()]


def gather_logprobs(logits: Tensor, token_ids: Tensor, logprob_params: Sequence[LogprobParams]) -> PendingLogprobs:
    """The logprobs of `token_ids` [N] under `logits` [N, V], each as its own request asks."""
    return PendingLogprobs((_gather_block(logits, token_ids, logprob_params),))


def compute_prompt_logprobs(
    head: Callable[[Tensor], Tensor], hidden: Tensor, next_ids: Tensor, logprob_params: LogprobParams
) -> PendingLogprobs:
    """The logprobs of `next_ids` [N] under the logits that `head` makes of one request's `hidden` [N, D]."""
    blocks = []
    for start in range(0, len(hidden), _PROMPT_BLOCK_TOKENS):
        span = slice(start, start + _PROMPT_BLOCK_TOKENS)
        blocks.append(_gather_block(head(hidden[span]), next_ids[span], [logprob_params] * len(hidden[span])))
    return PendingLogprobs(tuple(blocks))


def _gather_block(logits: Tensor, token_ids: Tensor, logprob_params: Sequence[LogprobParams]) -> _Block:
    vocab_size = logits.shape[1]
    logprobs = logits.log_softmax(-1)
    own = logprobs.gather(1, token_ids.long().clamp(min=0)[:, None])[:, 0]  # a failed sample's token is -1
    top = logprobs.topk(min(max(params.num_top for params in logprob_params), vocab_size))
    cells = [index * vocab_size + token for index, params in enumerate(logprob_params) for token in params.token_ids]
    asked = logprobs.take(upload(np.array(cells, dtype=np.int64), logits.device)) if cells else own[:0]
    return _Block(
        logprob_params, *(part.to("cpu", non_blocking=True) for part in (own, top.indices, top.values, asked))
    )
