"""A scheduler joined to simulated workers, which check what every page holds.

The "model" is a running hash of the tokens. Each slot stores the hash of the prefix that wrote it, so a segment that
reads a wrong, missing or overwritten page fails an assertion.
"""

from collections import deque
from dataclasses import dataclass, field
from random import Random

import numpy as np

from finback.config import Config, ModelConfig
from finback.config.window import Pool
from finback.messages.plans import Admit, Capacity, Direction, SegmentKind, StepResult, VerifyResult
from finback.messages.requests import Decoded, Generate, LogprobParams, Logprobs, Sampling, pack_ids
from finback.scheduler.core import Scheduler

VOCAB = 1000
POISON = VOCAB  # a prompt that ends in this id has logits that are not finite
HISTORY = 3
NOTHING = None, 0  # in a slot that was never written


def advance(state, token):
    return (state * 1_000_003 + token + 7) % (2**53 - 111)


def prefix_hashes(tokens, salt):
    hashes, state = [], len(salt)
    for token in tokens:
        hashes.append(state := advance(state, token))
    return hashes


def prompt(seed, length):
    return np.random.default_rng(seed).integers(0, VOCAB, length).tolist()


def packed(values, dtype=np.int32):
    return np.array(values, dtype).tobytes()


def ints(data):
    return np.frombuffer(data, np.int32).tolist()


@dataclass
class Request:
    admit: Admit
    length: int
    pages: dict = field(default_factory=dict)
    window_pages: dict = field(default_factory=dict)
    tokens: dict = field(default_factory=dict)
    seen: dict = field(default_factory=dict)  # (store, position) -> the write that this request found there
    sampled: bool = False
    proposals: list | None = None  # in a pipeline, from the end of its last step


@dataclass
class Client:
    message: Generate
    token_ids: list = field(default_factory=list)
    output_logprobs: list = field(default_factory=list)
    prompt_logprobs: list | None = None
    accepted: list = field(default_factory=list)  # the drafts of each verify step
    last: object = None
    first_step: int | None = None

    @property
    def finish(self):
        return self.last and self.last.finish

    def expected(self):
        """The output ids of an undisturbed run, and the hash at every position."""
        sampling, ids = self.message.sampling, []
        hashes = prefix_hashes(self.message.prompt_ids(), self.message.cache_salt)
        while len(ids) < sampling.max_new_tokens and not (ids and ids[-1] in sampling.stop_token_ids):
            ids.append(hashes[-1] % VOCAB)
            hashes.append(advance(hashes[-1], ids[-1]))
        return ids, hashes


class CopyStream:
    """Runs each copy as early or as late as its plan allows. It reports as a lead that may be ahead of it would."""

    def __init__(self, page_size, capacity, stores):
        self.page_size, self.stores, self.host = page_size, stores, {name: {} for name in stores}
        self.sizes = {Pool.MAIN: capacity.num_host_pages, Pool.WINDOW: capacity.num_host_window_pages}
        self.queue, self.num_launched, self.num_reported = deque(), 0, 0
        self.random = Random(0)
        self.progress = lambda low, high: self.random.choice([low, low, high, self.random.randint(low, high)])

    def launch(self, copies):
        for copy in copies.copies if copies else ():
            self.num_launched += 1
            assert copy.number == self.num_launched
            self.queue.append(copy)
        last = self.progress(copies.wait_for if copies else 0, self.num_launched) if self.queue else 0
        while self.queue and self.queue[0].number <= last:
            self._run(self.queue.popleft())

    def report(self):
        self.num_reported = self.progress(self.num_reported, self.num_launched)
        return self.num_reported

    def _run(self, copy):
        sides = [(self.stores, ints(copy.device_pages)), (self.host, ints(copy.host_pages))]
        assert all(1 <= page <= self.sizes[copy.pool] for page in ints(copy.host_pages))
        (source, sources), (target, targets) = sides if copy.direction == Direction.STORE else sides[::-1]
        assert len(set(targets)) == len(targets)
        for name in ("main", "draft") if copy.pool == Pool.MAIN else ("body", "tail"):
            for old, new in zip(sources, targets, strict=True):
                for offset in range(self.page_size):
                    target[name][new, offset] = source[name].get((old, offset), NOTHING)


