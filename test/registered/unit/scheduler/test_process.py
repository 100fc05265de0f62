"""The scheduler process, with this test as its tokenizer process and its workers."""

import tempfile
import time
from array import array
from contextlib import contextmanager

import zmq

from finback.messages.child import spawn_child, write_config
from finback.messages.frontends import GenerateAll
from finback.messages.links import Link, frontend_address, worker_address
from finback.messages.plans import Capacity, Compiled, GetWorkerState, Plan, StepResult, ToWorker, WorkerState
from finback.messages.requests import (
    Compile,
    Failed,
    FlushCache,
    Generate,
    GetProgress,
    GetState,
    Ready,
    Reply,
    Sampling,
    StopProfile,
    ToTokenizer,
    pack_ids,
)
from support.processes import strange_messages
from support.register import register_cpu_ci, run_tests
from support.simulation import make_config

register_cpu_ci(est_time=10)

CAPACITY = Capacity(max_num_reqs=8, num_pages=10, num_window_pages=9)


class Peer(Link):
    def receive(self):
        assert self.socket.poll(30_000)
        return super().receive()


@contextmanager
def scheduler(**fields):
    with tempfile.TemporaryDirectory() as folder:
        context, config = zmq.Context(), make_config(**fields)
        write_config(config, folder)
        frontend = Peer(context, frontend_address(folder), ToTokenizer, bind=True)
        ranks = range(config.num_ranks)
        workers = [Peer(context, worker_address(folder, rank), ToWorker, bind=False) for rank in ranks]
        process = spawn_child("finback.scheduler", folder)
        try:
            yield frontend, *workers, process
        finally:
            process.kill()
            process.communicate()
            context.destroy(0)


def sampled(token_id):
    return StepResult(array("i", [token_id]).tobytes(), {}, [])


def test_a_failed_start_is_relayed():
    with scheduler() as (frontend, worker, process):
        worker.send(Failed("no weights"))
        assert frontend.receive() == Failed("no weights")
        assert process.wait(30) == 1


def test_a_stream_goes_on_while_a_huge_batch_is_taken_in():
    with scheduler(context_length=1000) as (frontend, worker, _):
        worker.send(Capacity(max_num_reqs=1, num_pages=10, num_window_pages=9))
        assert isinstance(frontend.receive(), Ready)
        frontend.send(Generate(0, pack_ids([5]), Sampling()))
        assert isinstance(worker.receive(), Plan)
        batch = GenerateAll([Generate(key, pack_ids([5]), Sampling()) for key in range(1, 30_000)])
        frontend.send(GetProgress(-1), batch, GetProgress(-2))
        assert frontend.receive().value["num_requests"] == [1]
        worker.send(sampled(7))
        assert frontend.receive().items[0].token_ids == [7]
        assert frontend.receive().value["num_requests"] == [30_000]


def test_a_client_that_saw_its_end_finds_the_server_idle():
    with scheduler(context_length=1000) as (frontend, worker, _):
        worker.send(CAPACITY)
        assert frontend.receive() == Ready(160, 160, 3)
        frontend.send(Generate(1, pack_ids([5] * 20), Sampling(stop_token_ids=(7,))))
        assert isinstance(worker.receive(), Plan) and isinstance(worker.receive(), Plan)
        frontend.send(FlushCache(2))
        assert frontend.receive() == Reply(2, {"flushed": False})

        worker.send(sampled(7))
        assert frontend.receive().items[0].finish.kind == "stop"
        frontend.send(FlushCache(3))
        frontend.send(GetState(4))
        assert not frontend.socket.poll(100)
        worker.send(sampled(8))
        assert frontend.receive() == Reply(3, {"flushed": True})
        assert worker.receive() == GetWorkerState(4)
        worker.send(WorkerState(4, {"steps": 2}))
        (state,) = frontend.receive().value["internal_states"]
        assert state["pools"]["main"] == {"size": 10, "free": 10, "evictable": 0}
        assert state["steps"] == 2 and state["last_gen_throughput"] > 0


def test_malformed_messages_from_a_peer_are_dropped(tmp_path):
    with scheduler(context_length=1000) as (frontend, worker, _):
        for message in strange_messages(tmp_path / "marker"):
            worker.socket.send(message)
            frontend.socket.send(message)
        worker.send(CAPACITY)
        assert isinstance(frontend.receive(), Ready)
        frontend.send(Generate(1, pack_ids([5]), Sampling(max_new_tokens=1)))
        assert isinstance(worker.receive(), Plan)
        worker.send(sampled(7))
        assert frontend.receive().items[0].token_ids == [7] and not (tmp_path / "marker").exists()


