"""The step object: everything a forward pass knows about its tokens."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor

from finback.models.choice_log import ChoiceLog
from finback.parallel.geometry import DpGeometry
from finback_kernels.indexer.entries import OWN_TOP_K


class Host(Protocol):
    """A step's host side, whose values a graph would freeze."""

    @property
    def max_context(self) -> int:
        """An upper bound on `position + 1` over the tokens. Reading it inside a breakable graph's segment raises."""

    def eagerly(self, function: Callable[..., None], *args: Any) -> None:
        """Calls `function(max_context, *args)`. A breakable graph breaks here and calls it again at each replay.

        The function returns nothing: it writes into tensors among `args`, which may be nested in tuples.
        """

    def between_segments(self, function: Callable[..., None], *args: Any) -> None:
        """Calls `function(*args)`, which may wait for the device. A graph of any stage breaks here, as above."""


@dataclass(frozen=True)
class EagerHost:
    """The host side of an eager step."""

    max_context: int

    def eagerly(self, function: Callable[..., None], *args: Any) -> None:
        function(self.max_context, *args)

    def between_segments(self, function: Callable[..., None], *args: Any) -> None:
        function(*args)


@dataclass(frozen=True)
class StepImages:
    """The positions of a step that belong to images. Their ids are all the model's `image_token_id`."""

    marks: Tensor  # [T, 1] bool
    vectors: Tensor  # [T, D], which take the place of the marked tokens' embeddings; only the body may read them


@dataclass(frozen=True)
class Step:
    """T tokens: prefill, decode, verification, drafts and the replay tail alike. Tensors are int32 and contiguous.

    The tokens of a request are adjacent and in order. Padding comes last, with request index 0, id 0, position 0,
    floor 0 and slots of -1. A slot is `page * page_size + position % page_size`.
    """

    token_ids: Tensor  # [T]
    history: Tensor  # [T, ModelConfig.history] the ids 1, 2, ... positions back; -1 before the first and in images
    positions: Tensor  # [T]
    req_indices: Tensor  # [T] each token's request, which indexes the page tables
    floors: Tensor  # [T] the lowest window position that the token may see
    slots: Tensor  # [T] where the token writes in the main pool; -1 for nowhere
    window_slots: Tensor  # [T] the same in the window pool
    num_live: Tensor  # [1] the tokens that are not padding
    segment_starts: Tensor  # [S + 1] each request's first token; unused segments are empty
    page_table: Tensor  # [requests, pages]
    window_table: Tensor  # [requests, pages]; valid only where a request's window reaches
    page_size: int
    decoding: bool  # no segment is a chunk. Without speculation each is then one token: token t is segment t
    host: Host
    dp: DpGeometry = field(default_factory=DpGeometry)  # of this stage, so the tail has its own
    top_k_provider: str = OWN_TOP_K
    images: StepImages | None = None  # None in a decode step, and for a model without a tower
    choices: ChoiceLog | None = None  # if the server records them for trainers
    # In a pipeline, the tensors [T, ...] of `Model.declare_crossing`: from the stage before, and for the next to fill.
    received: dict[str, Tensor] = field(default_factory=dict)
    outgoing: dict[str, Tensor] = field(default_factory=dict)

    def hand_on(self, **tensors: Tensor | None) -> None:
        """Gives the next pipeline stage those of these tensors that it needs."""
        for name, tensor in tensors.items():
            if name in self.outgoing:
                assert tensor is not None, f"the next stage needs {name}"
                self.outgoing[name].copy_(tensor)
