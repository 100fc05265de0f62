"""Chooses the links again and again on the same ranks, each time with another fault planted on the last rank.

On a GPU everything is real. CPU ranks run the ops' twins against Gloo, with stand-ins for the driver and for torch's
symmetric memory.
"""

import itertools
import logging
import pickle
import tempfile
import time
from datetime import timedelta
from logging.handlers import BufferingHandler
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
from cuda.bindings import driver
from msgspec.structs import replace

from finback.config.layout import RankInfo
from finback.errors import StartupError
from finback.parallel import collectives, fabric, link_checks, link_choice, mapping, megamoe, rendezvous, symmetric
from finback.parallel.links import Links
from finback.worker.device import open_device, settled_free_bytes
from finback.worker.self_test.rules import with_kernel_rows
from finback_kernels.formats import Layout, Matrix
from finback_kernels.gpu import cards
from finback_kernels.libraries import entries
from support import libraries
from support.families import FAMILIES
from support.forks import fork_ranks
from support.runner import tiny_config


class Outcome(NamedTuple):
    links: Links
    has_all_reduce: bool
    has_megamoe: bool
    transports: list  # whether MegaMoE serves each layer that was loaded
    warnings: list
    seconds: float
    late_bytes: int  # of the GPU's memory, that NCCL took after the ranks had joined


def run_cases(config, cases):
    """Returns each case's outcomes by rank: an `Outcome`, or the message with which start-up ended."""
    with tempfile.TemporaryDirectory() as folder:
        fork_ranks(_run_rank, config.num_ranks, config, folder, cases)
        by_rank = [pickle.loads(Path(folder, f"outcomes{rank}").read_bytes()) for rank in range(config.num_ranks)]
    return dict(zip(cases, zip(*by_rank, strict=True), strict=True))


def _run_rank(rank, config, folder, cases):
    torch.set_num_threads(1)
    device, patch, joined = open_device(config, rank), pytest.MonkeyPatch(), []
    patch.setattr(rendezvous, "choose_links", lambda *arguments: joined.extend(arguments))
    rendezvous.join_ranks(config, folder, RankInfo.of(config, rank), device)
    ranks, _, *groups = joined
    late_bytes = _late_bytes(ranks, device) if device.type == "cuda" else 0
    if device.type == "cpu":
        _stand_in_for_gpus(patch)
    logging.getLogger("finback").addHandler(log := BufferingHandler(100))
    outcomes = []
    for case in cases:
        collectives.wait_for_all(ranks.server)
        with pytest.MonkeyPatch.context() as patch:
            fault, started = Fault(patch, rank == config.num_ranks - 1), time.monotonic()
            case(fault)
            try:
                chosen = link_choice.choose_links(ranks, replace(config, device="cuda", **fault.flags), *groups)
            except StartupError as error:
                outcomes.append(str(error))
                continue
            seconds, transports = time.monotonic() - started, fault.load(chosen, device)
        served = chosen.attention.custom_all_reduce is not None, chosen.megamoe_pool is not None
        warnings = [record.getMessage() for record in log.buffer if record.levelno >= logging.WARNING]
        outcomes.append(Outcome(chosen.links, *served, transports, warnings, seconds, late_bytes))
        log.flush()
    Path(folder, f"outcomes{rank}").write_bytes(pickle.dumps(outcomes))
    collectives.wait_for_all(ranks.server)


def _late_bytes(ranks, device):
    def free_bytes():
        settled_free_bytes()
        collectives.wait_for_all(ranks.server)
        free = settled_free_bytes()
        collectives.wait_for_all(ranks.server)
        return free

    before, group, counts = free_bytes(), ranks.replica, (1,) * ranks.replica.size
    for power in range(4, 26, 3):
        x = collectives.from_lead(torch.zeros(group.size, 2**power, dtype=torch.bfloat16, device=device), group)
        collectives.return_rows(collectives.all_reduce(x, group), counts, group)
        collectives.gather_rows(collectives.reduce_rows(x, counts, group), counts, group)
    del x
    return before - free_bytes()


