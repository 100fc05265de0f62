"""A stand-in for the worker that needs no torch: each token is its rank's number plus 100.

`python -m support.counter FLAGS` is a server, or another node of one, that is real but for its workers.
"""

import sys
import time
from array import array

import zmq

from finback.config.layout import RankInfo
from finback.messages.child import start_worker
from finback.messages.links import Link, worker_address
from finback.messages.plans import Capacity, Compiled, Plan, StepResult, ToWorker, WorkerState
from finback.messages.requests import Compile

COMMAND = (sys.executable, "-m", "support.counter")
FIRST_TOKEN = 100
STEP_SECONDS = 0.002
START_UP = {
    "load_seconds": 3.0,
    "allocation_seconds": 0.5,
    "warm_up_seconds": 2.0,
    "graph_stages": {"prefill": {"seconds": 4.0, "bytes": 2**29}, "tail": {"seconds": 1.0, "bytes": 2**28}},
    "memory_usage": {"weight_bytes": 3 * 2**30, "kvcache_bytes": 2**30, "graph_bytes": 0, "free_bytes_at_start": 2**31},
}


def _work():
    config, folder, rank = start_worker()
    link = Link(zmq.Context(), worker_address(folder, rank), ToWorker, bind=False)
    link.send(Capacity(config.max_running_requests, num_pages=1024, num_window_pages=1024))
    num_steps = 0
    while link.socket.poll():
        for message in link.drain():
            if isinstance(message, Compile):
                link.send(Compiled(message.key, ""))
                continue
            if not isinstance(message, Plan):
                counts = {"decode_eager": num_steps}
                state = {"rank": rank, "num_steps": num_steps, "step_counts": counts}
                link.send(WorkerState(message.key, state | START_UP))
                continue
            num_steps += 1
            time.sleep(STEP_SECONDS)
            if RankInfo.of(config, rank).is_lead:
                token_ids = array("i", [FIRST_TOKEN + rank]) * len(memoryview(message.req_indices).cast("i"))
                link.send(StepResult(token_ids.tobytes(), {}, []))


def _serve():
    from finback.entrypoints import cli
    from finback.nodes import relay
    from finback.tokenizer import children

    children.MODULES["worker"] = relay.WORKER_MODULE = "support.counter"
    sys.exit(cli.serve(sys.argv[1:]))


if __name__ == "__main__":
    _serve() if sys.argv[1].startswith("--") else _work()
