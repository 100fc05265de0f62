"""Keeps each request's sampling state on the device, so that one captured call serves any batch."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from finback.messages.plans import FORBIDDEN_ID, Admit
from finback.messages.requests import Sampling
from finback_kernels.sampling import tokens as ops
from finback_kernels.sampling.masking import MASKED, mask_logits

# Bounds far beyond where these parameters still change a draw; within them no float32 logit overflows.
_MIN_TEMPERATURE, _MIN_REPETITION, _MAX_MAGNITUDE = 1e-6, 1e-20, 1e30


def upload(values: np.ndarray, device: torch.device) -> Tensor:
    """Copies without waiting for the device. torch keeps the pinned block until the copy is done."""
    tensor = torch.from_numpy(values)
    if device.type != "cuda":
        return tensor
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    pinned.numpy()[...] = values  # torch would share a large copy among its threads, and wait for the slowest to wake
    return pinned.to(device, non_blocking=True)


class GrammarBitmask(NamedTuple):
    """As `mask_logits` takes them."""

    words: Tensor
    indices: Tensor


class Sampler:
    def __init__(self, max_num_reqs: int, vocab_size: int, device: torch.device) -> None:
        """Serves request indices 1 to `max_num_reqs`."""
        self._vocab_size = vocab_size
        self._device = device
        self.tables = ops.SamplingTables(
            reals=torch.zeros(max_num_reqs + 1, ops.NUM_REALS, dtype=torch.float32, device=device),
            integers=torch.zeros(max_num_reqs + 1, ops.NUM_INTEGERS, dtype=torch.int64, device=device),
            tallies=torch.zeros(max_num_reqs + 1, vocab_size, dtype=torch.int32, device=device),
            biases=torch.zeros(max_num_reqs + 1, vocab_size, dtype=torch.float32, device=device),
        )

    def admit(self, admits: Sequence[Admit]) -> None:
        """Replaces the state of the admitted requests."""
        if not admits:
            return
        req_indices = self._upload([admit.req_index for admit in admits], np.int64)
        reals = [_reals(admit.sampling) for admit in admits]
        integers = [_integers(admit, self._vocab_size) for admit in admits]
        self.tables.reals.index_copy_(0, req_indices, self._upload(reals, np.float32))
        self.tables.integers.index_copy_(0, req_indices, self._upload(integers, np.int64))
        if adjusted := [admit for admit in admits if is_adjusted(admit.sampling)]:
            self._replace_rows(self.tables.tallies, {admit.req_index: _tallies(admit) for admit in adjusted}, np.int32)
            self._replace_rows(self.tables.biases, {admit.req_index: _biases(admit) for admit in adjusted}, np.float32)

    def sample(
        self,
        logits: Tensor,
        req_indices: Tensor,
        positions: Tensor,
        pending: ops.Pending | None = None,
        masks: GrammarBitmask | None = None,
    ) -> Tensor:
        """Draws the token after each of `positions`. A segment that samples nothing must come with request index 0."""
        if masks is None:
            return ops.sample(logits, req_indices, positions, self.tables, pending)
        masked = mask_logits(logits, *masks)
        token_ids = ops.sample(masked, req_indices, positions, self.tables, pending)
        drawn = masked.gather(1, token_ids.long().clamp(min=0)[:, None])[:, 0]
        return token_ids.masked_fill((drawn == MASKED) & (token_ids >= 0), FORBIDDEN_ID)

    def _replace_rows(self, table: Tensor, entries: dict[int, dict[int, float]], dtype: type) -> None:
        """`entries` maps a request index to its values by token; the rest of its row becomes zero."""
        table.index_fill_(0, self._upload(list(entries), np.int64), 0)
        cells = {
            req_index * self._vocab_size + token: value
            for req_index, by_token in entries.items()
            for token, value in by_token.items()
            if 0 <= token < self._vocab_size  # a config may name an EOS id that the model cannot produce
        }
        if cells:
            indices, values = self._upload(list(cells), np.int64), self._upload(list(cells.values()), dtype)
            table.view(-1).index_copy_(0, indices, values)

    def _upload(self, values: list, dtype: type) -> Tensor:
        return upload(np.array(values, dtype=dtype), self._device)


def is_adjusted(sampling: Sampling) -> bool:
    """Whether anything but the temperature and a grammar changes its logits."""
    penalised = sampling.frequency_penalty or sampling.presence_penalty or sampling.repetition_penalty != 1
    bans_stops = sampling.min_new_tokens and sampling.stop_token_ids
    return bool(penalised or sampling.logit_bias or bans_stops or sampling.thought_end_id is not None)


def divisor(sampling: Sampling) -> float:
    """Of its logits, for logprobs: the temperature, or 1 for a greedy request."""
    return 1.0 if sampling.temperature < _MIN_TEMPERATURE else min(sampling.temperature, _MAX_MAGNITUDE)


def _reals(sampling: Sampling) -> list[float]:
    greedy = sampling.temperature < _MIN_TEMPERATURE or sampling.top_k == 1
    reals = [0.0] * ops.NUM_REALS
    reals[ops.TEMPERATURE] = 0.0 if greedy else divisor(sampling)
    reals[ops.TOP_P] = sampling.top_p
    reals[ops.LOG_MIN_P] = math.log(sampling.min_p) if sampling.min_p else -math.inf
    reals[ops.FREQUENCY] = sampling.frequency_penalty
    reals[ops.PRESENCE] = sampling.presence_penalty
    reals[ops.REPETITION] = max(sampling.repetition_penalty, _MIN_REPETITION)
    return reals


def _integers(admit: Admit, vocab_size: int) -> list[int]:
    sampling = admit.sampling
    integers = [0] * ops.NUM_INTEGERS
    integers[ops.SEED] = sampling.seed
    integers[ops.TOP_K] = min(sampling.top_k or vocab_size, vocab_size)
    integers[ops.STOPS_FROM] = admit.prompt_length - 1 + sampling.min_new_tokens
    integers[ops.ADJUSTED] = is_adjusted(sampling)
    integers[ops.THOUGHT_END] = -1 if sampling.thought_end_id is None else sampling.thought_end_id
    integers[ops.THOUGHT_ENDS_FROM] = admit.prompt_length - 1 + sampling.max_thinking_tokens
    return integers


def _tallies(admit: Admit) -> dict[int, float]:
    tallies: dict[int, float] = dict.fromkeys(admit.sampling.stop_token_ids, ops.STOP_MARK)
    for token, count in Counter(admit.output_ids).items():
        tallies[token] = tallies.get(token, 0) + count * ops.ONE_USE
    return tallies


def _biases(admit: Admit) -> dict[int, float]:
    return {token: max(-_MAX_MAGNITUDE, min(bias, _MAX_MAGNITUDE)) for token, bias in admit.sampling.logit_bias}
