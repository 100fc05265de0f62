"""A pipeline stage's links to its neighbours.

A model reads what it has received from static buffers, and writes what it hands on to others, so its graphs hold no
transfer. The runner receives before a step and sends after it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from finback.config import Config
from finback.config.layout import PipelineStage
from finback.models.crossing import Crossing, Row
from finback.models.model import Model
from finback.parallel.collectives import receive_from_previous, send_to_next
from finback.parallel.groups import Group, Ranks
from finback.worker.layout import Stage, StageShape, StepLayout

ALIGNMENT = 256  # bytes; kernels are compiled for aligned pointers
NOTHING = Crossing({}, {})


@dataclass(frozen=True)
class Message:
    """A buffer with a step's rows of several tensors, one tensor after another, so that they travel in one call."""

    rows: dict[str, Row]
    dtype: torch.dtype  # the model's
    buffer: Tensor  # uint8

    @classmethod
    def allocate(cls, rows: dict[str, Row], dtype: torch.dtype, max_tokens: int, device: torch.device) -> "Message":
        num_bytes = sum(_padded_bytes(row, dtype, max_tokens) for row in rows.values())
        return cls(rows, dtype, torch.zeros(num_bytes, dtype=torch.uint8, device=device))

    def packed(self, num_tokens: int) -> Tensor:
        return self.buffer[: sum(self._sizes(num_tokens))]

    def tensors(self, num_tokens: int) -> dict[str, Tensor]:
        parts = zip(self.rows.items(), self.packed(num_tokens).split(self._sizes(num_tokens)), strict=True)
        return {
            name: part.view(row.dtype or self.dtype)[: num_tokens * math.prod(row.shape)].view(num_tokens, *row.shape)
            for (name, row), part in parts
        }

    def _sizes(self, num_tokens: int) -> list[int]:
        return [_padded_bytes(row, self.dtype, num_tokens) for row in self.rows.values()]


def _padded_bytes(row: Row, dtype: torch.dtype, num_tokens: int) -> int:
    return -(-num_tokens * math.prod(row.shape) * (row.dtype or dtype).itemsize // ALIGNMENT) * ALIGNMENT


@dataclass(frozen=True)
class Cut:
    """This rank's side of the cut between two stages. A part that carries nothing has no message."""

    body: Message | None
    tail: Message | None
    replays: bool  # under decoder replay a prefill's body and tail run apart

    @classmethod
    def allocate(cls, config: Config, crossing: Crossing, device: torch.device) -> "Cut":
        dtype = torch.float32 if config.dtype == "float32" else torch.bfloat16
        max_tokens = max(config.max_step_tokens, *config.decode_buckets, *config.cuda_graph_bs_prefill, 1)
        body, tail = (Message.allocate(rows, dtype, max_tokens, device) if rows else None for rows in crossing)
        return cls(body, tail, config.enable_decoder_swa_bounded_replay)

    def tensors(self, shape: StageShape) -> dict[str, Tensor]:
        return {name: rows for each in self._messages(shape) for name, rows in each.tensors(shape.num_tokens).items()}

    def packed(self, layout: StepLayout) -> list[Tensor]:
        shapes = [stage.shape for stage in (layout.first, layout.tail) if stage is not None]
        return [message.packed(shape.num_tokens) for shape in shapes for message in self._messages(shape)]

    def _messages(self, shape: StageShape) -> list[Message]:
        runs_body = shape.stage is not Stage.TAIL
        runs_tail = shape.stage is not Stage.PREFILL or not self.replays
        return [message for message, runs in ((self.body, runs_body), (self.tail, runs_tail)) if message and runs]


@dataclass(frozen=True)
class Pipe:
    """Every rank talks to the one at its own place in the neighbouring stages, whose steps have the same shapes."""

    with_previous: Group
    with_next: Group
    inlet: Cut
    outlet: Cut
    _sending: list[tuple[Tensor, Callable[[], None]]] = field(default_factory=list)

    @classmethod
    def create(cls, config: Config, model: Model, ranks: Ranks, device: torch.device) -> "Pipe":
        stage = PipelineStage.of(config, ranks.pipeline.rank)
        incoming = NOTHING if stage.is_first else model.declare_crossing(stage.layers.start)
        outgoing = NOTHING if stage.is_last else model.declare_crossing(stage.layers.stop)
        inlet, outlet = (Cut.allocate(config, crossing, device) for crossing in (incoming, outgoing))
        return cls(ranks.with_previous, ranks.with_next, inlet, outlet)

    def receive(self, layout: StepLayout) -> None:
        """It waits its turn behind the last step. NCCL's kernel would take multiprocessors from that if it did not."""
        for packed in self.inlet.packed(layout):
            receive_from_previous(packed, self.with_previous)

    def send(self, layout: StepLayout) -> None:
        """Sends a copy, beside the next step. So a stage runs at most one step ahead of the one after it."""
        while self._sending:
            _, finish = self._sending.pop(0)
            finish()
        for copy in map(Tensor.clone, self.outlet.packed(layout)):
            self._sending.append((copy, send_to_next(copy, self.with_next)))
