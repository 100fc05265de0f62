"""The scheduler's event loop: joins a `Scheduler` to the tokenizer process and the workers, and watches those."""

import logging
import math
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import msgspec
import zmq

from finback.config import Config
from finback.config.layout import RankInfo, group_ranks
from finback.messages.control import Control, Status
from finback.messages.frontends import Frontends
from finback.messages.handover import Moved
from finback.messages.identity import CacheIdentity
from finback.messages.plans import Compiled, GetWorkerState, StepResult, WorkerState
from finback.messages.requests import (
    Abort,
    Compile,
    FlushCache,
    Generate,
    GetProgress,
    GetState,
    Query,
    Refused,
    Reply,
    Room,
    StartProfile,
    StopProfile,
    ToScheduler,
)
from finback.messages.storage import Found
from finback.scheduler.control import Controller
from finback.scheduler.core import Scheduler
from finback.scheduler.handover.decode import DecodeSide
from finback.scheduler.handover.network import Network
from finback.scheduler.handover.prefill import PrefillSide
from finback.scheduler.kv_events import Publisher
from finback.scheduler.throughput import Throughput
from finback.scheduler.workers import WorkerError, Workers

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.2
INBOX_SECONDS = 0.004  # of CPU time for new messages, before the next step is seen to
ABORTS_AT_ONCE = 512
CONTROL_TIMEOUTS = 12  # of the watchdog's, for a trainer's command: it may read a whole checkpoint
PING_KEY = 2**62  # far from the keys of the tokenizer process

Question = GetWorkerState | StartProfile | StopProfile | Compile | Control


@dataclass(frozen=True)
class _Pending:
    """A question to the workers, and the answers so far by rank."""

    question: Question
    answers: dict[int, dict[str, Any]] = field(default_factory=dict)


