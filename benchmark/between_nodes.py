"""Times what the exchange between nodes costs besides its transfers: one rank, with no peers and no experts' work.

python benchmark/between_nodes.py
"""

import os
import tempfile
import time
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from finback.models.step import EagerHost
from finback.parallel.groups import Group
from finback.parallel.selective import Selective
from finback.worker.graphs.audit import Audit, addresses_in
from finback.worker.graphs.backends import CudaGraphs
from finback.worker.graphs.capture import Capture
from finback.worker.layout import Stage, StageShape
from finback_kernels.exchange.choices import regroup

NUM_LAYERS = 40
NUM_ROWS = 128
HIDDEN = 7168
NUM_EXPERTS = 256
NUM_CHOSEN = 8
NUM_REPLAYS = 10


def main() -> None:
    group = Group(0, 1, dist.group.WORLD)
    weights, choices = torch.rand(NUM_ROWS, NUM_EXPERTS, device="cuda").topk(NUM_CHOSEN)
    routing = regroup(choices.int(), weights, 0, NUM_EXPERTS)
    rows = torch.zeros(NUM_ROWS, HIDDEN, dtype=torch.uint8, device="cuda")
    sums = torch.zeros_like(rows, dtype=torch.bfloat16)
    transport = Selective(group, lambda *_: sums, NUM_EXPERTS)

    def run(shape: StageShape | None, host: Any, inputs: Any) -> None:
        for _ in range(NUM_LAYERS):
            transport((rows,), routing, (NUM_ROWS,), host.between_segments)

    run(None, EagerHost(1), ())
    backend, stages = CudaGraphs(), SimpleNamespace(run=run)
    capture = Capture(backend, Audit("exchange's", addresses_in((routing, rows, sums))), 1, traced=False)
    graph = capture.run(stages, StageShape(Stage.DECODE, NUM_ROWS, NUM_ROWS), ())  # type: ignore[arg-type]
    graph.replay(1)
    torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(NUM_REPLAYS):
        graph.replay(1)
    torch.cuda.synchronize()
    microseconds = (time.perf_counter() - started) / NUM_REPLAYS / NUM_LAYERS * 1e6
    print(f"{torch.cuda.get_device_name()}: {microseconds:.0f} us a layer, in {graph.num_segments} segments")


def join_alone(folder: str) -> None:
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", store=dist.FileStore(f"{folder}/store", 1), rank=0, world_size=1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        join_alone(folder)
        main()