def _stand_in_for_gpus(patch):
    def meet(buffer, group):
        """As torch does, in the group's store."""
        keys = [f"{buffer.nbytes} {meetings[0]} {rank}" for rank in range(group.size())]
        group.get_group_store().set(keys[group.rank()], "here")
        group.get_group_store().wait(keys)
        return SimpleNamespace(buffer_ptrs=[buffer.data_ptr()] * group.size())

    def empty(size, **options):
        meetings[0] += 1
        return torch.empty(size, **options)

    meetings = [0]
    patch.setattr(mapping, "_symmetric_memory", SimpleNamespace(empty=empty, rendezvous=meet))
    patch.setattr(torch.cuda, "synchronize", lambda device: None)
    patch.setattr(cards, "capability", lambda device: cards.HOPPER)
    patch.setattr(driver, "cuDeviceGetP2PAttribute", lambda *arguments: (driver.CUresult.CUDA_SUCCESS, 1))
    patch.setattr(link_checks, "_microseconds", lambda call, device: 1.0)
    patch.setattr(link_checks, "MAX_CALLS", 1)
    patch.setattr(link_checks, "HIDDEN_SIZE", 512)
    patch.setattr(link_checks, "WIDTH", 128)
    for protocol in ("one_shot_bytes", "two_shot_bytes"):  # the twin is the same at any size
        patch.setattr(link_checks, protocol, lambda num_ranks: 4096)


class Fault:
    def __init__(self, patch, is_here):
        self.patch, self.is_here, self.flags, self.layers = patch, is_here, {}, []

    def plant(self, owner, name, replacement):
        if self.is_here:
            self.patch.setattr(owner, name, replacement)

    def raise_after(self, owner, name, message):
        """The others finish the call."""
        function = getattr(owner, name)

        def broken(*arguments, **options):
            function(*arguments, **options)
            raise RuntimeError(f"{message}\nException raised from check at driver.cpp:1\nframe #0")

        self.plant(owner, name, broken)

    def load(self, ranks, device):
        """`layers` has a function for each, which changes its experts or plants a fault."""
        experts = link_checks.random_experts(0, device) if self.layers else None
        layers = (change(_laid_out(experts, Layout.TILES)) for change in self.layers)
        return [_is_served(ranks.megamoe_pool, layer) for layer in layers]


def _is_served(pool, experts):
    down = experts.down
    assert down.layout is not Layout.MEGA or pool.reserve_deep_gemm(
        len(down.data), 2, down.num_outputs, down.num_inputs
    )
    return pool.transport(experts, 2) is not None


def _laid_out(experts, layout):
    return experts._replace(gate_up=experts.gate_up._replace(layout=layout), down=experts.down._replace(layout=layout))


def healthy(fault):
    fault.layers = [lambda same: same]


def flag_given(fault):
    fault.flags["disable_custom_all_reduce"] = True


def only_pcie(fault):
    def attribute(asked, gpu, peer):
        return driver.CUresult.CUDA_SUCCESS, int("ATOMIC" not in asked.name)

    fault.plant(driver, "cuDeviceGetP2PAttribute", attribute)


def an_a100(fault):
    fault.plant(cards, "capability", lambda device: (8, 0))


def a_b200(fault):
    fault.patch.setattr(cards, "capability", lambda device: (10, 0))
    fault.patch.setattr(entries, "is_installed", lambda entry: False)
    fault.layers = [lambda experts: _in_blocks(experts, torch.uint8)]


def with_deep_gemm(fault):
    a_b200(fault)
    libraries.use_fakes(fault.patch)
    if not torch.cuda.is_available():  # the adapter runs in Triton's interpreter
        kernel = megamoe.mega_moe.kernel
        fault.patch.setattr(megamoe, "mega_moe", lambda x, *rest: kernel(with_kernel_rows(x), *rest))
    fault.patch.setattr(link_checks, "prepare_matrix", _as_released)
    fault.patch.setattr(link_checks, "BURST", 4)
    fault.flags["disable_custom_all_reduce"], fault.layers = True, [link_checks.for_deep_gemm]


def one_rank_lacks_deep_gemm(fault):
    with_deep_gemm(fault)
    fault.plant(entries, "is_installed", lambda entry: False)
    fault.layers = []


def deep_gemm_is_broken_and_of_no_use(fault):
    """The self-test has not tried it, since the model has no experts for it."""
    with_deep_gemm(fault)
    fault.patch.setattr(entries, "_import", lambda name: __import__("no_such_library"))
    fault.flags["model"], fault.layers = tiny_config(**FAMILIES["v32"]).model, []


def one_gpu_has_more_sms(fault):
    with_deep_gemm(fault)
    fault.plant(link_choice, "cards", SimpleNamespace(card_of=lambda device: SimpleNamespace(num_sms=160)))
    fault.layers = []


