"""How far each running request has got, in arrays that a decode step updates for all of a replica's groups at once."""

from dataclasses import dataclass, fields

import numpy as np

from finback.config import Config


@dataclass(frozen=True)
class Lengths:
    """Each array has a row for each `req_index` of a group, or of several groups one after another."""

    planned: np.ndarray  # the length once the steps in flight have run
    drafted: np.ndarray  # how much of that is drafts, which may be rejected
    confirmed: np.ndarray
    decode_until: np.ndarray  # 0 unless the request is decoding
    covered: np.ndarray  # the length up to which it has pages

    @classmethod
    def create(cls, num_rows: int) -> "Lengths":
        return cls(*np.zeros((len(fields(cls)), num_rows), np.int64))

    def part(self, rows: slice) -> "Lengths":
        """It shares this one's memory."""
        return Lengths(**{name: values[rows] for name, values in vars(self).items()})

    def is_decoding(self, config: Config, limit: int) -> np.ndarray:
        """Whether the next step decodes each row. `limit` is the most tokens that any request can have."""
        if not config.speculation:
            return self.planned < self.decode_until
        # Drafts stop at the context limit but not at a request's own, or what is accepted would depend on timing.
        return (self.planned - self.drafted < self.decode_until) & (self.planned < limit)