class Worker:
    def __init__(self, config, capacity, clients):
        self.config, self.capacity, self.clients = config, capacity, clients
        self.requests = {}
        self.stores = {"main": {}, "body": {}, "tail": {}, "draft": {}}
        self.copy_stream = CopyStream(config.page_size, capacity, self.stores)
        self.num_writes = 0
        self.num_right = lambda state: state // 7 % (config.verify_width + 2)  # how many of a step's drafts are right
        self.confidence = lambda state, offset: state // 11 % 9 - 2 - offset

    def run(self, plan):
        self.copy_stream.launch(plan.copies)
        self._apply(plan)
        segments = list(zip(*map(ints, (plan.req_indices, plan.kinds, plan.counts, plan.tail_counts)), strict=True))
        assert len({request for request, *_ in segments}) == len(segments)
        caps = [count for _, kind, count, _ in segments if kind == SegmentKind.DECODE]
        most = max(self.config.chunked_prefill_size, sum(caps) - plan.num_cut_drafts + 1)
        assert sum(ints(plan.counts)) - plan.num_cut_drafts <= most
        assert plan.max_context <= min(self.config.context_length, self.capacity.num_pages * self.config.page_size)
        token_ids, entries, computed, runs = [], {}, [], []
        cuts = self._cut(caps, plan.num_cut_drafts)
        if plan.pipeline:
            self._check_inputs(plan.pipeline, segments[: len(caps)])
        for index, (number, kind, count, tail_count) in enumerate(segments):
            request = self.requests[number]
            assert request.sampled == (kind == SegmentKind.DECODE) and count >= 1
            assert request.length + count <= plan.max_context
            if kind == SegmentKind.DECODE and self.config.speculation:
                assert index == len(runs) and tail_count == count <= plan.verify_depth + 1
                runs.append(self._verify(request, count - 1 - cuts[index]))
                computed.append(None)
                token_ids.append(VOCAB + 1)
                continue
            hashes = self._forward(request, count, tail_count)
            computed.append((request, hashes, tail_count))
            token_ids.append(self._sample(request, hashes[-1]) if kind != SegmentKind.CHUNK else -1)
            assert kind == SegmentKind.CHUNK or tail_count >= 1
            if kind != SegmentKind.CHUNK and request.admit.logprob_params:
                entries[index] = Logprobs(hashes[-1], [], [], [])
        prompt_logprobs = []
        for asked in plan.prompt_logprobs:
            request, hashes, tail_count = computed[asked.segment]
            assert len(hashes) - tail_count <= asked.start < asked.stop <= len(hashes) and request.admit.tail_floor == (
                request.admit.body_floor
            )
            assert request.length - len(hashes) + asked.stop in request.tokens
            prompt_logprobs.append([Logprobs(value, [], [], []) for value in hashes[asked.start : asked.stop]])
        num_copies_done = self.copy_stream.report() if plan.copies else 0
        proposals = self._draft_ahead(plan, segments) if plan.pipeline and plan.pipeline.draft_caps else b""
        verified = self._report(runs) if runs else None
        return StepResult(packed(token_ids), entries, prompt_logprobs, verified, num_copies_done, proposals=proposals)

    def _check_inputs(self, inputs, decodes):
        """A pipeline's first stage knows only what the plan brings."""
        requests, width = [self.requests[number] for number, *_ in decodes], 2 * (self.config.verify_width - 1)
        assert ints(inputs.positions) == [request.length for request in requests]
        assert ints(inputs.token_ids) == [request.tokens[request.length] for request in requests]
        for index, (request, (_, _, count, _)) in enumerate(zip(requests, decodes, strict=True)):
            assert count == 1 or request.proposals == ints(inputs.proposals)[index * width :][:width]
            request.proposals = None

    def _draft_ahead(self, plan, segments):
        """The drafter may write to every position that it is told has a page."""
        requests = [self.requests[number] for number, kind, *_ in segments if kind != SegmentKind.CHUNK]
        depths = range(self.config.verify_width - 1)
        for request, cap in zip(requests, ints(plan.pipeline.draft_caps), strict=True):
            assert 0 <= cap <= plan.draft_depth + 1 and request.length + cap <= self.config.context_length
            for position in range(request.length, request.length + cap):
                index, offset = divmod(position, self.config.page_size)
                self.stores["draft"][request.pages[index], offset] = NOTHING
                if self.config.model.window:
                    self.stores["tail"][request.window_pages[index], offset] = NOTHING
            state = self._hashes(request, request.length)[-1]
            confidences = packed([self.confidence(state, depth) for depth in depths], np.float32)
            request.proposals = [(state + depth) % VOCAB for depth in depths] + ints(confidences)
        return packed([request.proposals for request in requests])

    def _cut(self, caps, num_cut):
        """Any drafts may be the ones left out."""
        owners = np.repeat(np.arange(len(caps)), np.array(caps, int) - 1)
        chosen = np.random.default_rng(self.num_writes).choice(owners, num_cut, replace=False) if num_cut else []
        return np.bincount(np.array(chosen, int), minlength=len(caps)).tolist()

    def _verify(self, request, num_drafts):
        """Runs the newest token and its drafts, and withdraws the wrong ones."""
        start, hashes = request.length, self._hashes(request, request.length + 1)
        self._draft(request, start - 1, hashes[:start])
        state, num_accepted = hashes[-1], min(num_drafts, self.num_right(hashes[-1]))
        for offset in range(num_drafts):
            request.tokens[start + 1 + offset] = token = (state + (offset == num_accepted)) % VOCAB
            state = advance(state, token)
        kept = self._forward(request, 1 + num_drafts, 1 + num_drafts)[: 1 + num_accepted]
        for position in range(start + len(kept), request.length):
            del request.tokens[position]
            for name in self.stores:
                request.seen.pop((name, position), None)
        request.length = start + len(kept)
        self._draft(request, request.length - 1, [*hashes[:-1], *kept])
        self._sample(request, kept[-1])
        return request, num_drafts, kept, [request.tokens[p] for p in range(start + 1, request.length + 1)]

    def _report(self, runs):
        width, is_dspark = self.config.verify_width, self.config.speculation.drafter == "dspark"
        confidences = [[self.confidence(kept[0], offset) for offset in range(width - 1)] for _, _, kept, _ in runs]
        scored = [(index, kept) for index, (request, _, kept, _) in enumerate(runs) if request.admit.logprob_params]
        return VerifyResult(
            num_verified=packed([num_drafts for _, num_drafts, _, _ in runs]),
            num_accepted=packed([len(ids) - 1 for *_, ids in runs]),
            token_ids=packed([ids + [index % 3 - 1] * (width - len(ids)) for index, (*_, ids) in enumerate(runs)]),
            output_logprobs={index: [Logprobs(value, [], [], []) for value in kept] for index, kept in scored},
            drafts=b"",
            confidences=packed(confidences, np.float32) if is_dspark else b"",
        )

    def _draft(self, request, start, hashes):
        """An MTP row depends on the next token too, so the newest is wrong until the next step runs it again."""
        if self.config.speculation and self.config.speculation.lookahead:
            request.seen.pop(("draft", start), None)
            values = [(value, request.tokens.get(p + 1)) for p, value in enumerate(hashes)]
            known = self._known(request)
            values[: len(known) - 1] = zip(hashes, known[1:], strict=False)
            self._access(request, "draft", 0, max(start, request.admit.write_from), values)

    def _apply(self, plan):
        for admit in plan.admits:
            assert 1 <= admit.req_index <= self.capacity.max_num_reqs
            self.requests[admit.req_index] = Request(admit, admit.length)
        for tokens in plan.tokens:
            self.requests[tokens.req_index].tokens.update(enumerate(ints(tokens.ids), tokens.start))
        for data, size, window in (
            (plan.pages, self.capacity.num_pages, False),
            (plan.window_pages, self.capacity.num_window_pages, True),
        ):
            for number, index, page in np.frombuffer(data, np.int32).reshape(-1, 3).tolist():
                table = self.requests[number].window_pages if window else self.requests[number].pages
                assert 1 <= page <= size and index not in table
                table[index] = page

    def _sample(self, request, state):
        request.sampled = True
        token = -1 if request.tokens[request.length - 1] == POISON else state % VOCAB
        request.tokens[request.length] = token
        return token

    def _known(self, request):
        return self.clients[request.admit.sampling.seed].message.prompt_ids() + request.admit.output_ids

    def _hashes(self, request, stop):
        known = self._known(request)
        tokens = known + [request.tokens[p] for p in range(len(known), stop)]
        return prefix_hashes(tokens[:stop], self.clients[request.admit.sampling.seed].message.cache_salt)

    def _forward(self, request, count, tail_count):
        admit, window, known = request.admit, self.config.model.window, self._known(request)
        start, stop = request.length, request.length + count
        assert all(request.tokens[p] == known[p] for p in range(max(0, start - HISTORY), min(stop, len(known))))
        hashes = self._hashes(request, stop)
        self._draft(request, start, hashes)
        assert tail_count == max(0, stop - max(start, admit.tail_floor))
        self._access(request, "main", 0, max(start, admit.write_from), hashes)
        if window:
            self._access(request, "body", max(admit.body_floor, start - window), start, hashes)
            tagged = [(value, admit.tail_floor) for value in hashes]
            if not self.config.enable_decoder_swa_bounded_replay:
                tagged = hashes
            self._access(request, "tail", max(admit.tail_floor, start - window), max(start, admit.tail_floor), tagged)
        request.length = stop
        return hashes[start:]

    def _access(self, request, name, read_from, write_from, values):
        """Reads the positions from `read_from`, and writes those from `write_from`."""
        store, table = self.stores[name], request.pages if name in ("main", "draft") else request.window_pages
        for position in range(read_from, len(values)):
            index, offset = divmod(position, self.config.page_size)
            slot = table[index], offset
            if position >= write_from:
                self.num_writes += 1
                store[slot] = values[position], self.num_writes
            value, write = store.get(slot, NOTHING)
            assert value == values[position], f"{name} position {position} holds another sequence's state"
            assert request.seen.setdefault((name, position), write) == write, (
                f"{name} position {position} was rewritten"
            )


