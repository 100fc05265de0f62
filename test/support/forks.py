"""Runs a function on several ranks, each forked from one process that has imported torch and the worker."""

import multiprocessing

import torch.multiprocessing

# Python 3.11's fork server ignores this process's import path, and passes over a module that it cannot find. So it is
# given nothing of `support`.
PRELOADED = ["finback.worker.worker", "finback.scheduler.manual", "pytest"]


def fork_ranks(function, num_ranks, *arguments):
    """Calls `function(rank, *arguments)` on each, and raises what any of them raises."""
    multiprocessing.set_forkserver_preload(PRELOADED)
    torch.multiprocessing.start_processes(function, arguments, num_ranks, daemon=True, start_method="forkserver")
