"""Messages between the scheduler and a worker.

A running request has a `req_index`, its place in the worker's device tables. A step is a list of *segments*, each a
run of consecutive tokens of one request that starts at its length on the device. Request index 0, page 0 and window
page 0 are never handed out: padding reads them.

Every rank of an attention group gets that group's plan, and every group of a replica gets one for each step: with no
segments if it is idle. Only a group's lead answers plans, on each pipeline stage; before the last, with times
alone. Every rank sends `Capacity`, `Failed` and `WorkerState`.

Fields of type `bytes` are flat int32 arrays, so that planning a large batch costs no Python loop.
"""

from enum import IntEnum
from typing import Any, NamedTuple

from msgspec import Struct

from finback.config.window import Pool
from finback.messages.control import Control
from finback.messages.handover import Describe, Description, Moved, ToCourier
from finback.messages.requests import (
    Compile,
    Failed,
    Image,
    LogprobParams,
    Logprobs,
    Sampling,
    StartProfile,
    StopProfile,
)
from finback.messages.storage import Found, ToStore

FORBIDDEN_ID = -2  # stands for a sampled token if the request's grammar left none
IMAGE_MARK = -1  # stands for the id at an image's positions in `Tokens`. N-grams take it for the sequence's start
MAX_CONFIDENCE = 6  # a draft's confidence, a logit, counts as lying within plus and minus this


class SegmentKind(IntEnum):
    """What a segment is. Nothing infers this from a length."""

    CHUNK = 0  # known tokens with more to follow: nothing is sampled
    LAST_CHUNK = 1  # known tokens to their end: the next token is sampled
    DECODE = 2  # the token that the previous step sampled: the next one is sampled
    # Under speculation a DECODE segment also has drafts, and every token of it is sampled. These segments come first.


class Capacity(Struct, frozen=True, tag=True):
    """The worker is ready. Requests and pages are numbered from 1 to these counts, or to the least of any rank."""

    max_num_reqs: int
    num_pages: int
    num_window_pages: int  # 0 if the model has no window pool
    num_host_pages: int = 0  # 0 without a host tier
    num_host_window_pages: int = 0


class Admit(Struct, frozen=True, array_like=True):
    """Gives a `req_index` to a request, new or retracted."""

    req_index: int
    length: int  # the position of its first segment
    prompt_length: int
    write_from: int  # tokens below this rebuild the window only: their pages are shared (encoder replay)
    body_floor: int  # the lowest window position that the body stage sees
    tail_floor: int  # the same for the tail stage, which runs on no position below it
    sampling: Sampling
    logprob_params: LogprobParams | None
    output_ids: list[int]  # generated before a retraction; penalties count them


class Tokens(Struct, frozen=True, array_like=True):
    """The ids of a chunk, with the `ModelConfig.history` ids before it and the one after it, where those exist."""

    req_index: int
    start: int  # the position of the first id
    ids: bytes


class ImageRows(Struct, frozen=True, array_like=True):
    """A chunk's tokens from `offset` on are the vectors `start:stop` of an image's span."""

    segment: int
    offset: int
    start: int
    stop: int
    image: Image


class TowerLayers(Struct, frozen=True, array_like=True):
    """Takes an image through the tower's layers up to `stop`, ahead of its chunks. A rank has one image under way."""

    image: Image
    stop: int


class PromptLogprobsSpan(Struct, frozen=True, array_like=True):
    """Asks for the logprobs of the prompt token after each of a chunk's tokens `start:stop`."""

    segment: int
    start: int
    stop: int


class Direction(IntEnum):
    STORE = 0  # from the device to the host
    LOAD = 1


class Copy(Struct, frozen=True, array_like=True):
    """Copies whole pages of one pool, with every layer's tensors. No page is written twice."""

    number: int  # one more than the copy before it, from 1
    pool: Pool
    direction: Direction
    device_pages: bytes
    host_pages: bytes


class Copies(Struct, frozen=True, array_like=True):
    """A plan's copies run after all earlier copies and steps, in order, and beside this step and later ones."""

    copies: list[Copy]
    wait_for: int  # this step starts only once the copy of this number is done; 0 for none


class RunCopies(Struct, frozen=True, tag=True):
    """Copies that cannot wait for a plan. They are launched at once, and so are all earlier ones."""

    copies: list[Copy]


class Calibration(NamedTuple):
    """The logit of a draft's acceptance is `slope * confidence + intercept + trend * (the drafts before it)`."""

    slope: float = 1.0
    intercept: float = 0.0
    trend: float = 0.0


