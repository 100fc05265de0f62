"""Timed stand-ins for a pipeline's workers, under a real scheduler.

`TimedPipeline` runs on a simulated clock. `python -m support.timed_stages FLAGS` is a real server whose workers sleep.
Either way a stage starts a step once it has the plan, has ended the last step, and has heard from the stage before.
"""

import sys
import time
from collections import deque

import numpy as np
import zmq

from finback.config.layout import RankInfo
from finback.messages.child import start_worker
from finback.messages.links import Link, worker_address
from finback.messages.plans import Capacity, Plan, StepResult, ToWorker, VerifyResult, WorkerState
from finback.scheduler.core import Scheduler
from support.counter import START_UP
from support.simulation import make_config
from support.timed_traffic import BUCKETS, DECODE_BUCKETS, Card, TimedTraffic

COMMAND = (sys.executable, "-m", "support.timed_stages")
# Milliseconds: from the last stage's result to the first stage's next launch, and for a hop between stages.
ROUND_TRIP, HOP = 0.6, 0.03
HOP_PER_TOKEN = 32_768 / 50e6  # V4-Flash's streams over PCIe 5
SLEEPING_CARD = Card(scale=8)  # steps long enough that a busy host's delays do not count


def whole_model_milliseconds(card, plan):
    """Without decoder replay, the body's bucket covers both halves of the model."""
    size = plan.decode_bucket or plan.body_bucket or max(plan.group_tokens)
    position = max((tokens.start for tokens in plan.tokens), default=0)
    prompts = (not plan.decoding) * (card.launch + card.context * size * position / 2**30)
    return card.scale * (2 * np.interp(size, card.tokens, card.stage) + prompts)


def last_stage_result(plan, num_drafts, **times):
    """Two drafts of each request are accepted, if it has that many."""
    runs = proposals = None
    if num_drafts:
        verified = np.frombuffer(plan.counts, np.int32)[: len(plan.pipeline.positions) // 4] - 1
        ids, confidences = bytes(4 * len(verified) * (num_drafts + 1)), bytes(4 * len(verified) * num_drafts)
        runs = len(verified) and VerifyResult(
            verified.tobytes(), verified.clip(max=2).tobytes(), ids, {}, b"", confidences
        )
        proposals = bytes(2 * num_drafts * len(plan.pipeline.draft_caps))
    return StepResult(bytes(len(plan.kinds)), {}, [], runs or None, proposals=proposals or b"", **times)


class TimedPipeline(TimedTraffic):
    """The stages take equal shares of the card's time, each with noise of its own."""

    def __init__(self, pp_size, step_time_budget=53.0, **fields):
        super().__init__()
        graphs = {"cuda_graph_bs_prefill": BUCKETS, "cuda_graph_bs_decode": DECODE_BUCKETS}
        fields |= graphs | {"pp_size": pp_size, "step_time_budget": step_time_budget}
        self.config = make_config(128, 64, 8192, context_length=2**20, **fields)
        self.scheduler = Scheduler(self.config, Capacity(256, 40_000, 4000))
        self.spans = [[] for _ in range(pp_size)]  # of each stage's steps: when each started and ended
        self._in_flight = deque()

    def busy(self, start):
        """Each stage's share of the time since `start`."""
        spans = np.array(self.spans).clip(start, self.now)
        return (spans[..., 1] - spans[..., 0]).sum(axis=1) / (self.now - start)

    def step(self):
        (replica,) = self.scheduler.replicas
        self._launch()
        plans, spans = self._in_flight.popleft()
        self.now = spans[-1][1] + ROUND_TRIP
        for stage, (start, end) in enumerate(spans):
            for group, plan in enumerate(plans):
                num_drafts, seconds = self.config.verify_width - 1, (end - start) / 1e3
                result = last_stage_result(plan, num_drafts, seconds=seconds)
                replica.absorb(stage * len(plans) + group, result)
        self._launch()
        self.deliver()

    def _launch(self):
        while plans := self.scheduler.replicas[0].plan():
            milliseconds = max(whole_model_milliseconds(self.card, plan) for plan in plans)
            self.steps.append((plans[0], milliseconds))
            arrival, hop = self.now, 0.0
            for stage, own in enumerate(self.spans):
                # It receives after its last step. That step's send has waited for the one before it to be received.
                following = self.spans[stage + 1][-2:-1] if stage + 1 < len(self.spans) else []
                start = max([arrival, *(end for _, end in own[-1:]), *(start for start, _ in following)]) + hop
                arrival = start + milliseconds / len(self.spans) * self.random.normal(1, self.noise)
                own.append((start, arrival))
                hop = HOP + HOP_PER_TOKEN * max(plans[0].group_tokens)
            self._in_flight.append((plans, [own[-1] for own in self.spans]))


def _work():
    config, folder, rank = start_worker()
    context, stage = zmq.Context(), RankInfo.of(config, rank).pp_rank
    link = Link(context, worker_address(folder, rank), ToWorker, bind=False)
    inlet, outlet = context.socket(zmq.PULL), context.socket(zmq.PUSH)
    inlet.bind(f"ipc://{folder}/stage-{rank}")
    outlet.connect(f"ipc://{folder}/stage-{rank + config.tp_size}")
    link.send(Capacity(config.max_running_requests, num_pages=8192, num_window_pages=8192))
    spans = []
    while link.socket.poll():
        for message in link.drain():
            if not isinstance(message, Plan):
                link.send(WorkerState(message.key, {"spans": spans, "step_counts": {}} | START_UP))
                continue
            if stage > 0:
                inlet.recv()
            start = time.monotonic()
            time.sleep(whole_model_milliseconds(SLEEPING_CARD, message) / config.pp_size / 1e3)
            spans.append((start, time.monotonic()))
            if stage < config.pp_size - 1:
                outlet.send(b"")
            link.send(last_stage_result(message, 0))


def _serve():
    from finback.entrypoints import cli
    from finback.tokenizer import children

    children.MODULES["worker"] = "support.timed_stages"
    sys.exit(cli.serve(sys.argv[1:]))


if __name__ == "__main__":
    _serve() if sys.argv[1].startswith("--") else _work()
