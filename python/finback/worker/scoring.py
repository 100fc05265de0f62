"""Logprobs: the log-softmax of logits. Those of a prompt are raw; `worker.draws` prepares those of the output.

Nothing here waits for the device. Results are copied to the host behind the step and read once it has finished.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
from torch import Tensor

from finback.messages.requests import Score, Scoring
from finback.worker.sampler import upload

_PROMPT_BLOCK_ROWS = 256  # bounds the logits that are alive at once


@dataclass(frozen=True)
class _Block:
    """Host tensors for N scored rows."""

    scorings: Sequence[Scoring]
    logprobs: Tensor  # [N]
    top_ids: Tensor  # [N, the largest `num_top`]
    top_logprobs: Tensor
    token_logprobs: Tensor  # those of every row's `token_ids`, end to end

    def scores(self) -> Iterator[Score]:
        asked = iter(self.token_logprobs.tolist())
        top_ids, top_logprobs = self.top_ids.numpy(), self.top_logprobs.numpy()
        for index, (scoring, logprob) in enumerate(zip(self.scorings, self.logprobs.tolist(), strict=True)):
            top = (index, slice(scoring.num_top))
            token_logprobs = list(islice(asked, len(scoring.token_ids)))
            yield Score(logprob, top_ids[top].tolist(), top_logprobs[top].tolist(), token_logprobs)


@dataclass(frozen=True)
class PendingScores:
    blocks: tuple[_Block, ...]

    def read(self) -> list[Score]:
        """One score for each row. Valid only once the device has run the work queued before this object was made."""
        return [score for block in self.blocks for score in block.scores()]


def score_tokens(logits: Tensor, token_ids: Tensor, scorings: Sequence[Scoring]) -> PendingScores:
    """Scores `token_ids` [N] under `logits` [N, V], each row as its own request asks."""
    return PendingScores((_score_block(logits, token_ids, scorings),))


def score_prompt(head: Callable[[Tensor], Tensor], hidden: Tensor, next_ids: Tensor, scoring: Scoring) -> PendingScores:
    """Scores `next_ids` [N] under the logits that `head` makes of one request's `hidden` [N, D]."""
    blocks = []
    for start in range(0, len(hidden), _PROMPT_BLOCK_ROWS):
        rows = slice(start, start + _PROMPT_BLOCK_ROWS)
        blocks.append(_score_block(head(hidden[rows]), next_ids[rows], [scoring] * len(hidden[rows])))
    return PendingScores(tuple(blocks))


def _score_block(logits: Tensor, token_ids: Tensor, scorings: Sequence[Scoring]) -> _Block:
    vocab_size = logits.shape[1]
    logprobs = logits.log_softmax(-1)
    own = logprobs.gather(1, token_ids.long().clamp(min=0)[:, None])[:, 0]  # a failed row's token is -1
    top = logprobs.topk(min(max(scoring.num_top for scoring in scorings), vocab_size))
    cells = [index * vocab_size + token for index, scoring in enumerate(scorings) for token in scoring.token_ids]
    asked = logprobs.take(upload(np.array(cells, dtype=np.int64), logits.device)) if cells else own[:0]
    return _Block(scorings, *(part.to("cpu", non_blocking=True) for part in (own, top.indices, top.values, asked)))
