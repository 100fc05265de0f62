"""Maps one buffer into every rank of a group, through torch's symmetric memory, or fails on all of them together."""

import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import _symmetric_memory
from torch.distributed.distributed_c10d import _get_process_group_store

from finback.errors import StartupError
from finback.parallel.links import LinkError
from finback.parallel.votes import cause_of, first_problem

# The ranks enter the rendezvous together, so one that is still missing after this long has left it with an error.
RENDEZVOUS_TIMEOUT = timedelta(seconds=20)


def map_buffer(num_bytes: int, group: dist.ProcessGroup, device: torch.device) -> tuple[Tensor, list[int]]:
    """Returns this rank's zeroed bytes, and the address here of each rank's. `group` is for host tensors."""
    problem = ""
    try:
        buffer = _symmetric_memory.empty(num_bytes, dtype=torch.uint8, device=device).zero_()
        torch.cuda.synchronize(device)  # before a peer can write
    except RuntimeError as error:
        problem = f"rank {dist.get_rank()} could not allocate symmetric memory ({cause_of(error)})"
    if problem := first_problem(problem, group):
        raise LinkError(problem)
    return buffer, _rendezvous(buffer, group)


def _rendezvous(buffer: Tensor, group: dist.ProcessGroup) -> list[int]:
    """torch's ranks wait for each other in the group's store, whose timeout is long enough to load a model."""
    store, problem, started = _get_process_group_store(group), "", time.monotonic()
    usual_timeout = store.timeout  # type: ignore[attr-defined]
    store.set_timeout(RENDEZVOUS_TIMEOUT)
    try:
        addresses = _symmetric_memory.rendezvous(buffer, group).buffer_ptrs
    except RuntimeError as error:
        problem = f"the symmetric-memory rendezvous failed on rank {dist.get_rank()} ({cause_of(error)})"
    store.set_timeout(usual_timeout)
    has_only_waited = time.monotonic() - started >= RENDEZVOUS_TIMEOUT.total_seconds()
    try:
        cause = first_problem("" if has_only_waited else problem, group, 3 * RENDEZVOUS_TIMEOUT)
    except RuntimeError:
        if not problem:
            raise
        # They also pass file descriptors over a socket, and that wait has no limit.
        remedy = "pass --disable-custom-all-reduce and --moe-a2a-backend none"
        raise StartupError(f"{problem}, and another rank is stuck in it; {remedy}") from None
    if problem := cause or first_problem(problem, group):
        raise LinkError(problem)
    return addresses
