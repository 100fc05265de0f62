"""Runs warm-up's passes on the `meta` device. This changes torch and Triton for good, so it needs its own process."""

import os
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist

from finback.config import Config
from finback.messages.plans import Capacity
from finback.models.family import allocate
from finback.models.weights import Catalog
from finback.parallel.groups import Ranks
from finback.worker.device import open_device
from finback.worker.runner import ModelRunner, make_runner
from finback.worker.self_test.sample import lone_rank
from finback.worker.warm_up import run_padding, sample_under_a_mask, sweeps
from finback_kernels.gpu import cards, dry_run

META = torch.device("meta")
MAX_THREADS = 16
COLLECTIVES = ("all_reduce", "broadcast", "all_gather_into_tensor", "all_to_all_single", "reduce_scatter_tensor")


def compile_kernels(config: Config) -> None:
    """`config` is the self-test's sample, which has one layer of each kind."""
    device = open_device(config)
    dry_run.stop_launching(cards.card_of(device))
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), MAX_THREADS)) as threads:
        compilations = dry_run.compile_in_background(threads)
        runner = meta_runner(config, lone_rank(config))
        for shape, contexts in sweeps(runner):
            run_padding(runner, shape, *contexts)
        sample_under_a_mask(runner)
        for compilation in compilations:
            compilation.result()


def meta_runner(config: Config, ranks: Ranks) -> ModelRunner:
    """A rank whose tensors have no memory, and whose collectives move nothing."""
    for name in COLLECTIVES:
        setattr(dist, name, lambda *args, **kwargs: None)
    cards.set_deterministic(META, config.enable_deterministic_inference)
    capacity = Capacity(config.max_running_requests, 2**20 // config.page_size, 1024)
    model, _ = allocate(config, Catalog(), META, ranks)
    return make_runner(config, model, capacity, META, ranks)