def make_config(window=16, page_size=16, chunk=64, decoder_replay=False, encoder_replay=False, **fields):
    model = ModelConfig(
        folder="",
        architecture="",
        family="",
        settings={},
        vocab_size=VOCAB + 1,
        max_positions=100_000,
        eos_token_ids=(),
        window=window,
        history=HISTORY,
    )
    return Config(
        model=model,
        model_path="",
        page_size=page_size,
        chunked_prefill_size=chunk,
        enable_decoder_swa_bounded_replay=decoder_replay,
        enable_encoder_swa_bounded_replay=encoder_replay,
        **{"context_length": model.max_positions, **fields},
    )


def check_agreement(config, plans):
    """Whatever decides a collective's presence or size must be equal on a replica's groups, and right for each."""
    assert len(plans) == config.attn_dp_size and any(plan.req_indices for plan in plans)
    tokens = tuple(sum(ints(plan.counts)) - plan.num_cut_drafts for plan in plans)
    tails = tuple(sum(ints(plan.tail_counts)) - plan.num_cut_drafts for plan in plans)
    decoding = all(kind == SegmentKind.DECODE for plan in plans for kind in ints(plan.kinds))
    ((decode, body, tail),) = {(plan.decode_bucket, plan.body_bucket, plan.tail_bucket) for plan in plans}
    assert {(plan.group_tokens, plan.group_tail_tokens, plan.decoding) for plan in plans} == {(tokens, tails, decoding)}
    assert not (body or tail) if decoding else not decode
    assert max(tokens) <= (decode or body or max(tokens)) and max(tails) <= (tail or max(tails))
    (depth,) = {plan.draft_depth for plan in plans}
    runs_drafter = config.speculation and (depth or config.speculation.lookahead)
    drafting = tuple(ints(plan.kinds).count(SegmentKind.DECODE) for plan in plans) if runs_drafter else ()
    if config.pp_size > 1:
        drafting = tuple(np.count_nonzero(ints(plan.kinds)) if runs_drafter else 0 for plan in plans)
    fitting = [size for size in config.cuda_graph_bs_decode if any(drafting) and size >= max(drafting)]
    assert {(plan.group_drafts, plan.draft_bucket) for plan in plans} == {(drafting, min(fitting, default=0))}


