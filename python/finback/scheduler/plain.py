"""Takes a step's ordinary tokens, which are nearly all of them, without running any Python for each."""

from array import array
from collections import Counter, deque

import numpy as np

from finback.messages.requests import Decoded
from finback.scheduler.request import FAILED_SAMPLES, Request


class PlainTokens:
    """A token is plain if its id is all the news: it has no logprobs, and neither ends its request nor comes after."""

    def __init__(self, max_num_reqs: int) -> None:
        self._keys = np.zeros(max_num_reqs + 1, np.int64)
        self._tokens = np.empty(max_num_reqs + 1, object)  # each request's `Request.tokens`
        self._until = np.zeros(max_num_reqs + 1, np.int64)  # tokens at lower positions may be plain
        self._stop_ids = Counter(list(FAILED_SAMPLES))  # of any request: what stops one request is looked at for all

    def add(self, req_index: int, request: Request) -> None:
        self._keys[req_index], self._tokens[req_index] = request.key, request.tokens
        self._until[req_index] = 0 if request.logprob_params else request.max_length - 1
        self._stop_ids.update(request.stop_ids)

    def remove(self, req_index: int, request: Request) -> None:
        self._tokens[req_index], self._until[req_index] = None, 0
        for token_id in request.stop_ids:
            self._stop_ids[token_id] -= 1
            if not self._stop_ids[token_id]:
                del self._stop_ids[token_id]

    def take(self, req_indices: np.ndarray, positions: np.ndarray, token_ids: list[int]) -> tuple[Decoded, list[int]]:
        """Appends the plain tokens to their requests. Returns them, and the indices of the others."""
        others = (positions >= self._until[req_indices]).nonzero()[0].tolist()
        if not self._stop_ids.keys().isdisjoint(token_ids):
            others = sorted({*others, *(at for at, token_id in enumerate(token_ids) if token_id in self._stop_ids)})
        if others:
            is_plain = np.ones(len(req_indices), bool)
            is_plain[others] = False
            req_indices, token_ids = req_indices[is_plain], np.array(token_ids)[is_plain].tolist()
        deque(map(array.append, self._tokens[req_indices].tolist(), token_ids), maxlen=0)
        return Decoded(self._keys[req_indices].tolist(), token_ids), others

    def take_runs(
        self, req_indices: np.ndarray, last_positions: np.ndarray, token_ids: np.ndarray, lengths: np.ndarray
    ) -> tuple[Decoded, list[int]]:
        """Likewise for the first `lengths` tokens in each row of `token_ids`. A run is plain if all its tokens are."""
        is_kept = np.arange(token_ids.shape[1]) < lengths[:, None]
        is_other, flat = last_positions >= self._until[req_indices], token_ids[is_kept].tolist()
        for stop_id in self._stop_ids.keys() & flat:
            is_other |= ((token_ids == stop_id) & is_kept).any(axis=1)
        if others := is_other.nonzero()[0].tolist():
            is_kept[others] = False
            req_indices, lengths, flat = req_indices[~is_other], lengths[~is_other], token_ids[is_kept].tolist()
        deque(map(array.append, self._tokens[req_indices.repeat(lengths)].tolist(), flat), maxlen=0)
        return Decoded(self._keys[req_indices].tolist(), flat, lengths.tolist()), others
