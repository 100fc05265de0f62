"""A real scheduler under closed-loop traffic, on a simulated clock and a modelled card."""

from array import array
from collections import Counter, deque
from dataclasses import dataclass, field

import numpy as np

from finback.messages.plans import Capacity, SegmentKind, StepResult
from finback.messages.requests import Decoded, Generate, Sampling
from finback.scheduler.core import Scheduler
from support.simulation import make_config

# The defaults on a GPU.
BUCKETS = (16, 32, 64, 128, 192, 256, 384, 512, 640, 768, 896, 1024, 1280, 1536, 1792, 2048)
BUCKETS += (2560, 3072, 3584, 4096, 5120, 6144, 7168, 8192)
TAIL_BUCKETS = (8, 16, 32, 64, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048)
DECODE_BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 80, 96, 112, 128, 160, 192, 224, 256)


@dataclass(frozen=True)
class Card:
    """Milliseconds. By default, about those of the V4.1 slice on an H100."""

    tokens: tuple = (1, 8, 64, 256, 512, 1024, 8192)
    stage: tuple = (2.5, 5.7, 8.4, 12.5, 14.0, 24.0, 171.0)  # either stage's, at those tokens
    launch: float = 0.7  # more for a step with prompts
    context: float = 12.0  # more for 8,192 tokens after 131,072
    scale: float = 1.0
    tower: float = 40.0  # for an image of the largest size

    def milliseconds(self, plan, position):
        body = plan.decode_bucket or plan.body_bucket
        tail = plan.decode_bucket or plan.tail_bucket or max(plan.group_tail_tokens)  # eager above its buckets
        stages = sum(np.interp(size, self.tokens, self.stage) for size in (body, tail) if size)
        return self.scale * (stages + (not plan.decoding) * (self.launch + self.context * body * position / 2**30))

    def draft_milliseconds(self, num_requests, depth):
        return self.scale * depth * (0.25 + 0.007 * num_requests)


@dataclass
class Stream:
    sent: float
    times: list = field(default_factory=list)  # of its tokens
    then: object = None  # called at its end


class TimedTraffic:
    def __init__(self, card=Card(), step_time_budget=55.0, num_groups=1, noise=0.02, speculation=None, vision=None):
        graphs = {"cuda_graph_bs_prefill": BUCKETS, "cuda_graph_bs_tail": TAIL_BUCKETS}
        graphs |= {"cuda_graph_bs_decode": DECODE_BUCKETS, "tp_size": num_groups, "attn_dp_size": num_groups}
        graphs |= {"speculation": speculation, "vision": vision}
        config = make_config(128, 64, 8192, True, context_length=2**20, step_time_budget=step_time_budget, **graphs)
        self.scheduler = Scheduler(config, Capacity(256, 40_000, 4000))
        self.card, self.noise, self.now = card, noise, 0.0
        self.streams, self.steps = [], []  # a step is its first group's plan, and its milliseconds
        self.random = np.random.default_rng(0)
        self._in_flight = deque()
        self.vision, self.tower_layers = vision, Counter()  # that each group has run, by image

    def submit(self, input_len, output_len, then=None, images=()):
        ids = array("i", [len(self.streams)]) * input_len
        sampling = Sampling(max_new_tokens=output_len)
        self.scheduler.submit(Generate(len(self.streams), ids.tobytes(), sampling, images=images))
        self.streams.append(Stream(self.now, then=then))
        return self.streams[-1]

    def client(self, input_len=2048, output_len=256):
        self.submit(input_len, output_len, lambda: self.client(input_len, output_len))

    def step(self, stall=0.0):
        (replica,) = self.scheduler.replicas
        while plans := replica.plan():
            self._in_flight.append(plans)
        plans = self._in_flight.popleft()
        position = max((tokens.start for plan in plans for tokens in plan.tokens), default=0)
        draft = self.card.draft_milliseconds(max(plans[0].group_drafts, default=0), plans[0].draft_depth)
        milliseconds = stall + draft + self.card.milliseconds(plans[0], position) * self.random.normal(1, self.noise)
        milliseconds += max(self.run_tower(group, plan) for group, plan in enumerate(plans))
        self.now += milliseconds
        self.steps.append((plans[0], milliseconds))
        for group, plan in enumerate(plans):
            times = {"seconds": milliseconds / 1e3, "draft_seconds": draft / 1e3}
            replica.absorb(group, StepResult(bytes(len(plan.kinds)), {}, [], self.verify(plan), **times))
        while plans := replica.plan():  # the next is planned before any client has heard
            self._in_flight.append(plans)
        self.deliver()

    def deliver(self):
        for item in self.scheduler.take_outputs().items:
            if isinstance(item, Decoded):
                keys, _, run_lengths = item.columns()
                counts = zip(keys, run_lengths or [1] * len(keys), strict=True)
            else:
                counts = [(item.key, len(item.token_ids))]
            for key, count in counts:
                self.streams[key].times += [self.now] * count
            if not isinstance(item, Decoded) and item.finish and self.streams[item.key].then:
                self.streams[item.key].then()

    def run_tower(self, group, plan):
        """Its milliseconds, if every image is of the largest size."""
        if self.vision is None:
            return 0.0
        depth, before = self.vision.num_hidden_layers, self.tower_layers.total()
        wanted = [(each.image, each.stop) for each in plan.tower_layers] + [(each.image, depth) for each in plan.images]
        self.tower_layers |= Counter({(group, image.digest): stop for image, stop in wanted})
        return self.card.tower * (self.tower_layers.total() - before) / depth

    def verify(self, plan):
        """A test with a drafter gives the step's runs."""

    def run_until(self, is_reached):
        while not is_reached():
            self.step()

    def gaps(self, start):
        """The milliseconds before each later token since that time."""
        times = [np.array(stream.times) for stream in self.streams if len(stream.times) > 1]
        return np.concatenate([np.diff(each)[each[1:] > start] for each in times])

    def steady(self, num_clients):
        """As `traffic-N` of the benchmark. Returns the output tokens a second, and the gaps."""
        before = len(self.streams)
        for phase in self.random.integers(1, 257, num_clients).tolist():
            self.submit(128, phase, self.client)
        self.run_until(lambda: len(self.streams) > before + num_clients * 1.25)
        start, first = self.now, len(self.streams)
        self.run_until(lambda: len(self.streams) >= first + num_clients)
        gaps = self.gaps(start)
        return (len(gaps) + num_clients) / (self.now - start) * 1e3, gaps

    def beside(self, length, num_streams):
        """As `beside-T`. Returns the prompt's milliseconds, and the gaps meanwhile."""
        streams = [self.submit(1024, 100_000) for _ in range(num_streams)]
        self.run_until(lambda: all(stream.times for stream in streams))
        start, prompt = self.now, self.submit(length, 1)
        self.run_until(lambda: prompt.times)
        return self.now - start, self.gaps(start) if num_streams else np.empty(0)


def prompt_tokens(plan):
    counts, kinds = np.frombuffer(plan.counts, np.int32), np.frombuffer(plan.kinds, np.int32)
    return int(counts[kinds != SegmentKind.DECODE].sum())
