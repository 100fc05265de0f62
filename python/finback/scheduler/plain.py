"""Takes a step's ordinary tokens, which are nearly all of them, without running any Python for each."""

import numpy as np

from finback.config import Config
from finback.config.window import STEPS_IN_FLIGHT
from finback.messages.requests import Decoded
from finback.scheduler.request import FAILED_SAMPLES, Request

SPARE_TOKENS = 192  # of a row, so that a request's own array grows only every few pages


class PlainTokens:
    """A token is plain if its id is all the news: it has no logprobs, and neither ends its request nor comes after.

    Such tokens are held here, by the rows of `Lengths`, until `hand_over` appends them to `Request.tokens`. That must
    happen when the request gets another page, if its row `is_full`.
    """

    def __init__(self, config: Config, num_rows: int) -> None:
        self._keys = np.zeros(num_rows, np.int64)
        self._until = np.zeros(num_rows, np.int64)  # tokens at lower positions may be plain
        between_pages = config.page_size + (STEPS_IN_FLIGHT + 1) * config.verify_width
        self._held = np.zeros((num_rows, SPARE_TOKENS + between_pages), np.int32)
        self.num_held = np.zeros(num_rows, np.int64)
        # The same memory, for one row at a time, which NumPy is slow at.
        self._held_bytes, self._counts = self._held.data.cast("B"), self.num_held.data
        self._row_bytes = self._held[0].nbytes
        # How many requests each id stops. It is looked at for all of them. Ids wrap around, as the negative ones do.
        self._num_stopped = np.zeros(config.model.vocab_size + len(FAILED_SAMPLES), np.int32)
        self._num_stopped[list(FAILED_SAMPLES)] = 1

    def add(self, row: int, request: Request) -> None:
        self._keys[row] = request.key
        self._until[row] = 0 if request.logprob_params else request.max_length - 1
        self._count_stops(request, 1)

    def remove(self, row: int, request: Request) -> None:
        self.hand_over(row, request)
        self._until[row] = 0
        self._count_stops(request, -1)

    def is_full(self, row: int) -> bool:
        """Whether the tokens up to the request's next page might not fit."""
        return self._counts[row] > SPARE_TOKENS

    def hand_over(self, row: int, request: Request) -> None:
        if count := self._counts[row]:
            start = row * self._row_bytes
            request.tokens.frombytes(self._held_bytes[start : start + 4 * count])
            self._counts[row] = 0

    def take(self, rows: np.ndarray, positions: np.ndarray, token_ids: np.ndarray) -> tuple[Decoded, np.ndarray]:
        """Holds the plain tokens. Returns them, and whether each token is one."""
        is_plain = (positions < self._until[rows]) & (self._num_stopped.take(token_ids, mode="wrap") == 0)
        if not is_plain.all():
            rows, token_ids = rows[is_plain], token_ids[is_plain]
        counts = self.num_held[rows]
        self._held.put(rows * self._held.shape[1] + counts, token_ids)
        self.num_held[rows] = counts + 1
        return Decoded(self._keys[rows].tobytes(), token_ids.tobytes()), is_plain

    def take_runs(
        self, rows: np.ndarray, last_positions: np.ndarray, token_ids: np.ndarray, lengths: np.ndarray
    ) -> tuple[Decoded, np.ndarray]:
        """Likewise for the first `lengths` tokens in each row of `token_ids`. A run is plain if all its tokens are."""
        owners = np.arange(len(rows)).repeat(lengths)
        offsets = np.arange(len(owners)) - (lengths.cumsum() - lengths)[owners]
        flat = token_ids[owners, offsets]
        is_plain = last_positions < self._until[rows]
        is_plain[owners[self._num_stopped.take(flat, mode="wrap") > 0]] = False
        if not is_plain.all():
            is_kept = is_plain[owners]
            rows, lengths, offsets, flat = rows[is_plain], lengths[is_plain], offsets[is_kept], flat[is_kept]
        counts = self.num_held[rows]
        self._held[rows.repeat(lengths), counts.repeat(lengths) + offsets] = flat
        self.num_held[rows] = counts + lengths
        return Decoded(self._keys[rows].tobytes(), flat.tobytes(), lengths.astype(np.int32).tobytes()), is_plain

    def _count_stops(self, request: Request, change: int) -> None:
        stop_ids = np.fromiter(request.stop_ids, np.int64, len(request.stop_ids))
        np.add.at(self._num_stopped, stop_ids % len(self._num_stopped), change)