def answer_pings(workers, seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        for worker in workers:
            if worker.socket.poll(10):
                worker.send(WorkerState(worker.receive().key, {}))


def test_the_watchdog_ends_a_stuck_step_but_not_an_idle_server():
    with scheduler(watchdog_timeout=0.6) as (frontend, worker, process):
        worker.send(CAPACITY)
        assert isinstance(frontend.receive(), Ready)
        answer_pings([worker], 1.0)
        assert not frontend.socket.poll(0)
        frontend.send(Generate(1, pack_ids([5]), Sampling()))
        assert "a step took longer than --watchdog-timeout" in frontend.receive().message
        assert process.wait(30) == 1


def test_a_frozen_rank_is_named_although_it_leads_no_group_and_has_no_work():
    with scheduler(watchdog_timeout=0.6, tp_size=2, dp_size=2) as (frontend, *workers, process):
        for worker in workers:
            worker.send(CAPACITY)
        assert isinstance(frontend.receive(), Ready)
        answer_pings(workers[:3], 0.6)
        assert frontend.receive().message.startswith("rank 3 was silent")
        assert process.wait(30) == 1


def test_a_groups_ranks_get_its_plan_and_any_rank_can_fail():
    with scheduler(tp_size=4, attn_dp_size=2, context_length=1000) as (frontend, *workers, process):
        for worker, num_pages in zip(workers, (12, 11, 10, 13), strict=True):
            worker.send(Capacity(8, num_pages, 9))
        assert frontend.receive() == Ready(160, 160, 3)
        frontend.send(Generate(1, pack_ids([5] * 3), Sampling(max_new_tokens=1), dp_rank=1))
        idle, idle_peer, busy, busy_peer = (worker.receive() for worker in workers)
        assert (idle, busy) == (idle_peer, busy_peer) and not idle.req_indices and idle.group_tokens == (0, 3)
        workers[2].send(sampled(7))
        workers[0].send(StepResult(b"", {}, []))
        (output,) = frontend.receive().items
        assert (output.token_ids, output.dp_rank) == ([7], 1)

        frontend.send(GetState(2))
        for rank, worker in enumerate(workers):
            worker.send(WorkerState(worker.receive().key, {"rank": rank}))
        states = frontend.receive().value["internal_states"]
        assert [(state["dp_rank"], state["rank"]) for state in states] == [(0, 0), (1, 2)]
        assert states[1]["ranks"] == [{"rank": 2}, {"rank": 3}]

        workers[3].send(Failed("out of memory"))
        assert frontend.receive() == Failed("rank 3: out of memory")
        assert process.wait(30) == 1


def test_questions_of_each_kind_may_be_open_together_and_answered_in_any_order():
    with scheduler(tp_size=4, attn_dp_size=2) as (frontend, *workers, _):
        for worker in workers:
            worker.send(CAPACITY)
        assert isinstance(frontend.receive(), Ready)
        frontend.send(Compile(1, "grammar"), StopProfile(2), GetState(3))
        for rank, worker in reversed(list(enumerate(workers))):
            assert [worker.receive().key for _ in range(3)] == [1, 2, 3]
            worker.send(WorkerState(3, {"rank": rank}), WorkerState(2, {"path": str(rank)}))
        assert frontend.receive().key == 3
        assert frontend.receive() == Reply(2, {"ranks": [{"path": path} for path in "0123"]})

        workers[0].send(Compiled(1, "too deep"))
        frontend.send(GetState(4, waits=False))
        assert frontend.receive().value["internal_states"][1]["ranks"] == [{"rank": 2}, {"rank": 3}]
        workers[2].send(Compiled(1, ""))
        assert frontend.receive() == Reply(1, {"problem": "too deep"})


def test_a_slow_grammar_is_not_a_silent_rank():
    with scheduler(watchdog_timeout=0.6) as (frontend, worker, _):
        worker.send(CAPACITY)
        assert isinstance(frontend.receive(), Ready)
        frontend.send(Compile(1, "grammar"))
        while not isinstance(question := worker.receive(), Compile):
            worker.send(WorkerState(question.key, {}))
        answer_pings([worker], 1.0)
        worker.send(Compiled(1, ""))
        assert frontend.receive() == Reply(1, {"problem": ""})


if __name__ == "__main__":
    run_tests(__file__)