class PipelineInputs(Struct, frozen=True, array_like=True):
    """What only the last pipeline stage would know of each DECODE segment, and what its drafter does after the step."""

    positions: bytes  # of its newest token
    token_ids: bytes  # that token
    proposals: bytes  # [2G]: its drafts, then the bits of their confidences
    verify_depth: int  # the most drafts that were made for any
    draft_caps: bytes  # for each segment that samples, how many positions from its end have pages; empty for no draft


class Plan(Struct, frozen=True, tag=True, kw_only=True, omit_defaults=True):
    """One step. It carries the changes to the device tables, and the segments to run once they are applied."""

    admits: list[Admit] = []
    tokens: list[Tokens] = []
    pages: bytes = b""  # (request index, index in the sequence, page) triples
    window_pages: bytes = b""  # likewise

    req_indices: bytes = b""
    kinds: bytes = b""
    counts: bytes = b""  # tokens of each segment; for one with drafts, the most that it may run
    tail_counts: bytes = b""  # how many of them, from the end, also run the tail stage; all, without decoder replay
    prompt_logprobs: list[PromptLogprobsSpan] = []
    max_context: int = 1  # an upper bound on every segment's end position; 1 or more
    num_cut_drafts: int = 0  # how many of the drafts within `counts` are not run; the device drops the least likely
    copies: Copies | None = None
    images: tuple[ImageRows, ...] = ()
    pipeline: PipelineInputs | None = None
    tower_layers: tuple[TowerLayers, ...] = ()  # they run before `images` are looked up

    # The rest is the same for all the attention groups of a replica. The tuples have an entry for each group.
    group_tokens: tuple[int, ...] = ()  # the sum of its `counts`, less its cut drafts
    group_tail_tokens: tuple[int, ...] = ()  # likewise of `tail_counts`; if all are 0, the tail stage is skipped
    group_drafts: tuple[int, ...] = ()  # its DECODE segments, or in a pipeline all that sample, if the drafter runs
    decoding: bool = False  # every segment of every group is DECODE

    # The padded token counts to replay a graph at, or 0 to run that stage eagerly.
    decode_bucket: int = 0  # only if `decoding`; covers both stages
    body_bucket: int = 0  # covers both stages unless decoder replay is on
    tail_bucket: int = 0
    draft_bucket: int = 0  # in requests

    draft_depth: int = 0  # the tokens to draft for each DECODE segment; with 0 the drafter only keeps its cache
    calibration: Calibration = Calibration()  # by which the drafts to cut are chosen

    @property
    def verify_depth(self) -> int:
        """The depth of the drafts that the step verifies. In a pipeline, earlier steps have made them."""
        return self.draft_depth if self.pipeline is None else self.pipeline.verify_depth


class VerifyResult(Struct, frozen=True, array_like=True):
    """What verification kept. Each array has a row for each DECODE segment; G is the number of drafts."""

    num_verified: bytes  # the drafts that were run
    num_accepted: bytes
    token_ids: bytes  # [G + 1]: the accepted drafts and one more token, which is -1 if its logits were not finite
    output_logprobs: dict[int, list[Logprobs]]  # of those tokens, by segment, for requests with a `LogprobParams`
    drafts: bytes  # [the plan's `verify_depth`]
    confidences: bytes  # float32 logits, likewise; empty if the drafter has no confidence head


class StepResult(Struct, frozen=True, tag=True):
    """Answers each `Plan`, in order."""

    token_ids: bytes  # one for each segment; meaningless for a CHUNK, and -1 if the logits were not finite
    output_logprobs: dict[int, Logprobs]  # by segment, for the sampling segments of requests with a `LogprobParams`
    prompt_logprobs: list[list[Logprobs]]  # for each of the plan's `prompt_logprobs`
    runs: VerifyResult | None = None  # under speculation, the result of any DECODE segments
    num_copies_done: int = 0  # on the lead, since start-up; only if the plan had `copies`
    seconds: float = 0.0  # on the device, from the step's first work to its last; 0 if it was not timed
    draft_seconds: float = 0.0  # the drafter's part of that
    proposals: bytes = b""  # in a pipeline, as in `PipelineInputs`, for each segment that the drafter ran after


class GetWorkerState(Struct, frozen=True, tag=True):
    key: int


class WorkerState(Struct, frozen=True, tag=True):
    """A rank's answer to `GetWorkerState`, `StartProfile`, `StopProfile` or `Control`."""

    key: int
    value: dict[str, Any]


class Compiled(Struct, frozen=True, tag=True):
    """A lead's answer to `Compile`."""

    key: int
    problem: str


ToWorker = (
    Plan | RunCopies | GetWorkerState | Compile | StartProfile | StopProfile | Control | Describe | ToCourier | ToStore
)
FromWorker = Capacity | Failed | StepResult | WorkerState | Compiled | Description | Moved | Found
