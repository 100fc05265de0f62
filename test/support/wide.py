"""One layer of routed experts on several ranks, captured as a decode graph, beside the whole layer on each rank."""

import dataclasses
import pickle
import socket
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import torch.distributed as dist

from finback.config.layout import RankInfo
from finback.models.allocator import Allocator
from finback.models.experts import ExpertWeights, FusedMoe
from finback.models.quantized import MXFP4, NVFP4, fp8
from finback.models.side_stream import SideStream
from finback.models.slots import Slots
from finback.models.step import EagerHost
from finback.parallel import collectives, movable
from finback.parallel.exchange import sum_terms
from finback.parallel.geometry import DpGeometry
from finback.parallel.groups import ALONE
from finback.parallel.link_checks import MAX_EXCHANGE_ERROR
from finback.parallel.rendezvous import join_ranks
from finback.worker.balancer import Balancer
from finback.worker.device import open_device
from finback.worker.dummy import DummyWeights
from finback.worker.graphs.audit import Audit, addresses_in
from finback.worker.graphs.backends import CudaGraphs
from finback.worker.graphs.capture import Capture
from finback.worker.graphs.recorder import Recorder
from finback.worker.layout import Stage, StageShape
from finback_kernels.exchange.choices import regroup, sum_choices
from finback_kernels.gemm.linear import quantize_rows
from finback_kernels.gpu import cards
from support.forks import fork_ranks

HIDDEN, WIDTH, NUM_EXPERTS, CHOSEN, ROWS = 256, 128, 32, 3, 160
ENCODINGS = {"mxfp4": MXFP4, "fp8": fp8(32), "nvfp4": NVFP4}


def on_two_nodes():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return {"nnodes": 2, "dist_init_addr": f"127.0.0.1:{free.getsockname()[1]}"}


def on_ranks(config, function, *args):
    """Returns what `function(config, ranks, device, *args)` gives on each rank."""
    with tempfile.TemporaryDirectory() as folder:
        fork_ranks(_run_rank, config.num_ranks, config, folder, function, args)
        return [pickle.loads(Path(folder, f"result{rank}").read_bytes()) for rank in range(config.num_ranks)]


def _run_rank(rank, config, folder, function, args):
    torch.set_num_threads(1)
    device = open_device(config, rank)
    ranks = join_ranks(config, folder, RankInfo.of(config, rank), device)
    Path(folder, f"result{rank}").write_bytes(pickle.dumps(function(config, ranks, device, *args)))
    collectives.wait_for_all(ranks.server)


class _Weights(DummyWeights):
    def __init__(self, folds):
        super().__init__(0)
        self._folds = folds

    def fold(self, scales):
        return self._folds


class Layer:
    """Only the first rank's NVFP4 scales keep it from folding them, so the others must follow it."""

    def __init__(self, config, ranks, device, encoding="mxfp4"):
        self.ranks, self.device, self.side = ranks, device, SideStream(device)
        self.counts = (ROWS,) * config.attn_dp_size
        self.random = np.random.default_rng(ranks.dp.rank)
        dtype = torch.float32 if config.dtype == "float32" else torch.bfloat16
        redundant = config.ep_num_redundant_experts if config.places_experts else None
        self.moe, self.slots = self._load(ranks, dtype, encoding, redundant)
        self.whole, _ = self._load(ALONE, dtype, encoding, None)
        self.x = torch.zeros(ROWS, HIDDEN, dtype=dtype, device=device)
        self.choices = torch.full((ROWS, CHOSEN), -1, dtype=torch.int32, device=device)
        self.weights = torch.ones(ROWS, CHOSEN, device=device)
        self.run(None, EagerHost(1), ())
        backend = CudaGraphs() if device.type == "cuda" else Recorder()
        audit = Audit("layer's", addresses_in((self.moe, ranks, self.x, self.choices, self.weights)))
        self.graph = Capture(backend, audit, 1, traced=False).run(self, StageShape(Stage.DECODE, ROWS, ROWS), ())
        self._backend = backend

    def _load(self, ranks, dtype, encoding, num_redundant):
        weights, slots = _Weights(folds=ranks.replica.rank > 0), Slots()
        allocator = Allocator(weights, slots, self.device, dtype, ranks, True, "layers.0.ffn.")
        allocator = dataclasses.replace(allocator, num_redundant_experts=num_redundant)
        shared = ExpertWeights(HIDDEN, WIDTH, 10.0, fp8(32))
        routed = shared._replace(encoding=ENCODINGS[encoding])
        moe = FusedMoe.allocate(allocator, NUM_EXPERTS, CHOSEN, routed, shared, True)
        slots.fill(weights, self.device)
        return moe, slots

    def run(self, shape, host, inputs):
        """As `Stages.run`."""
        return self._forward(self.moe, host)

    def _forward(self, moe, host):
        rows, routing = quantize_rows(self.x, True), regroup(self.choices, self.weights, 0, NUM_EXPERTS)
        self.side.fork()
        routed = moe.run_routed(
            rows, routing, SimpleNamespace(dp=DpGeometry(self.counts), host=host, choices=None), self.side
        )
        with self.side.join():
            zeros = torch.zeros_like(self.x)
        return sum_choices(sum_terms(routed, moe.attention), zeros)

    def draw(self, odds, num_live=ROWS):
        """Each live row's experts, all different, with these odds."""
        choices = np.argsort(self.random.exponential(size=(ROWS, NUM_EXPERTS)) / odds, 1)[:, :CHOSEN]
        choices[num_live:] = -1
        return choices

    def replay(self, choices):
        """Runs new rows with these choices through the graph, and compares each live row with the whole layer's."""
        self.choices.copy_(torch.tensor(choices))
        self.x.copy_(torch.tensor(self.random.normal(size=self.x.shape)))
        self.weights.copy_(torch.tensor(self.random.uniform(0.5, 1, size=self.weights.shape)))
        live = self.choices[:, 0] >= 0
        actual = self.graph.replay(1)[live].float()
        expected = self._forward(self.whole, EagerHost(1))[live].float()
        errors = (actual - expected).norm(dim=1) / expected.norm(dim=1)
        # A GPU's tilings sum in different orders, which flips some of the quantiser's codes.
        limit = MAX_EXCHANGE_ERROR if self.x.is_cuda else 0.01 if self.x.dtype == torch.bfloat16 else 0.001
        assert (errors < limit).all(), errors.max()


