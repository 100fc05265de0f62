"""A whole pipeline in this process: the real scheduler, and a worker for each stage, with queues between them."""

from collections import deque
from types import SimpleNamespace

import msgspec

from finback.messages.plans import Capacity
from finback.messages.requests import Decoded, Generate, LogprobParams, Sampling, pack_ids
from finback.parallel.groups import Group, Ranks
from finback.scheduler.core import Scheduler
from finback.worker import pipeline
from finback.worker.worker import Worker


class Pipeline:
    def __init__(self, config, monkeypatch):
        self._queues = [deque() for _ in range(config.pp_size + 1)]  # by the stage that receives
        monkeypatch.setattr(pipeline, "send_to_next", _send)
        monkeypatch.setattr(pipeline, "receive_from_previous", _receive)
        self.workers = [Worker(config, ranks=self._ranks(pp_rank)) for pp_rank in range(config.pp_size)]
        offers = (msgspec.structs.astuple(worker.capacity) for worker in self.workers)
        self.scheduler = Scheduler(config, Capacity(*map(min, zip(*offers, strict=True))))
        self.most_in_flight = self._num_requests = 0

    def generate(self, prompts, max_new_tokens, scored=(), **sampling):
        """Runs one batch. The prompts at the indices `scored` also get their own logprobs."""
        replies = {}
        for index, prompt in enumerate(prompts):
            self._num_requests += 1
            params = Sampling(max_new_tokens=max_new_tokens, **{"temperature": 0} | sampling)
            logprobs = LogprobParams(prompt_from=1 if index in scored else None)
            self.scheduler.submit(Generate(self._num_requests, pack_ids(prompt), params, logprobs))
            replies[self._num_requests] = SimpleNamespace(ids=[], logprobs=[], prompt_logprobs=[], accepted=[])
        (replica,), in_flight = self.scheduler.replicas, deque()
        while self.scheduler.has_requests or in_flight:
            while plans := replica.plan():
                in_flight.append([worker.runner.launch(plans[0]) for worker in self.workers])
            self.most_in_flight = max(self.most_in_flight, len(in_flight))
            for lead, launched in enumerate(in_flight.popleft()):
                replica.absorb(lead, launched.timed_result())
            for output in self.scheduler.take_outputs().items:
                assert not isinstance(output, Decoded)
                reply = replies[output.key]
                reply.ids += output.token_ids
                reply.logprobs += [each.logprob for each in output.output_logprobs or ()]
                reply.prompt_logprobs += [each.logprob for each in output.prompt_logprobs or ()]
                reply.accepted += [] if output.num_accepted is None else [output.num_accepted]
                reply.cached_tokens = output.cached_tokens
        assert not any(self._queues), "a stage sent what the next did not receive"
        return list(replies.values())

    def _ranks(self, pp_rank):
        """A queue stands in for each pair's process group."""
        pairs = {
            "with_previous": Group(1, 2, self._queues[pp_rank]),
            "with_next": Group(0, 2, self._queues[pp_rank + 1]),
        }
        return Ranks(*[Group()] * 5, pipeline=Group(pp_rank, len(self._queues) - 1), **pairs)


def _send(x, pair):
    pair.process_group.append(x)
    return lambda: None


def _receive(out, pair):
    sent = pair.process_group.popleft()
    assert sent.shape == out.shape, "NCCL would hang"
    out.copy_(sent)
