"""The decode segments of all of a replica's groups. Each step plans and absorbs them in a few array operations.

A group's own code then runs only for the requests that cross a page or have other news than a token.
"""

from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from finback.config import Config
from finback.messages.plans import StepResult
from finback.messages.requests import Decoded, Ready
from finback.scheduler.draft_policy import DraftChoice
from finback.scheduler.lengths import Lengths
from finback.scheduler.plain import PlainTokens
from finback.scheduler.scheduled_batch import ScheduledBatch, decode_batch

ByGroup = defaultdict[int, list[int]]


class Decodes(NamedTuple):
    """One step's decode segments, group after group."""

    rows: np.ndarray
    caps: np.ndarray | int  # the most tokens of each
    bounds: list[int]  # where each group's begin, and where the last end


class Absorbed(NamedTuple):
    """What is left to do for each group once a step's plain tokens have been taken."""

    decoded: Decoded
    num_plain: list[int]  # tokens
    others: ByGroup  # the segments whose tokens are not plain


class Decoding:
    def __init__(self, config: Config, limits: Ready) -> None:
        self._config = config
        self._limit = limits.max_request_tokens
        self._stride = limits.max_running_requests + 1  # rows of a group
        self._first_rows = np.arange(config.attn_dp_size + 1) * self._stride
        self._req_indices = np.tile(np.arange(self._stride, dtype=np.int32), config.attn_dp_size)
        self.lengths = Lengths.create(len(self._req_indices))
        self.plain = PlainTokens(config, len(self._req_indices))

    def rows_of(self, group: int) -> slice:
        return slice(group * self._stride, (group + 1) * self._stride)

    def select(self, are_ready: list[bool]) -> np.ndarray:
        """Whether the next step decodes each request, with a row for each group."""
        is_selected = self.lengths.is_decoding(self._config, self._limit).reshape(-1, self._stride)
        return is_selected if all(are_ready) else is_selected & np.array(are_ready)[:, None]

    def schedule(self, is_selected: np.ndarray, drafting: DraftChoice) -> tuple[Decodes, list[ScheduledBatch], ByGroup]:
        """Starts each group's batch. Also returns the `req_index` of the requests that need another page for it."""
        lengths, (rows,) = self.lengths, is_selected.reshape(-1).nonzero()
        bounds, before = rows.searchsorted(self._first_rows).tolist(), lengths.planned[rows]
        num_drafts = drafting.depth if drafting.num_drafts is None else drafting.num_drafts[rows]
        caps = np.minimum(num_drafts + 1, self._limit - before) if drafting.depth else 1
        lengths.planned[rows] = after = before + caps
        contexts = np.maximum.reduceat(np.append(after, 1), bounds[:-1]).tolist()  # wrong for an empty group
        req_indices = self._req_indices[rows].tobytes()
        batches = [
            decode_batch(self._config, req_indices[4 * start : 4 * stop], context if start < stop else 1)
            for (start, stop), context in zip(pairwise(bounds), contexts, strict=True)
        ]
        if isinstance(caps, np.ndarray):
            lengths.drafted[rows] += caps - 1
            narrow_caps, totals = caps.astype(np.int32), _sums(caps, bounds)
            for scheduled, (start, stop), total in zip(batches, pairwise(bounds), totals, strict=True):
                num_cut = total - max(stop - start, min(total, drafting.max_tokens))
                scheduled.add_drafts(drafting.depth, narrow_caps[start:stop].tobytes(), total - num_cut, num_cut)
        crossing: ByGroup = defaultdict(list)
        for row in rows[after > lengths.covered[rows]].tolist():
            crossing[row // self._stride].append(row % self._stride)
        return Decodes(rows, caps, bounds), batches, crossing

    def absorb(self, decodes: Decodes, results: list[StepResult]) -> Absorbed:
        """Takes every group's result of the oldest step in flight, and takes back the drafts that were not accepted."""
        lengths, (rows, caps, bounds) = self.lengths, decodes
        if all_runs := [result.runs for result in results if result.runs]:
            run_lengths = _joined([runs.num_accepted for runs in all_runs]) + 1
            token_ids = _joined([runs.token_ids for runs in all_runs]).reshape(len(rows), -1)
            lengths.planned[rows] -= caps - run_lengths
            lengths.drafted[rows] -= caps - 1
            lengths.confirmed[rows] = confirmed = lengths.confirmed[rows] + run_lengths
            decoded, is_plain = self.plain.take_runs(rows, confirmed, token_ids, run_lengths)
            num_plain = _sums(run_lengths * is_plain, bounds)
        else:
            spans = zip(results, pairwise(bounds), strict=True)
            token_ids = _joined([result.token_ids[: 4 * (stop - start)] for result, (start, stop) in spans])
            lengths.confirmed[rows] = confirmed = lengths.confirmed[rows] + 1
            decoded, is_plain = self.plain.take(rows, confirmed, token_ids)
            num_plain = _counts(is_plain, bounds)
        others: ByGroup = defaultdict(list)
        for index in (~is_plain).nonzero()[0].tolist():
            group = rows.item(index) // self._stride
            others[group].append(index - bounds[group])
        return Absorbed(decoded, num_plain, others)


def _joined(columns: list[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(columns), np.int32)


def _counts(flags: np.ndarray, bounds: list[int]) -> list[int]:
    """Of the true flags between each two bounds. It is quick if few are false."""
    at_bounds = bounds - (~flags).nonzero()[0].searchsorted(bounds)
    return (at_bounds[1:] - at_bounds[:-1]).tolist()


def _sums(values: np.ndarray, bounds: list[int]) -> list[int]:
    """Of the values between each two bounds."""
    totals = np.zeros(len(values) + 1, np.int64)
    values.cumsum(out=totals[1:])
    at_bounds = totals[bounds]
    return (at_bounds[1:] - at_bounds[:-1]).tolist()
