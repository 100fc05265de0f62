"""Measures the scheduler's CPU time for a decode step, with simulated workers. It needs no GPU and no torch.

    python benchmark/scheduler.py

A step is all that the scheduler does between its sockets: it decodes each rank's result, absorbs it, plans the next
step, and encodes the plans and the outputs. Requests have V4.1's window and decoder replay, and cross pages at
different steps. The second figure is that of the real process, with ZeroMQ's thread and the system calls.
"""

import argparse
import gc
import statistics
import tempfile
import time

import msgspec
import numpy as np
import zmq

from finback.config import Config, ModelConfig
from finback.config.speculation import SpeculativeConfig
from finback.messages.child import spawn_child, write_config
from finback.messages.links import Link, frontend_address, worker_address
from finback.messages.plans import Capacity, FromWorker, Plan, SegmentKind, StepResult, ToWorker, VerifyResult
from finback.messages.requests import Generate, Sampling, ToTokenizer, pack_ids
from finback.scheduler.__main__ import GC_THRESHOLDS
from finback.scheduler.core import Scheduler

VOCAB_SIZE = 129_280
PROMPT_TOKENS = (1024, 2048)
STEPS_PER_ROUND = 128  # whole pages, so that every round has its share of page crossings
NUM_ROUNDS = 9


def make_config(num_ranks: int, num_requests: int, page_size: int, num_drafts: int) -> tuple[Config, Capacity]:
    model = ModelConfig(
        folder="",
        architecture="",
        family="",
        settings={},
        vocab_size=VOCAB_SIZE,
        max_positions=8192 * (1 + num_drafts),
        eos_token_ids=(1,),
        window=128,
        history=3,
    )
    config = Config(
        model=model,
        model_path="",
        tp_size=num_ranks,
        attn_dp_size=num_ranks,
        context_length=model.max_positions,
        page_size=page_size,
        chunked_prefill_size=16_384,
        step_time_budget=55,
        enable_decoder_swa_bounded_replay=True,
        cuda_graph_bs_decode=(1, 8, 64, num_requests),
        speculation=SpeculativeConfig(drafter="dspark", num_drafts=num_drafts, full_verify_rows=128)
        if num_drafts
        else None,
        log_level="error",
    )
    num_tokens = num_requests * (4096 + 2048 * num_drafts)
    return config, Capacity(num_requests, num_tokens // page_size, num_requests * 1024 // page_size)


def make_requests(count: int, width: int) -> list[Generate]:
    random, sampling = np.random.default_rng(0), Sampling(max_new_tokens=2000 * width, stop_token_ids=(1,))
    prompts = (random.integers(2, VOCAB_SIZE, length) for length in random.integers(*PROMPT_TOKENS, count))
    return [Generate(key, pack_ids(prompt.tolist()), sampling) for key, prompt in enumerate(prompts)]


def answer(plan: Plan, width: int, random: np.random.Generator) -> bytes:
    token_ids = random.integers(2, VOCAB_SIZE, len(plan.req_indices) // 4, np.int32)
    runs = None
    if width > 1 and (count := np.count_nonzero(np.frombuffer(plan.kinds, np.int32) == SegmentKind.DECODE)):
        num_accepted = random.integers(0, plan.draft_depth + 1, count, np.int32).tobytes()
        run_ids = random.integers(2, VOCAB_SIZE, (count, width), np.int32).tobytes()
        confidences = (1 + random.standard_normal((count, width - 1), np.float32)).tobytes()
        drafts = confidences  # of the right size; they are not read
        runs = VerifyResult(num_accepted, num_accepted, run_ids, {}, drafts, confidences)
    # Every step takes as long, so drafts always pay.
    return msgspec.msgpack.encode(StepResult(token_ids.tobytes(), {}, [], runs, seconds=0.02))


def time_scheduling(config: Config, capacity: Capacity) -> list[float]:
    """Returns each round's mean milliseconds of CPU a step."""
    scheduler, random = Scheduler(config, capacity), np.random.default_rng(1)
    encoder, decoder = msgspec.msgpack.Encoder(), msgspec.msgpack.Decoder(FromWorker)
    for request in make_requests(config.num_groups * capacity.max_num_reqs, config.verify_width):
        scheduler.submit(request)
    (replica,) = scheduler.replicas
    in_flight = [replica.plan(), replica.plan()]

    def step() -> float:
        results = [answer(plan, config.verify_width, random) for plan in in_flight.pop(0)]
        started = time.process_time()
        for attn_dp_rank, result in enumerate(results):
            replica.absorb(attn_dp_rank, decoder.decode(result))
        in_flight.append(replica.plan())
        for message in (*in_flight[-1], scheduler.take_outputs()):
            encoder.encode(message)
        return time.process_time() - started

    while not in_flight[0][0].decoding:
        step()
    rounds = [1000 * statistics.fmean(step() for _ in range(STEPS_PER_ROUND)) for _ in range(NUM_ROUNDS)]
    assert all(plan.decoding and len(plan.req_indices) // 4 == capacity.max_num_reqs for plan in in_flight[-1])
    return rounds


def time_process(config: Config, capacity: Capacity) -> list[float]:
    random = np.random.default_rng(1)
    with tempfile.TemporaryDirectory() as folder:
        context = zmq.Context()
        write_config(config, folder)
        frontend: Link[ToTokenizer] = Link(context, frontend_address(folder), ToTokenizer, bind=True)
        addresses = [worker_address(folder, rank) for rank in range(config.num_ranks)]
        workers: list[Link[ToWorker]] = [Link(context, address, ToWorker, bind=False) for address in addresses]

        def step() -> Plan:
            plans = [msgspec.msgpack.decode(worker.socket.recv(), type=Plan) for worker in workers]
            results = [answer(plan, config.verify_width, random) for plan in plans]
            for worker, result in zip(workers, results, strict=True):
                worker.send_encoded(result)
            frontend.drain()
            return plans[0]

        with spawn_child("finback.scheduler", folder) as process:
            for worker in workers:
                worker.send(capacity)
            frontend.send(*make_requests(config.num_groups * capacity.max_num_reqs, config.verify_width))
            while not step().decoding:
                pass
            totals = [cpu_seconds(process.pid)]
            for _ in range(NUM_ROUNDS):
                for _ in range(STEPS_PER_ROUND):
                    step()
                totals.append(cpu_seconds(process.pid))
        context.destroy(linger=0)
    return (np.diff(totals) * 1000 / STEPS_PER_ROUND).tolist()


def cpu_seconds(pid: int) -> float:
    """Linux's clock of another process's CPU time, as `clock_getcpuclockid` numbers it."""
    return time.clock_gettime((~pid << 3) | 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 32, 64])
    parser.add_argument("--requests", type=int, default=128, help="for each rank")
    parser.add_argument("--page-size", type=int, default=64)
    parser.add_argument("--drafts", type=int, default=0, help="DSpark's for each request and step")
    given = parser.parse_args()
    gc.set_threshold(*GC_THRESHOLDS)
    print(f"CPU ms a decode step: median (least to most) of {NUM_ROUNDS} rounds of {STEPS_PER_ROUND} steps")
    for num_ranks in given.ranks:
        config, capacity = make_config(num_ranks, given.requests, given.page_size, given.drafts)
        scheduling, process = (
            f"{statistics.median(rounds):.2f} ({min(rounds):.2f} to {max(rounds):.2f})"
            for rounds in (time_scheduling(config, capacity), time_process(config, capacity))
        )
        print(f"{num_ranks:3} ranks of {given.requests}: scheduling {scheduling}, whole process {process}")


if __name__ == "__main__":
    main()