def deep_gemm_loses_a_row(fault):
    def lossy(*arguments):
        return mega_moe(*arguments).index_fill_(0, torch.tensor([0]), 0)

    with_deep_gemm(fault)
    mega_moe, fault.layers = megamoe.mega_moe, []
    fault.plant(megamoe, "mega_moe", lossy)


def _as_released(blocks, format, dtype, gated):
    return Matrix(*blocks, Layout.BLOCKS, format, blocks.codes.shape[1], 2 * blocks.codes.shape[2])


def _in_blocks(experts, scale_type):
    gate_up, down = (each._replace(layout=Layout.BLOCKS, scales=each.scales.to(scale_type)) for each in experts[:2])
    return experts._replace(gate_up=gate_up, down=down)


def replica_on_two_nodes(fault):
    fault.flags["nnodes"] = 2
    fault.patch.setattr(fabric, "IMEX_CHANNELS", SimpleNamespace(glob=lambda pattern: []))


def two_nodes_of_a_rack(fault):
    healthy(fault)
    fault.flags["nnodes"] = 2
    fault.patch.setattr(fabric, "IMEX_CHANNELS", SimpleNamespace(glob=lambda pattern: ["channel0"]))
    fault.patch.setattr(fabric, "clique_of", lambda gpu: (7, 8, 9, 10, 1))


def two_partitions_of_a_rack(fault):
    two_nodes_of_a_rack(fault)
    fault.layers = []
    fault.plant(fabric, "clique_of", lambda gpu: (7, 8, 9, 10, 2))


def allocation_fails(fault):
    fault.raise_after(mapping._symmetric_memory, "empty", "CUDA driver error: operation not permitted")


def one_rank_leaves_the_rendezvous(fault):
    def refuse(buffer, group):
        raise RuntimeError("CUDA driver error: invalid device ordinal")

    fault.patch.setattr(mapping, "RENDEZVOUS_TIMEOUT", timedelta(seconds=3))
    fault.plant(mapping._symmetric_memory, "rendezvous", refuse)


def all_reduce_reads_a_stale_value(fault):
    def stale(x, buffers):
        out = reduce(x, buffers)
        if next(calls) == 40:
            out[-1] += 1
        return out

    reduce, calls = symmetric.custom_all_reduce, itertools.count()
    fault.plant(symmetric, "custom_all_reduce", stale)


def stream_update_receives_a_stale_value(fault):
    def stale(streams, *rest):
        is_stale = streams.mailboxes is not None and next(calls) == 5
        return advance(streams._replace(output=streams.output + is_stale), *rest)

    advance, calls = link_checks.advance_streams, itertools.count()
    fault.plant(link_checks, "advance_streams", stale)


def exchange_loses_a_pair(fault):
    """As when two ranks' atomic adds give the same place in an expert's list: its result is the last call's."""

    def lossy(x, routing, experts, recv, *rest):
        before = recv.results[0, 0].clone()
        exchange(x, routing, experts, recv, *rest)
        if next(calls) in (10, 11):  # one of which has a live row
            recv.results[0, 0] = before

    exchange, calls = symmetric.exchange_experts, itertools.count()
    fault.plant(symmetric, "exchange_experts", lossy)


def kernel_traps(fault):
    def trap(x, buffers):
        raise RuntimeError("CUDA error: unspecified launch failure\nSearch for it in the documentation")

    fault.patch.setattr(symmetric, "custom_all_reduce", trap)


def one_clock_runs_ahead(fault):
    fault.flags["moe_a2a_backend"] = "none"
    fault.patch.setattr(link_checks, "MAX_CALLS", 1000)
    fault.patch.setattr(link_checks, "MAX_SECONDS", -1 if fault.is_here else 600)


def two_layers_have_float_scales(fault):
    def unfit(experts):
        return _in_blocks(experts, torch.float32) if fault.is_here else experts

    fault.flags["disable_custom_all_reduce"] = True
    fault.layers = [unfit, lambda same: same, unfit]


def no_room_for_the_recv_buffers(fault):
    def fill(experts):
        fault.raise_after(mapping._symmetric_memory, "empty", "CUDA driver error: out of memory")
        return experts

    fault.flags["disable_custom_all_reduce"] = True
    fault.layers = [fill, lambda same: same]
