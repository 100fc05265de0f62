"""The int32 tables that steps are built from. They share one buffer, so a plan's changes are one copy and a scatter."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from finback.config import Config
from finback.config.window import pages_for
from finback.messages.plans import Capacity, PipelineInputs, Plan
from finback.worker.layout import Stage, StageLayout, StepLayout, int32s
from finback.worker.sampler import upload
from finback.worker.sizing import context_limit
from finback_kernels.step.segments import RequestTables
from finback_kernels.step.speculation import Drafters

ALIGNMENT = 32  # elements; kernels are compiled for aligned pointers


class Segments(NamedTuple):
    req_indices: Tensor
    starts: Tensor

    def leading(self, count: int) -> "Segments":
        return Segments(self.req_indices[:count], self.starts[: count + 1])


class _Write(NamedTuple):
    table: Tensor
    offsets: np.ndarray  # into the flattened table
    values: np.ndarray


class Tables:
    """As made, and after `clear`, they describe a step of nothing but padding."""

    def __init__(self, config: Config, capacity: Capacity, device: torch.device) -> None:
        num_indices = capacity.max_num_reqs + 1
        num_segments = max([capacity.max_num_reqs, *config.cuda_graph_bs_decode])
        # One spare page, for the step that a request may run after its last.
        pages = (num_indices, pages_for(context_limit(config, capacity), config.page_size) + 1)
        longest_segment = max(min(config.chunked_prefill_size, context_limit(config, capacity)), config.verify_width)
        shapes = {
            **dict.fromkeys(("lengths", "write_from", "body_floors", "final_floors", "anchors"), (num_indices,)),
            "token_ring": (num_indices, 1 << (longest_segment + config.model.history).bit_length()),
            "pages": pages,
            **({"window_pages": pages} if config.model.window else {}),
            **dict.fromkeys(("first_reqs", "tail_reqs", "sampling_reqs", "draft_reqs", "caps"), (num_segments,)),
            **dict.fromkeys(("first_starts", "tail_starts", "sampling_starts"), (num_segments + 1,)),
            "decoded_reqs": (num_segments,),
            "num_drafters": (1,),
            "sampling_sources": (num_segments * config.verify_width,),
            "tail_sources": (max([config.max_step_tokens, *config.cuda_graph_bs_tail]),),
        }
        self.buffer, views = _carve(shapes, device)
        window_pages = views.get("window_pages", views["pages"])
        self.requests = RequestTables(
            views["lengths"], views["write_from"], views["token_ring"], views["pages"], window_pages
        )
        self.body_floors, self.final_floors = views["body_floors"], views["final_floors"]
        self.first = Segments(views["first_reqs"], views["first_starts"])
        # What the decode stage samples itself: all of `first`, or nothing if sampling has to wait for masks.
        self.decoded = Segments(views["decoded_reqs"], views["first_starts"])
        self.tail = Segments(views["tail_reqs"], views["tail_starts"])
        self.tail_sources = views["tail_sources"]
        self.sampling = Segments(views["sampling_reqs"], views["sampling_starts"])  # over `sampling_sources`
        self.sampling_sources = views["sampling_sources"]
        self.anchors = views["anchors"]
        self.drafters = Drafters(views["draft_reqs"], views["caps"], views["num_drafters"])
        self._last_upload = b""

    def apply(self, plan: Plan, layout: StepLayout, *, constrained: bool = False) -> None:
        """Queues the plan's changes behind the steps in flight."""
        writes = [*self._admissions(plan), *self._tokens(plan), *self._pages(plan), *self._step(layout, constrained)]
        if plan.pipeline is not None and plan.pipeline.positions:
            writes += self._newest_tokens(plan.pipeline, layout)
        cells = np.concatenate([np.int64(write.table.storage_offset()) + write.offsets for write in writes])
        values = np.concatenate([write.values for write in writes], dtype=np.int32)
        packed = np.concatenate([cells.view(np.int32), values])
        # Most decode steps change nothing, and then their graphs run back to back.
        if not plan.admits and packed.tobytes() == self._last_upload:
            return
        self._last_upload = packed.tobytes()
        staged = upload(packed, self.buffer.device)
        self.buffer.scatter_(0, staged[: 2 * len(cells)].view(torch.int64), staged[2 * len(cells) :])

    def clear(self) -> None:
        self.buffer.zero_()
        self._last_upload = b""

    def _admissions(self, plan: Plan) -> Iterator[_Write]:
        if not plan.admits:
            return
        fields = [
            (a.req_index, a.length, a.write_from, a.body_floor, max(a.body_floor, a.tail_floor)) for a in plan.admits
        ]
        req_indices, *columns = np.array(fields).T
        tables = (self.requests.lengths, self.requests.write_from, self.body_floors, self.final_floors)
        for table, values in zip(tables, columns, strict=True):
            yield _Write(table, req_indices, values)
        yield _Write(self.anchors, req_indices, np.array([a.prompt_length + len(a.output_ids) for a in plan.admits]))

    def _tokens(self, plan: Plan) -> Iterator[_Write]:
        ring = self.requests.token_ring
        width = ring.shape[1]
        for tokens in plan.tokens:
            ids = int32s(tokens.ids)
            assert len(ids) <= width, f"{len(ids)} ids overrun a ring of {width}"
            yield _Write(ring, tokens.req_index * width + np.arange(tokens.start, tokens.start + len(ids)) % width, ids)

    def _newest_tokens(self, inputs: PipelineInputs, layout: StepLayout) -> Iterator[_Write]:
        """What the last pipeline stage has drawn, accepted and drafted since each request's last step."""
        ring, positions = self.requests.token_ring, int32s(inputs.positions)
        req_indices = layout.req_indices[: len(positions)].astype(np.int64)
        width = ring.shape[1]
        drafts, _ = np.hsplit(int32s(inputs.proposals).reshape(len(positions), -1), 2)
        ids = np.column_stack([int32s(inputs.token_ids), drafts]).clip(min=0)  # a failed draw is negative
        columns = (positions[:, None] + np.arange(ids.shape[1])) % width
        yield _Write(ring, (req_indices[:, None] * width + columns).ravel(), ids.ravel())
        yield _Write(self.requests.lengths, req_indices, positions)

    def _pages(self, plan: Plan) -> Iterator[_Write]:
        for table, triples in ((self.requests.pages, plan.pages), (self.requests.window_pages, plan.window_pages)):
            if triples:
                req_indices, indices, pages = int32s(triples).reshape(-1, 3).T.astype(np.int64)
                assert indices.max() < table.shape[1], f"page index {indices.max()} lies past the context limit"
                yield _Write(table, req_indices * table.shape[1] + indices, pages)

    def _step(self, layout: StepLayout, constrained: bool) -> Iterator[_Write]:
        yield from _stage(self.first, layout.first)
        if layout.tail is not None:
            yield from _stage(self.tail, layout.tail)
            yield _leading(self.tail_sources, layout.tail_sources)
        if layout.first.shape.stage is Stage.DECODE:
            yield _leading(
                self.decoded.req_indices,
                np.zeros_like(layout.first.req_indices) if constrained else layout.first.req_indices,
            )
        else:
            yield _leading(self.sampling.req_indices, layout.req_indices[layout.sampling_segments])
            yield _leading(self.sampling.starts, np.concatenate([[0], layout.sampled_counts.cumsum()]))
            yield _leading(self.sampling_sources, layout.sampling_sources)
        if layout.draft is not None:
            yield _leading(self.drafters.req_indices, layout.draft.req_indices)
            yield _leading(self.drafters.caps, layout.draft_caps)
            yield _leading(self.drafters.num_live, layout.draft.starts[-1:])


def _stage(segments: Segments, layout: StageLayout) -> Iterator[_Write]:
    yield _leading(segments.req_indices, layout.req_indices)
    yield _leading(segments.starts, layout.starts)


def _leading(table: Tensor, values: np.ndarray) -> _Write:
    assert len(values) <= table.shape[0], f"{len(values)} values overrun a table of {table.shape[0]}"
    return _Write(table, np.arange(len(values)), values)


def _carve(shapes: dict[str, tuple[int, ...]], device: torch.device) -> tuple[Tensor, dict[str, Tensor]]:
    sizes = [-(-math.prod(shape) // ALIGNMENT) * ALIGNMENT for shape in shapes.values()]
    buffer = torch.zeros(sum(sizes), dtype=torch.int32, device=device)
    parts = zip(shapes.items(), buffer.split(sizes), strict=True)
    return buffer, {name: part[: math.prod(shape)].view(shape) for (name, shape), part in parts}
