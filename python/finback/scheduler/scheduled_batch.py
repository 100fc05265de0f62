"""Collects one attention group's segments and table changes for a step."""

import struct
from array import array
from typing import NamedTuple

import msgspec
import numpy as np

from finback.config import Config
from finback.messages.plans import IMAGE_MARK, Admit, ImageRows, PromptLogprobsSpan, SegmentKind, Tokens, TowerLayers
from finback.scheduler.kv_cache import RunningRequest, pack_triple

_int32 = struct.Struct("i").pack
_DECODE, _ONE = _int32(SegmentKind.DECODE), _int32(1)


class Chunk(NamedTuple):
    running: RunningRequest
    num_tokens: int
    kind: SegmentKind


class ScheduledBatch(msgspec.Struct):
    """A step's segments, by column as in a `Plan`: those that decode, then chunks."""

    config: Config
    req_indices: bytes
    kinds: bytes
    counts: bytes
    tail_counts: bytes
    max_context: int
    num_decodes: int
    num_decode_tokens: int
    num_tokens: int
    num_tail_tokens: int
    draft_depth: int = 0
    num_cut_drafts: int = 0
    prompt_context: int = 0  # the sum of the positions of its chunks' tokens
    chunks: list[Chunk] = []
    tokens: list[Tokens] = []  # one for each chunk
    admits: list[Admit] = []
    prompt_logprobs: list[PromptLogprobsSpan] = []
    images: tuple[ImageRows, ...] = ()
    tower_layers: tuple[TowerLayers, ...] = ()
    tower_work: float = 0.0  # for both, in images of the largest size
    pages: bytearray = bytearray()
    window_pages: bytearray = bytearray()

    def add_drafts(self, depth: int, caps: bytes, num_tokens: int, num_cut: int) -> None:
        """Widens the decode segments to at most `caps` tokens, of which `num_tokens` run. It comes before any chunk."""
        self.draft_depth, self.num_cut_drafts = depth, num_cut
        self.counts = self.tail_counts = caps
        self.num_decode_tokens = self.num_tokens = self.num_tail_tokens = num_tokens

    def add_admit(self, running: RunningRequest) -> None:
        """Also sends the pages that the request has so far."""
        triples = np.empty((len(running.pages), 3), np.int32)
        triples[:, 0], triples[:, 1], triples[:, 2] = running.req_index, np.arange(len(triples)), running.pages
        self.pages += triples.data
        for index, page in enumerate(running.window_pages, running.window_start):
            self.window_pages += pack_triple(running.req_index, index, page)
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
        first = max(0, start - self.config.model.history)
        segment, ids = self.num_decodes + len(self.chunks), request.tokens[first : stop + 1]
        for image in request.images:
            if marked := range(max(first, image.start), min(stop + 1, image.stop)):
                ids[marked.start - first : marked.stop - first] = array("i", [IMAGE_MARK]) * len(marked)
            if run := range(max(start, image.start), min(stop, image.stop)):
                rows = ImageRows(segment, run.start - start, run.start - image.start, run.stop - image.start, image)
                self.images += (rows,)
        self.tokens.append(Tokens(running.req_index, first, ids.tobytes()))
        span = range(max(start, request.logprobs_due.start), min(stop, request.logprobs_due.stop))
        if span:
            self.prompt_logprobs.append(PromptLogprobsSpan(segment, span.start - start, span.stop - start))
        tail_count = max(0, stop - max(start, request.floor))
        self.chunks.append(Chunk(running, stop - start, kind))
        self.req_indices += _int32(running.req_index)
        self.kinds += _int32(kind)
        self.counts += _int32(stop - start)
        self.tail_counts += _int32(tail_count)
        self.num_tokens += stop - start
        self.num_tail_tokens += tail_count
        self.prompt_context += (stop - start) * (start + stop) // 2
        self.max_context = max(self.max_context, stop)


def decode_batch(config: Config, req_indices: bytes, max_context: int) -> ScheduledBatch:
    """One token of each of these requests."""
    count = len(req_indices) // 4
    ones = _ONE * count
    return ScheduledBatch(config, req_indices, _DECODE * count, ones, ones, max_context, count, count, count, count)
