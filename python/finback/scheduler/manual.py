"""A batch whose caller chooses each step's segments: for warm-up, the checks at start-up, and tests.

Only that choice is the caller's. Pages, segments, tail counts and buckets come from the code that plans served steps.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from msgspec.structs import replace

from finback.config import Config
from finback.messages.plans import Capacity, PipelineInputs, Plan, SegmentKind
from finback.messages.requests import Generate, Image, LogprobParams, Sampling, pack_ids
from finback.scheduler.draft_policy import DraftChoice
from finback.scheduler.kv_cache import KVCacheManager, RunningRequest
from finback.scheduler.micro_batches import for_pipeline
from finback.scheduler.replica import make_plans
from finback.scheduler.request import Request
from finback.scheduler.scheduled_batch import ScheduledBatch, decode_batch

GREEDY = Sampling(temperature=0.0)


@dataclass
class ManualRequest:
    running: RunningRequest
    length: int = 0  # once the planned steps have run, if every draft is accepted
    num_unsettled: int = 0  # how much of that is drafts

    @property
    def num_unplanned_tokens(self) -> int:
        """What is left of its prompt."""
        return max(0, len(self.running.request.tokens) - self.length)


Segment = tuple[ManualRequest, int]  # a request and its tokens in a step: a chunk's, or 1 and any drafts


class ManualBatch:
    """It needs no results, so it can plan any number of steps ahead, and has no prefix cache and no retraction.

    With `from_top` it hands out the highest indices first, whose offsets are the likeliest to overflow.
    """

    def __init__(self, config: Config, capacity: Capacity, *, from_top: bool = True) -> None:
        self._config = config
        self._kv_cache = KVCacheManager(replace(config, disable_radix_cache=True), capacity)
        self._free_req_indices = sorted(range(1, capacity.max_num_reqs + 1), reverse=not from_top)
        main, window = self._kv_cache.main, self._kv_cache.window
        main.free(array("i", sorted(main.allocate(main.size), reverse=not from_top)))
        for page in sorted((window.allocate() for _ in range(window.size)), reverse=not from_top):
            window.free(page)

    def add(
        self,
        prompt: Sequence[int],
        logprob_params: LogprobParams | None = None,
        sampling: Sampling = GREEDY,
        *,
        exact: bool = False,
        images: tuple[Image, ...] = (),
    ) -> ManualRequest:
        """With `exact`, all of the prompt runs the late layers even under decoder replay."""
        request = Request(Generate(0, pack_ids(prompt), sampling, logprob_params, images=images), self._config)
        if exact:
            request.floor = 0
        return ManualRequest(self._kv_cache.admit(request, self._free_req_indices.pop(), self._kv_cache.match(request)))

    def release(self, request: ManualRequest) -> None:
        self._kv_cache.release(request.running)
        self._free_req_indices.append(request.running.req_index)

    def settle(self, request: ManualRequest, num_drafts: int, num_accepted: int) -> None:
        """Takes the outcome of a segment with drafts."""
        request.length -= num_drafts - num_accepted
        request.num_unsettled -= num_drafts

    def plan(
        self, segments: Sequence[Segment], *, bucketed: bool = True, num_cut_drafts: int = 0, depth: int | None = None
    ) -> Plan:
        """The next step, if every attention group runs the same one. Unless `bucketed`, it uses no graph.

        The drafter makes all its drafts, unless `depth` says fewer. A pipeline's plans would need results to bring
        the decode segments' tokens, so they bring zeros.
        """
        config = self._config
        drafting = DraftChoice(config.verify_width - 1 if depth is None else depth)
        if not bucketed:
            config = replace(config, cuda_graph_bs_decode=(), cuda_graph_bs_prefill=(), cuda_graph_bs_tail=())
        if config.pp_size > 1:
            return self._plan_for_pipeline(config, segments, drafting)
        return make_plans(config, [self.schedule(segments, num_cut_drafts)] * config.attn_dp_size, drafting)[0]

    def schedule(self, segments: Sequence[Segment], num_cut_drafts: int = 0) -> ScheduledBatch:
        """This group's part of the next step. Decoding requests come first."""
        decodes = list(takewhile(lambda segment: not segment[0].num_unplanned_tokens, segments))
        req_indices = array("i", (request.running.req_index for request, _ in decodes)).tobytes()
        max_context = max((request.length + count for request, count in decodes), default=1)
        scheduled = decode_batch(self._config, req_indices, max_context)
        if self._config.speculation:
            caps = array("i", (count for _, count in decodes))
            depth = self._config.verify_width - 1
            scheduled.add_drafts(depth, caps.tobytes(), sum(caps) - num_cut_drafts, num_cut_drafts)
        for request, _ in segments:  # steps run in order, so this one may reuse window pages that those before it read
            self._kv_cache.confirm(request.running, request.length - request.num_unsettled)
        for request, count in decodes:
            assert count <= self._config.verify_width, f"a decoding request cannot run {count} tokens"
            self._advance(scheduled, request, count)
            request.num_unsettled += count - 1
        for request, count in segments[len(decodes) :]:
            assert count <= request.num_unplanned_tokens, "a chunk overruns its prompt, or a decode comes after one"
            start = request.length
            kind = SegmentKind.LAST_CHUNK if count == request.num_unplanned_tokens else SegmentKind.CHUNK
            if not start:
                scheduled.add_admit(request.running)
            self._advance(scheduled, request, count)
            scheduled.add_chunk(request.running, start, request.length, kind)
        return scheduled

    def _plan_for_pipeline(self, config: Config, segments: Sequence[Segment], drafting: DraftChoice) -> Plan:
        """Its draft has what is left of each request's last page."""
        positions = array("i", (request.length for request, _ in segments if not request.num_unplanned_tokens))
        scheduled, num_drafts = self.schedule(segments), config.verify_width - 1
        ends = [request.length for request, _ in segments if num_drafts and not request.num_unplanned_tokens]
        caps = array("i", (min(num_drafts + 1, -end % config.page_size, config.context_length - end) for end in ends))
        zeros = bytes(4 * len(positions))
        inputs = PipelineInputs(positions.tobytes(), zeros, zeros * 2 * num_drafts, num_drafts, caps.tobytes())
        plans = make_plans(config, [scheduled] * config.attn_dp_size, drafting)
        return for_pipeline(config, plans, [inputs] * config.attn_dp_size)[0]

    def _advance(self, scheduled: ScheduledBatch, request: ManualRequest, count: int) -> None:
        request.length += count
        self._kv_cache.extend(request.running, request.length, request.length, scheduled)
