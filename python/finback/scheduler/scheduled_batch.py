"""Collects one attention group's segments and table changes for a step."""

from array import array

import numpy as np

from finback.config import Config
from finback.messages.plans import Admit, PromptLogprobsSpan, SegmentKind, Tokens
from finback.scheduler.kv_cache import RunningRequest

_DECODE, _ONE = array("i", [SegmentKind.DECODE]), array("i", [1])


class ScheduledBatch:
    """A step's segments, by column: one for each of `decode_req_indices`, then chunks."""

    def __init__(self, config: Config, decode_req_indices: np.ndarray, max_context: int) -> None:
        self._config = config
        self.num_decodes = self.num_decode_tokens = self.num_tokens = self.num_tail_tokens = len(decode_req_indices)
        self.draft_depth = self.num_cut_drafts = 0
        self.max_context = max_context
        self.prompt_context = 0  # the sum of the positions of its chunks' tokens
        self.req_indices = array("i", decode_req_indices.astype(np.int32).tobytes())
        self.kinds = _DECODE * self.num_decodes
        self.counts = _ONE * self.num_decodes
        self.tail_counts = _ONE * self.num_decodes
        self.admits: list[Admit] = []
        self.tokens: list[Tokens] = []  # one for each chunk
        self.prompt_logprobs: list[PromptLogprobsSpan] = []
        self.pages = array("i")
        self.window_pages = array("i")

    def add_drafts(self, depth: int, caps: np.ndarray, num_tokens: int) -> None:
        """Widens the decode segments to at most `caps` tokens, of which `num_tokens` run. It comes before any chunk."""
        self.draft_depth = depth
        self.counts = array("i", caps.astype(np.int32).tobytes())
        self.tail_counts = self.counts[:]
        self.num_decode_tokens = self.num_tokens = self.num_tail_tokens = num_tokens
        self.num_cut_drafts = int(caps.sum()) - num_tokens

    def add_pages(self, running: RunningRequest, first: int, first_window: int) -> None:
        """Sends the request's main and window pages from these indices on."""
        for index in range(first, len(running.pages)):
            self.pages.extend((running.req_index, index, running.pages[index]))
        for index in range(max(first_window, running.window_start), running.window_stop):
            self.window_pages.extend((running.req_index, index, running.window_pages[index - running.window_start]))

    def add_admit(self, running: RunningRequest) -> None:
        """Also sends the pages that the request has so far."""
        num_pages = len(running.pages)
        columns = np.full(num_pages, running.req_index), np.arange(num_pages), np.frombuffer(running.pages, np.int32)
        self.pages.frombytes(np.stack(columns, axis=1, dtype=np.int32).tobytes())
        self.add_pages(running, num_pages, 0)
        request = running.request
        body_floor = running.start if running.start < running.hit else 0
        self.admits.append(
            Admit(
                req_index=running.req_index,
                length=running.start,
                prompt_length=request.prompt_length,
                write_from=running.hit,
                body_floor=body_floor,
                tail_floor=max(body_floor, request.floor),
                sampling=request.sampling,
                logprob_params=request.logprob_params,
                output_ids=request.tokens[request.prompt_length :].tolist(),
            )
        )

    def add_chunk(self, running: RunningRequest, start: int, stop: int, kind: SegmentKind) -> None:
        request = running.request
        first = max(0, start - self._config.model.history)
        self.tokens.append(Tokens(running.req_index, first, request.tokens[first : stop + 1].tobytes()))
        span = range(max(start, request.logprobs_due.start), min(stop, request.logprobs_due.stop))
        if span:
            self.prompt_logprobs.append(
                PromptLogprobsSpan(len(self.req_indices), span.start - start, span.stop - start)
            )
        tail_count = max(0, stop - max(start, request.floor))
        self.req_indices.append(running.req_index)
        self.kinds.append(kind)
        self.counts.append(stop - start)
        self.tail_counts.append(tail_count)
        self.num_tokens += stop - start
        self.prompt_context += (stop - start) * (start + stop) // 2
        self.num_tail_tokens += tail_count
        self.max_context = max(self.max_context, stop)
