"""How far each running request has got, in arrays that a decode step updates for all of a replica's groups at once."""

from dataclasses import dataclass

import numpy as np

from finback.config import Config

NEVER = np.iinfo(np.int64).max


@dataclass(frozen=True)
class Lengths:
    """Each array has a row for each `req_index` of a group, or of several groups one after another."""

    planned: np.ndarray  # the length once the steps in flight have run
    drafted: np.ndarray  # how much of that is drafts, which may be rejected
    confirmed: np.ndarray
    decode_until: np.ndarray  # 0 unless the request is decoding
    covered: np.ndarray  # the length up to which it has pages
    due: np.ndarray  # the length at which `KVCacheManager.confirm` next has work

    @classmethod
    def create(cls, num_rows: int) -> "Lengths":
        planned, drafted, confirmed, decode_until, covered = np.zeros((5, num_rows), np.int64)
        return cls(planned, drafted, confirmed, decode_until, covered, due=np.full(num_rows, NEVER))

    def part(self, rows: slice) -> "Lengths":
        """It shares this one's memory."""
        return Lengths(**{name: values[rows] for name, values in vars(self).items()})

    def is_decoding(self, config: Config, limit: int) -> np.ndarray:
        """Whether the next step decodes each row. `limit` is the most tokens that any request can have."""
        if not config.speculation:
            return self.planned < self.decode_until
        # Drafts stop at the context limit but not at a request's own, or what is accepted would depend on timing.
        return (self.planned - self.drafted < self.decode_until) & (self.planned < limit)
