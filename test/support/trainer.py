"""A trainer's end of a process group, in a process of its own so that it can die.

`python -m support.trainer BACKEND WORLD_SIZE FOLDER` prints its port. Then for each line of its input, a JSON list of
names, it broadcasts those tensors of the checkpoint in FOLDER, unquantised.
"""

import json
import subprocess
import sys
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import torch.distributed as dist
from torch.distributed import distributed_c10d

from support.checkpoints import read_tensors, unquantized

GROUP = "trainer"


class Trainer:
    def __init__(self, process, backend, world_size, folder):
        self.process, self.tensors = process, unquantized(read_tensors(folder))
        self._fields = {"rank_offset": 1, "world_size": world_size, "group_name": GROUP, "backend": backend}

    @cached_property
    def group(self):
        """Waits until the process has started."""
        return self._fields | {"master_address": "127.0.0.1", "master_port": int(self.process.stdout.readline())}

    def send(self, names, *, num_sent=None):
        """Starts the broadcasts, or only the first of them, and returns the fields that announce them all."""
        print(json.dumps(names[:num_sent]), file=self.process.stdin, flush=True)
        tensors = [self.tensors[name] for name in names]
        forms = {"dtypes": [str(each.dtype) for each in tensors], "shapes": [list(each.shape) for each in tensors]}
        return forms | {"names": names, "group_name": GROUP}


@contextmanager
def start_trainer(folder, num_ranks, backend="gloo", env=None):
    command = [sys.executable, "-m", "support.trainer", backend, str(num_ranks + 1), str(folder)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=Path(__file__).parents[1], env=env, **pipes) as process:
        try:
            yield Trainer(process, backend, num_ranks + 1, folder)
        finally:
            process.kill()


def main(backend, world_size, folder):
    tensors, device = unquantized(read_tensors(folder)), "cuda" if backend == "nccl" else "cpu"
    store = dist.TCPStore("127.0.0.1", 0, world_size, is_master=True, wait_for_workers=False)
    print(store.port, flush=True)
    own = dist.PrefixStore(GROUP, store)
    group, _ = distributed_c10d._new_process_group_helper(world_size, 0, [], backend, own, GROUP, timeout=store.timeout)
    distributed_c10d._world.pg_group_ranks[group] = {rank: rank for rank in range(world_size)}
    for line in sys.stdin:
        for name in json.loads(line):
            dist.broadcast(tensors[name].to(device), group=group, group_src=0)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3])
