"""What trainers read beside a sampled token's logprobs: the tokens that it was drawn among, and the model's choices.

They are queued behind the step like the logprobs, and only for the requests that ask.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from finback.messages.plans import Admit
from finback.messages.requests import Extras, Logprobs
from finback.models.choice_log import ChoiceLog
from finback.worker.logprobs import PendingLogprobs
from finback_kernels.sampling.tokens import LOG_MIN_P, TEMPERATURE, TOP_K, TOP_P, SamplingTables

PIECE_BYTES = 2**26  # of a prompt's rows on the device at once
LEAST_LOGPROB = -700  # float64 has no smaller probability: such a token is banned, or masked by a grammar


class Asker(NamedTuple):
    """The request of one sampled token."""

    admit: Admit
    extras: Extras
    is_first: bool  # the token is the first of its output, and so brings the choices of the prompt


class Kept(NamedTuple):
    """Host tensors for N sampled tokens."""

    masks: Tensor  # [N, V] bool
    logprobs: Tensor  # [N] among those


def kept_tokens(logits: Tensor, token_ids: Tensor, req_indices: Tensor, tables: SamplingTables) -> Kept:
    """What passes top-k, top-p and min-p, given `logits` [N, V] as those saw them.

    The sampler adds probabilities in another order, so at the very edge it may keep a token more. A drawn one counts.
    """
    reals, integers = (table.index_select(0, req_indices).T[..., None] for table in (tables.reals, tables.integers))
    ranked = logits.sort(descending=True).values
    drawn = token_ids.long().clamp(min=0)[:, None]
    num_above = (ranked.double().softmax(1).cumsum(1)[:, :-1] < reals[TOP_P]).sum(1, keepdim=True)
    last = torch.where(reals[TOP_P] < 1, num_above, logits.shape[1]).minimum(integers[TOP_K] - 1)
    lowest = ranked.gather(1, last).maximum(ranked[:, :1] + reals[LOG_MIN_P].clamp(min=LEAST_LOGPROB))
    masks = ((logits >= lowest) & (reals[TEMPERATURE] > 0)).scatter_(1, drawn, True)
    logprobs = logits.masked_fill(~masks, -torch.inf).log_softmax(1).gather(1, drawn)[:, 0]
    return Kept(masks.to("cpu", non_blocking=True), logprobs.to("cpu", non_blocking=True))


class _Rows(NamedTuple):
    """One sampled token's choices, on their way to the host."""

    pieces: list[Tensor]  # each [positions, layers, width]
    num_unreached: int = 0  # the first so many positions have not run the late layers
    first_late: int = 0

    def read(self) -> bytes:
        if not self.pieces:
            return b""
        rows = np.concatenate([piece.numpy() for piece in self.pieces], dtype=np.int32)
        rows[: self.num_unreached, self.first_late :] = -1  # the page may have what another request left there
        return rows.tobytes()


class ChoiceReader:
    """For N sampled tokens, each drawn after one of `positions`."""

    def __init__(self, log: ChoiceLog, page_table: Tensor, req_indices: Tensor, positions: Tensor) -> None:
        self._log, self._page_table = log, page_table
        self._slots = self._slots_of(req_indices, positions)

    def experts(self, askers: Sequence[Asker]) -> list[_Rows]:
        starts = [asker.extras.experts_from for asker in askers]
        return self._read(self._log.experts, self._log.shape.first_tail_layer, askers, starts)

    def entries(self, askers: Sequence[Asker]) -> list[_Rows]:
        shape = self._log.shape
        starts = [0 if asker.extras.entries else None for asker in askers]
        num_early = sum(layer < shape.first_tail_layer for layer in shape.indexed_layers)
        return self._read(self._log.entries, num_early, askers, starts)

    def _read(self, pool: Tensor, first_late: int, askers: Sequence[Asker], starts: list[int | None]) -> list[_Rows]:
        if all(start is None for start in starts):
            return [_Rows([])] * len(askers)
        newest, results = _to_host(pool, self._slots), []
        for index, ((admit, _, is_first), start) in enumerate(zip(askers, starts, strict=True)):
            if start is None:
                results.append(_Rows([]))
            elif is_first:
                slots = self._slots_of(admit.req_index, torch.arange(start, admit.prompt_length, device=pool.device))
                pieces = [_to_host(pool, part) for part in slots.split(max(1, PIECE_BYTES // pool[0].nbytes))]
                results.append(_Rows(pieces, max(0, admit.tail_floor - start), first_late))
            else:
                results.append(_Rows([newest[index : index + 1]]))
        return results

    def _slots_of(self, req_indices: Tensor | int, positions: Tensor) -> Tensor:
        size = self._log.page_size
        return self._page_table[req_indices, positions // size] * size + positions % size


def _to_host(pool: Tensor, slots: Tensor) -> Tensor:
    return pool.index_select(0, slots).to("cpu", non_blocking=True)


@dataclass(frozen=True)
class PendingExtras:
    """A block of `PendingLogprobs` whose entries have their extras."""

    logprobs: PendingLogprobs
    askers: Sequence[Asker]
    kept: Kept | None
    experts: list[_Rows] | None
    entries: list[_Rows] | None

    def read(self) -> Iterator[Logprobs]:
        for index, (entry, asker) in enumerate(zip(self.logprobs.read(), self.askers, strict=True)):
            if self.kept is not None and asker.extras.kept_ids:
                kept_ids = np.flatnonzero(self.kept.masks[index].numpy()).astype(np.int32).tobytes()
                kept_logprob = float(self.kept.logprobs[index])
                logprob = kept_logprob if asker.extras.renormalizes else entry.logprob
                entry = replace(entry, logprob=logprob, kept_ids=kept_ids, kept_logprob=kept_logprob)
            if self.experts is not None and self.entries is not None:
                entry = replace(entry, experts=self.experts[index].read(), entries=self.entries[index].read())
            yield entry