class Simulation:
    def __init__(self, max_num_reqs=8, pages=256, window_pages=128, host_pages=(0, 0), **fields):
        self.config = make_config(**fields)
        capacity = Capacity(max_num_reqs, pages, window_pages if self.config.model.window else 0, *host_pages)
        self.scheduler = Scheduler(self.config, capacity)
        self.clients = []
        self.workers = [Worker(self.config, capacity, self.clients) for _ in self.scheduler.groups]
        self.steps = []  # the plans of a replica's groups
        self._unanswered = [deque() for _ in self.workers]

    @property
    def plans(self):
        """Those of a replica's first group."""
        return [plans[0] for plans in self.steps]

    @property
    def in_flight(self):
        return max(self._unanswered, key=len)

    def state(self, dp_rank=0):
        return self.scheduler.groups[dp_rank].state()

    def submit(self, input_ids, max_new_tokens=4, prompt_from=None, salt="", stop_token_ids=(), dp_rank=None, **fields):
        """Every other request asks for logprobs, which take their own way through the scheduler."""
        key = len(self.clients)
        sampling = Sampling(max_new_tokens=max_new_tokens, stop_token_ids=stop_token_ids, seed=key)
        logprob_params = LogprobParams(prompt_from=prompt_from) if prompt_from or key % 2 else None
        self.clients.append(
            Client(Generate(key, pack_ids(input_ids), sampling, logprob_params, salt, dp_rank, **fields))
        )
        self.scheduler.submit(self.clients[key].message)
        self._deliver()
        return self.clients[key]

    def abort(self, *clients):
        self.scheduler.abort([client.message.key for client in clients])
        self._deliver()

    def send(self):
        for index, replica in enumerate(self.scheduler.replicas):
            while plans := replica.plan():
                check_agreement(self.config, plans)
                self.steps.append(plans)
                for dp_rank, plan in enumerate(plans, index * len(plans)):
                    self._unanswered[dp_rank].append(plan)

    def step(self, *dp_ranks):
        """Has these groups, or all, answer their oldest plan."""
        self.send()
        assert self.in_flight or not self.scheduler.has_requests, "requests wait and nothing runs"
        for dp_rank in dp_ranks or range(len(self.workers)):
            if self._unanswered[dp_rank]:
                replica, attn_dp_rank = divmod(dp_rank, self.config.attn_dp_size)
                result = self.workers[dp_rank].run(self._unanswered[dp_rank].popleft())
                for stage in reversed(range(self.config.pp_size)):  # an earlier stage's answer may come later
                    answer = result if stage == self.config.pp_size - 1 else StepResult(b"", {}, [])
                    self.scheduler.replicas[replica].absorb(stage * self.config.attn_dp_size + attn_dp_rank, answer)
        self._deliver()

    def drain(self):
        """Runs until idle, and checks that every request has ended and the pools are clean."""
        limit = len(self.steps) + 20_000
        while self.scheduler.has_requests or self.in_flight:
            self.step()
            assert len(self.steps) < limit
        assert all(client.finish for client in self.clients)
        for group in self.scheduler.groups:
            assert all(pool["free"] + pool["evictable"] == pool["size"] for pool in group.state()["pools"].values())
            host_pools = group.state().get("host_pools", {})
            assert all(pool["free"] + pool["cached"] == pool["size"] for pool in host_pools.values())

    def run(self, *args, **kwargs):
        client = self.submit(*args, **kwargs)
        self.drain()
        return client

    def _deliver(self):
        for item in self.scheduler.take_outputs().items:
            if not isinstance(item, Decoded):
                self._receive(self.clients[item.key], item)
                continue
            keys, token_ids, run_lengths = item.columns()
            token_ids = iter(token_ids)
            for key, length in zip(keys, run_lengths or [1] * len(keys), strict=True):
                client = self.clients[key]
                assert client.last and not client.finish
                client.token_ids += [next(token_ids) for _ in range(length)]
                client.accepted += [length - 1] if item.run_lengths else []
            assert not list(token_ids)

    def _receive(self, client, output):
        assert not client.finish, "an output after the end"
        if client.last is None:
            client.first_step, client.prompt_logprobs = len(self.steps) - len(self.in_flight), output.prompt_logprobs
        else:
            assert output.prompt_logprobs is None and output.dp_rank == client.last.dp_rank
        client.token_ids += output.token_ids
        client.output_logprobs += output.output_logprobs or ()
        client.accepted += [] if output.num_accepted is None else [output.num_accepted]
        client.last = output
        if output.finish:
            self._check(client)

    def _check(self, client):
        ids, hashes = client.expected()
        length, logprob_params = client.message.num_prompt_tokens, client.message.logprob_params
        if client.finish.kind == "abort":
            ids = ids[: len(client.token_ids)]
        else:
            stopped = ids and ids[-1] in client.message.sampling.stop_token_ids
            assert client.finish.kind == ("stop" if stopped else "length")
            if logprob_params and logprob_params.prompt_from is not None:
                expected = hashes[logprob_params.prompt_from - 1 : length - 1]
                assert [entry.logprob for entry in client.prompt_logprobs] == expected
        assert client.token_ids == ids
        expected = hashes[length - 1 : length - 1 + len(ids)] if logprob_params else []
        assert [entry.logprob for entry in client.output_logprobs] == expected
