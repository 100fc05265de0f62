"""The worker as a child process, with this test in the scheduler's place."""

import tempfile
from contextlib import contextmanager

import pytest
import torch
import zmq
from msgspec.structs import replace

from finback.errors import StartupError
from finback.messages.child import spawn_child, write_config
from finback.messages.links import Link, worker_address
from finback.messages.plans import FromWorker, GetWorkerState, StepResult, WorkerState
from finback.messages.requests import Failed
from finback.models import deepseek_v41
from finback.scheduler.manual import ManualBatch
from finback.worker.layout import int32s
from finback.worker.worker import Worker
from support.register import register_cpu_ci, run_tests
from support.runner import Driver, tiny_config

register_cpu_ci(est_time=10)


@contextmanager
def child_worker(config):
    with tempfile.TemporaryDirectory() as folder, zmq.Context() as context:
        write_config(config, folder)
        link = Link(context, worker_address(folder, 0), FromWorker, bind=True)
        with spawn_child("finback.worker", folder, "0") as process, link.socket:
            yield link, process


def receive(link, count):
    messages = []
    while len(messages) < count:
        assert link.socket.poll(120_000), "the worker is silent"
        messages += link.drain()
    return messages


def test_plans_sent_ahead_are_answered_in_order_and_a_crash_is_reported():
    config, ids = tiny_config(), list(range(5, 25))
    (expected,) = Driver(config).generate([ids], 6)
    with child_worker(config) as (link, process):
        batch = ManualBatch(config, *receive(link, 1))
        request = batch.add(ids)
        for count in (20, 1, 1, 1, 1, 1):
            link.send(batch.plan([(request, count)]))
        link.send(GetWorkerState(7))
        messages = receive(link, 7)
        assert [int32s(m.token_ids)[0] for m in messages if isinstance(m, StepResult)] == expected.token_ids
        (state,) = (message for message in messages if isinstance(message, WorkerState))
        assert state.key == 7 and state.value["step_counts"]["decode_eager"] == 5

        link.send(replace(batch.plan([(request, 1), (batch.add(ids), 20)]), body_bucket=4))
        assert receive(link, 1) == [
            Failed("the worker failed with AssertionError: 21 tokens do not fit the prefill bucket of 4")
        ]
        assert process.wait(20) == 1


def test_a_start_up_error_is_sent_and_not_printed(capfd):
    with child_worker(replace(tiny_config(), mem_fraction_static=1e-9)) as (link, process):
        (failed,) = receive(link, 1)
        assert failed.message.startswith("too little memory") and process.wait(20) == 1
    assert "Traceback" not in capfd.readouterr().err


def test_running_out_of_memory_at_start_up_names_the_step(monkeypatch):
    monkeypatch.setattr(deepseek_v41, "allocate", lambda *args: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(StartupError, match=r"^out of memory while loading the weights; .*smaller model"):
        Worker(tiny_config())


if __name__ == "__main__":
    run_tests(__file__)
