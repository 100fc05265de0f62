"""Drives a worker in this process with hand-made plans, for tests and profiling.

driver = Driver(resolve_config(model_path=..., load_format="dummy", device="cuda"))
requests = [driver.start(driver.random_ids(1024)) for _ in range(64)]
driver.prefill(requests)
driver.decode(requests, 20)  # launches all 20 steps, then reads their results
"""

from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from msgspec.structs import replace

from finback.config import resolve_config
from finback.messages.plans import SegmentKind, Tokens
from finback.scheduler.manual import ManualBatch
from finback.worker.layout import int32s
from finback.worker.worker import Worker

TINY = Path(__file__).parents[1] / "data" / "v41-tiny"


def tiny_config(device="cpu", **flags):
    """The V4.1 oracle with small pools, eager unless `flags` name buckets."""
    defaults = {
        "model_path": str(TINY / "model"),
        "dtype": "float32" if device == "cpu" else "bfloat16",
        "page_size": 16,
        "max_total_tokens": 2048,
        "max_running_requests": 4,
        "chunked_prefill_size": 256,
        "log_level": "warning",
        "cuda_graph_backend_decode": "full" if "cuda_graph_bs_decode" in flags else "disabled",
        "cuda_graph_backend_prefill": "breakable" if "cuda_graph_bs_prefill" in flags else "disabled",
    }
    return resolve_config(device=device, **{**defaults, **flags})


class Run(NamedTuple):
    anchor: int  # the index in the output of the token before the drafts
    num_verified: int
    num_accepted: int
    drafts: list[int]
    confidences: list[float]


class Sequence:
    """A request and what has come back for it. Appending to `ids` forces the tokens that decode steps run."""

    def __init__(self, request):
        self.request, self.running = request, request.running
        self.ids = request.running.request.tokens.tolist()
        self.token_ids, self.output_logprobs, self.prompt_logprobs = [], [], []
        self.runs = []  # one for each verification

    def forced_token(self):
        """What overwrites the device's own sample before the next step, if anything."""
        position = self.request.length
        if self.request.num_unplanned_tokens or position >= len(self.ids):
            return None
        return Tokens(self.running.req_index, position, np.int32(self.ids[position]).tobytes())

    @property
    def logprobs(self):
        return [entry.logprob for entry in self.output_logprobs]


class Driver:
    """With `bucketed` off, steps run eagerly at their own size whatever graphs exist."""

    def __init__(self, config, model=None, *, worker=None):
        self.config = config
        self.worker = worker or Worker(config, model)
        self.runner = self.worker.runner
        self.batch = ManualBatch(config, self.worker.capacity)
        self.bucketed = True
        self._random = np.random.default_rng(1)
        self._in_flight = []

    def reset(self, **options):
        self.runner.reset()
        self.batch = ManualBatch(self.config, self.worker.capacity, **options)

    def random_ids(self, count):
        return self._random.integers(self.config.model.vocab_size, size=count).tolist()

    def start(self, prompt, logprob_params=None, **options):
        return Sequence(self.batch.add(prompt, logprob_params, **options))

    def finish(self, *sequences):
        for sequence in sequences:
            self.batch.release(sequence.request)

    def launch(self, *segments, num_cut_drafts=0, depth=None):
        """Queues one step of (sequence, token count) pairs without waiting."""
        requests = [(sequence.request, count) for sequence, count in segments]
        forced = [tokens for sequence, _ in segments if (tokens := sequence.forced_token())]
        plan = self.batch.plan(requests, bucketed=self.bucketed, num_cut_drafts=num_cut_drafts, depth=depth)
        self.launch_plan([seq for seq, _ in segments], replace(plan, tokens=plan.tokens + forced))

    def launch_plan(self, sequences, plan):
        self._in_flight.append((sequences, plan, self.runner.launch(plan)))

    def collect(self):
        for sequences, plan, launched in self._in_flight:
            result = launched.result()
            for sequence, kind, token in zip(sequences, int32s(plan.kinds), int32s(result.token_ids), strict=True):
                if kind == SegmentKind.LAST_CHUNK or (kind == SegmentKind.DECODE and result.runs is None):
                    sequence.token_ids.append(int(token))
            if result.runs is not None:
                self._take_runs(sequences, int32s(plan.counts), result.runs)
            for segment, entry in result.output_logprobs.items():
                sequences[segment].output_logprobs.append(entry)
            for asked, entries in zip(plan.prompt_logprobs, result.prompt_logprobs, strict=True):
                sequences[asked.segment].prompt_logprobs += entries
        self._in_flight.clear()

    def _take_runs(self, sequences, caps, runs):
        counts = int32s(runs.num_accepted).tolist()
        arrays = (int32s(runs.token_ids), int32s(runs.drafts), np.frombuffer(runs.confidences, np.float32))
        token_ids, drafts, confidences = (array.reshape(len(counts), -1).tolist() for array in arrays)
        for index, (sequence, count) in enumerate(zip(sequences, counts, strict=False)):
            verified = int32s(runs.num_verified).item(index)
            sequence.runs.append(Run(len(sequence.token_ids) - 1, verified, count, drafts[index], confidences[index]))
            sequence.token_ids += token_ids[index][: count + 1]
            sequence.output_logprobs += runs.output_logprobs.get(index, [])
            self.batch.settle(sequence.request, caps.item(index) - 1, count)

    def prefill(self, sequences, chunk=None):
        """Runs what is left of each prompt, packed into steps of `chunk` tokens."""
        while True:
            room, segments = chunk or self.config.chunked_prefill_size, []
            for sequence in sequences:
                if count := min(room, sequence.request.num_unplanned_tokens):
                    segments.append((sequence, count))
                    room -= count
            if not segments:
                return self.collect()
            self.launch(*segments)

    def decode(self, sequences, num_steps):
        """Under speculation each step verifies all the drafts."""
        for _ in range(num_steps):
            self.launch(*((sequence, self.config.verify_width) for sequence in sequences))
        self.collect()

    def decode_until(self, sequences, num_tokens):
        """Keeps the first `num_tokens` of each. Steps go out in batches that cannot overshoot by more than a run."""
        while unfinished := [sequence for sequence in sequences if len(sequence.token_ids) < num_tokens]:
            missing = num_tokens - max(len(sequence.token_ids) for sequence in unfinished)
            self.decode(unfinished, -(-missing // self.config.verify_width))
        for sequence in sequences:
            del sequence.token_ids[num_tokens:], sequence.output_logprobs[num_tokens:]

    def generate(self, prompts, num_tokens, logprob_params=None, chunk=None, **options):
        sequences = [self.start(prompt, logprob_params, **options) for prompt in prompts]
        self.prefill(sequences, chunk)
        self.decode_until(sequences, num_tokens)
        self.finish(*sequences)
        return sequences


DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
BUCKETS = {"cuda_graph_bs_prefill": [8, 32, 128], "cuda_graph_bs_tail": [4, 16, 64], "cuda_graph_bs_decode": [2, 4]}


@contextmanager
def without_graphs(driver, *, padded):
    """Runs steps eagerly: at their buckets' shapes, or at their own."""
    graphs, driver.runner.graphs, driver.bucketed = driver.runner.graphs, {}, padded
    try:
        yield
    finally:
        driver.runner.graphs, driver.bucketed = graphs, True