def rows_of(rank):
    return torch.randn(9, 64, generator=torch.Generator().manual_seed(rank)).bfloat16()


def parts_of(rows):
    """The links' check reduces a vector."""
    return rows[:1], rows[:4], rows[:9], rows[0, :5]


def reduce_in_order(config, ranks, device):
    cards.set_deterministic(device, True)
    rows, group = rows_of(ranks.attention.rank), ranks.attention
    summed = [collectives.all_reduce(part.clone(), group) for part in parts_of(rows)]
    return summed, collectives.reduce_rows(rows[:8].clone(), (2,) * 4, group)


def send_under_skews(config, ranks, device):
    """For each routing: this rank's choices, and the bytes that each all-to-all gave NCCL or Gloo for each rank."""
    layer, sent, all_to_all = Layer(config, ranks, device), [], dist.all_to_all_single

    def counted(out, x, received, counts, group):
        assert sum(counts) == len(x)
        if x.shape[1:]:  # not the counts
            sent.append([count * x.shape[1] * x.itemsize for count in counts])
        all_to_all(out, x, received, counts, group)

    dist.all_to_all_single = counted
    even, is_last = np.ones(NUM_EXPERTS), np.arange(NUM_EXPERTS) >= NUM_EXPERTS - CHOSEN
    routings = {
        "even": layer.draw(even),
        "all to the last rank": layer.draw(np.where(is_last, 1e30, 1)),
        "the first is idle": layer.draw(even, 7 * ranks.dp.rank),
        "all are idle": layer.draw(even, 0),
    }
    results = {}
    for name, choices in routings.items():
        layer.replay(choices)
        results[name] = choices, sent.copy()
        sent.clear()
    return layer.graph.num_segments, results


def balance_a_skew(config, ranks, device, encodings):
    """For each encoding: the imbalance that each count found, and whether going home restores the loaded bytes."""
    movable.MOVE_BYTES = 30_000  # so that an expert travels in several pieces
    results = {}
    for encoding in encodings:
        layer = Layer(config, ranks, device, encoding)
        (experts,) = layer.slots.movable
        loaded = [part.clone() for part in movable.tensors_in(experts.held)]
        balancer = Balancer(config, layer.slots.movable, ranks, device)
        balancer.start(None)
        odds = np.where(np.arange(NUM_EXPERTS) < NUM_EXPERTS // config.ep_size, 1.2 * (config.ep_size - 1), 1.0)
        odds[0] *= 4
        ratios = {}
        while len(ratios) < 2:
            layer.replay(layer.draw(odds))
            balancer.after_step()
            if (state := balancer.state())["num_counts"]:
                (ratios[state["num_counts"]],) = state["imbalance"].values()
        was_home = all(map(torch.equal, loaded, movable.tensors_in(experts.held)))
        balancer.go_home()
        layer.replay(layer.draw(odds))
        is_home = all(map(torch.equal, loaded, movable.tensors_in(experts.held)))
        results[encoding] = SimpleNamespace(before=ratios[1], after=ratios[2], was_home=was_home, is_home=is_home)
    return ranks.links.exchange.served_by, results