class Service:
    def __init__(self, config: Config, frontend: Frontends, workers: Workers) -> None:
        started = time.monotonic()
        self._config = config
        network = None if config.disaggregation_mode == "null" else Network(config)  # a busy port is found at once
        self._start_time = time.time()
        dp_ranks, events = range(config.num_groups), config.kv_events
        self._publishers = [Publisher(events, dp_rank, zmq.Context.instance()) for dp_rank in dp_ranks if events]
        self._scheduler = Scheduler(config, workers.wait_for_capacity())
        self._storages = [group.storage for group in self._scheduler.groups if group.storage]  # of all, or none
        self._controller = Controller(config, self._scheduler)
        self._handover: PrefillSide | DecodeSide | None = None
        if config.shares_pages:
            groups = workers.describe(config)
            columns = [column for rank in groups[0] for column in rank.columns]
            self._scheduler.identity = CacheIdentity.of(config, groups[0][0].weights, columns)
        if network:
            parts = config, self._scheduler, self._controller, workers
            listener = network.listener
            self._handover = PrefillSide(*parts, listener, groups) if listener else DecodeSide(*parts, network)
        self._start_up_seconds = time.monotonic() - started
        self._frontend = frontend
        self._workers = workers
        self._inbox: deque[ToScheduler] = deque()
        self._queries: list[Query] = []
        self._pending: dict[int, _Pending] = {}  # by key
        self._known: dict[int, tuple[float, dict[str, Any]]] = {}  # each rank's last state, and when it came
        self._pinged = self._polled_all = time.monotonic()
        # By replica: when its workers could start on the oldest thing that they owe.
        self._waiting_since = [self._pinged] * config.dp_size
        self._throughputs = [Throughput(replica.groups) for replica in self._scheduler.replicas]

    def run(self) -> None:
        """Serves until the process is ended, or raises `WorkerError`."""
        self._frontend.register(self._workers.poller)
        if self._controller.status != Status():  # which a tokenizer process assumes
            self._frontend.send(self._controller.status)
        self._frontend.send(self._scheduler.ready)
        while True:
            has_work = self._scheduler.sweep() or self._inbox
            for rank in self._workers.poll(self._awaited_ranks(), 0 if has_work else POLL_SECONDS):
                self._from_worker(rank)
            self._await_stragglers()
            if self._handover:
                self._handover.receive()
            self._read_inbox()
            self._watch()
            for group in self._scheduler.groups if self._storages else ():
                group.expire_lookups()
            controls = self._controller.advance()
            if not self._controller.is_stopped:
                self._send_plans()
            self._send_to_stores()
            if self._handover:
                self._handover.follow()
            if (outputs := self._scheduler.take_outputs()).items:
                if self._handover:
                    self._handover.note(outputs)
                self._frontend.send(outputs)
            for control in controls:
                if isinstance(control, Control):
                    self._ask_workers(control)
                else:
                    self._frontend.send(control)
            self._answer_queries()
            for publisher, group in zip(self._publishers, self._scheduler.groups, strict=False):
                assert group.events is not None
                publisher.publish(group.events.take())

    def _awaited_ranks(self) -> Iterable[int]:
        """A poll takes 8 microseconds a socket, so while steps run, the other ranks are heard only now and then."""
        replicas, now = self._scheduler.replicas, time.monotonic()
        owes_more = self._pending or (self._handover and self._handover.awaits_ranks)
        owes_more = owes_more or any(storage.awaits_ranks for storage in self._storages)
        if owes_more or not self._scheduler.has_steps_in_flight or now - self._polled_all > POLL_SECONDS:
            self._polled_all = now
            return range(self._config.num_ranks)
        # The lead that got its plan last. By the time that it answers, the others mostly have.
        last_leads = (replica.awaited_leads()[-1:] for replica in replicas)
        return [self._rank_of(index, lead) for index, leads in enumerate(last_leads) for lead in leads]

    def _rank_of(self, replica: int, lead: int) -> int:
        return replica * self._config.ranks_per_replica + lead * self._config.attn_tp_size

    def _from_worker(self, rank: int) -> bool:
        """Returns whether a message came."""
        message = self._workers.receive(rank)
        if isinstance(message, StepResult):
            self._absorb(rank, message)
        elif isinstance(message, WorkerState):
            self._gather(rank, message.key, message.value)
        elif isinstance(message, Compiled):
            self._gather(rank, message.key, {"problem": message.problem})
        elif isinstance(message, Moved) and self._handover:
            self._handover.take(message)
        elif isinstance(message, Found):
            sender = RankInfo.of(self._config, rank)
            self._scheduler.replicas[sender.replica].groups[sender.attn_dp_rank].take_found(message)
        return message is not None

    def _await_stragglers(self) -> None:
        """A replica's groups end a step together. To go round the loop for each result would double its cost."""
        for index, replica in enumerate(self._scheduler.replicas):
            for lead in replica.stragglers():
                if not self._from_worker(self._rank_of(index, lead)):
                    break

    def _read_inbox(self) -> None:
        """While requests run, a large batch is taken in a little at a time. An idle server takes it whole."""
        for message in self._frontend.drain():
            if isinstance(message, Abort):
                starts = range(0, len(message.keys), ABORTS_AT_ONCE)
                self._inbox.extend(Abort(message.keys[start : start + ABORTS_AT_ONCE]) for start in starts)
            else:
                self._inbox.append(message)
        is_awaited = self._inbox and self._scheduler.has_steps_in_flight and self._scheduler.has_requests
        deadline = time.thread_time() + INBOX_SECONDS if is_awaited else math.inf
        while self._inbox and time.thread_time() < deadline:
            self._from_frontend(self._inbox.popleft())

    def _from_frontend(self, message: ToScheduler) -> None:
        match message:
            case Generate(room=Room()) if self._handover:
                self._handover.submit(message)
            case Generate():
                self._controller.submit(message)
            case Abort(keys):
                if self._handover:
                    self._handover.abort(keys)
                self._controller.abort(keys)
            case Refused():
                assert self._handover is not None
                self._handover.pass_on(message)
            case Control():
                self._controller.accept(message)
            case GetProgress(key):
                self._frontend.send(Reply(key, self._scheduler.progress()))
            case GetState(key, waits) if not waits or self._controller.awaits_ranks:
                self._send_state(key)
            case Compile():
                self._ask_workers(message)
            case _:
                self._queries.append(message)

    def _send_plans(self) -> None:
        for index, replica in enumerate(self._scheduler.replicas):
            while plans := replica.plan():
                self._send_to_stores()
                for group, plan in enumerate(plans, index * self._config.attn_dp_size):
                    self._workers.send(group, plan)
                if self._handover:
                    self._handover.follow()

    def _send_to_stores(self) -> None:
        for dp_rank, storage in enumerate(self._storages):
            for message in storage.take_messages():
                self._workers.send(dp_rank, message)

    def _absorb(self, rank: int, result: StepResult) -> None:
        index, within = divmod(rank, self._config.ranks_per_replica)
        replica = self._scheduler.replicas[index]
        if not replica.absorb(within // self._config.attn_tp_size, result):
            return
        now = time.monotonic()
        seconds, self._waiting_since[index] = now - self._waiting_since[index], now
        throughput = self._throughputs[index]
        for attn_dp_rank in throughput.add_step(seconds):
            state, dp_rank = replica.groups[attn_dp_rank].state(), index * len(replica.groups) + attn_dp_rank
            name = f"dp_rank {dp_rank}: " if self._config.num_groups > 1 else ""
            running, waiting = state["num_running_reqs"], state["num_waiting_reqs"]
            logger.info(
                "%s%d running, %d waiting, %.1f tokens/s", name, running, waiting, throughput.last[attn_dp_rank]
            )

    def _answer_queries(self) -> None:
        # A client hears of a request's end before its last step is back, and must then find the server idle.
        if not self._queries or (self._scheduler.has_steps_in_flight and not self._scheduler.has_requests):
            return
        for query in self._queries:
            if isinstance(query, FlushCache):
                is_flushed = self._scheduler.flush_cache(may_wait=self._controller.is_stopped)
                self._frontend.send(Reply(query.key, {"flushed": is_flushed}))
            elif isinstance(query, GetState):
                self._ask_workers(GetWorkerState(query.key))
            else:
                self._ask_workers(query)
        self._queries.clear()

    def _ask_workers(self, question: Question) -> None:
        self._pending[question.key] = _Pending(question)
        for group in range(self._config.num_groups):
            self._workers.send(group, question)

    def _gather(self, rank: int, key: int, answer: dict[str, Any]) -> None:
        """Replies once the last answer has come. Every rank gives one, but to `Compile` only each group's last lead."""
        pending, config = self._pending[key], self._config
        question, answers = pending.question, pending.answers
        answers[rank] = answer
        if isinstance(question, GetWorkerState):
            self._known[rank] = time.monotonic(), answer
        if len(answers) < (config.num_groups if isinstance(question, Compile) else config.num_ranks):
            return
        del self._pending[key]
        match question:
            case Compile():
                self._frontend.send(Reply(key, {"problem": max(each["problem"] for each in answers.values())}))
            case StartProfile() | StopProfile():
                self._frontend.send(Reply(key, {"ranks": [answers[rank] for rank in sorted(answers)]}))
            case Control():
                self._controller.take_answers([answers[rank] for rank in sorted(answers)])
                self._waiting_since = [time.monotonic()] * config.dp_size
            case GetWorkerState() if key != PING_KEY:
                self._send_state(key)

    def _send_state(self, key: int) -> None:
        entries, throughputs = [], [last for throughput in self._throughputs for last in throughput.last]
        for dp_rank, group in enumerate(self._scheduler.groups):
            ranks = [self._known[rank][1] for rank in group_ranks(self._config, dp_rank)]
            own = {"dp_rank": dp_rank, "last_gen_throughput": throughputs[dp_rank], "ranks": ranks}
            entries.append(ranks[0] | group.state() | own)
        age = time.monotonic() - min(heard for heard, _ in self._known.values())
        process = {"start_up_seconds": self._start_up_seconds, "cpu_seconds": time.process_time()}
        process["start_time"] = self._start_time
        state = {"internal_states": entries, "state_age_seconds": age, "scheduler": process}
        if identity := self._scheduler.identity:
            state["cache_identity"] = msgspec.structs.asdict(identity)
        if self._handover:
            state["disaggregation"] = self._handover.state()
        self._frontend.send(Reply(key, state))

    def _watch(self) -> None:
        """A frozen rank holds up its replica's steps. One with no steps to hold up is found by a ping."""
        now, timeout, size = time.monotonic(), self._config.watchdog_timeout, self._config.ranks_per_replica
        timeout *= CONTROL_TIMEOUTS if self._controller.awaits_ranks else 1
        ranks = range(self._config.num_ranks)
        silent = {
            rank
            for pending in self._pending.values()
            if not isinstance(pending.question, Compile)  # which only leads answer, from a thread of its own
            for rank in ranks
            if rank not in pending.answers
        }
        for index, replica in enumerate(self._scheduler.replicas):
            own = sorted(rank for rank in silent if rank // size == index)
            if not (replica.num_in_flight or own):
                self._waiting_since[index] = now
            elif now - self._waiting_since[index] > timeout:
                stuck = "a step took" if replica.num_in_flight else f"rank {', '.join(map(str, own))} was silent for"
                raise WorkerError(f"{stuck} longer than --watchdog-timeout ({timeout:g} s)")
        is_any_idle = not all(replica.num_in_flight for replica in self._scheduler.replicas)
        if now - self._pinged > timeout / 4 and is_any_idle and PING_KEY not in self._pending:
            self._pinged = now
            self._ask_workers(GetWorkerState(PING_KEY))
