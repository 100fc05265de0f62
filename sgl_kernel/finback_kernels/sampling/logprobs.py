"""The few logprobs that are wanted of each row of logits."""

from typing import NamedTuple

import torch
from torch import Tensor

from finback_kernels.op import any_dtype_op


class Queries(NamedTuple):
    """What is asked of N rows. Ids and indices are int32."""

    rows: Tensor  # [N] of the logits
    temperatures: Tensor  # float32 [N], above 0
    starts: Tensor  # [N + 1] each one's span of `token_ids`
    token_ids: Tensor


class Scores(NamedTuple):
    own: Tensor  # [N] the logprob of the row's own token
    top_ids: Tensor  # int32 [N, K], likeliest first; equals come in any order
    top: Tensor  # [N, K]
    asked: Tensor  # one for each of `Queries.token_ids`


@any_dtype_op
def score_tokens(logits: Tensor, own_ids: Tensor, queries: Queries, num_top: int) -> Scores:
    """Takes float32 `logits` [T, V] and each row's token, of which a negative one counts as 0. K is `num_top` <= V.

    A token has the same logprob, to the bit, wherever it appears in a row's results.
    """
    rows, temperatures, starts, token_ids = queries
    logprobs = (logits[rows] / temperatures[:, None]).log_softmax(-1)
    entries = torch.arange(len(rows), device=rows.device)
    top = logprobs.topk(num_top)
    asked = logprobs[entries.repeat_interleave(starts.diff()), token_ids]
    return Scores(logprobs[entries, own_ids[rows].clamp(min=0)], top.indices.int(), top.values, asked)
