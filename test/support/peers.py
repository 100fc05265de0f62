"""One rank's side of the symmetric-memory tests."""

import os
import time

import torch
import torch.distributed as dist

from finback.parallel.symmetric import MegaMoe, SmallAllReduce
from finback_kernels.exchange.peers import exchange_experts, small_all_reduce
from finback_kernels.formats import Format
from finback_kernels.gemm import tiles
from finback_kernels.gemm.linear import quantize_rows
from finback_kernels.moe.experts import Experts, routed_experts
from finback_kernels.moe.router import Gate, route
from support.kernels import relative_errors
from support.matrices import random_matrix

CHOSEN, TIMEOUT = 6, 20.0


class Rank:
    """Holds every expert too, so that the one-rank kernel can check its share of an exchange."""

    def __init__(self, num_experts, hidden, width, max_tokens):
        self.number, self.count, self.hidden = dist.get_rank(), dist.get_world_size(), hidden
        torch.manual_seed(0)
        gate_up = random_matrix(Format.Q4I, num_experts, 2 * width, hidden, "cuda", gain=3.0)
        down = random_matrix(Format.Q4I, num_experts, hidden, width, "cuda")
        self.whole, self.own, self.own_blocks = (
            Experts(tiles.to_tiles(gate_up, gated=True), tiles.to_tiles(down, gated=False), 10.0),
            Experts(
                tiles.to_tiles(self.share(gate_up), gated=True), tiles.to_tiles(self.share(down), gated=False), 10.0
            ),
            Experts(self.share(gate_up), self.share(down), 10.0),
        )
        weight = (torch.randn(num_experts, hidden, device="cuda") * hidden**-0.5).bfloat16()
        self.gate = Gate(weight, torch.zeros(num_experts, device="cuda"), CHOSEN, True, 1.5)
        self.usage = torch.zeros(2, dtype=torch.int64, device="cuda")
        self.megamoe = MegaMoe.create(dist.group.WORLD, self.own, CHOSEN, max_tokens, TIMEOUT)
        torch.manual_seed(1 + self.number)

    def share(self, matrix):
        return matrix._replace(
            data=matrix.data.chunk(self.count)[self.number], scales=matrix.scales.chunk(self.count)[self.number]
        )

    def inputs(self, num_tokens, num_live):
        x = torch.randn(num_tokens, self.hidden, device="cuda").bfloat16()
        return x, torch.tensor([num_live], dtype=torch.int32, device="cuda")

    def error(self, x, num_live, max_tokens):
        """The worst live row against the one-rank kernel, left on the device."""
        rows, routing = quantize_rows(x, True), route(x, self.gate, num_live, self.usage)
        self.megamoe.recv.results[:max_tokens].fill_(torch.nan)
        actual = self.megamoe(rows, routing, self.own, max_tokens).float()
        expected = routed_experts(rows, routing, self.whole, True).float()
        errors = ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).nan_to_num(torch.inf)
        return torch.where(routing.experts >= 0, errors, 0).max()

    def check(self, case, counts, num_live=None):
        own = counts[self.number]
        error = float(self.error(*self.inputs(own, own if num_live is None else num_live), max(counts)))
        assert error == 0, f"rank {self.number}, {case}: a row is off by {error}"


def check_megamoe(num_experts, hidden, width, many, num_replays):
    rank = Rank(num_experts, hidden, width, many)
    ranks = range(rank.count)
    rank.check("one token each", [1] * rank.count)
    rank.check("uneven loads", [(many, 3, 70, 1)[number % 4] for number in ranks])
    rank.check("full loads", [many] * rank.count)
    rank.check("all idle", [4] * rank.count, 0)
    for chosen in ranks:
        rank.check(f"rank {chosen} idle", [16] * rank.count, 0 if rank.number == chosen else 13)
        if rank.number == chosen:
            time.sleep(0.1)
        rank.check(f"rank {chosen} delayed", [16] * rank.count)
    rank.gate.bias[-1] = 100
    rank.check("every token chooses the last expert", [many] * rank.count)
    rank.gate.bias[-1] = 0

    x, num_live = rank.inputs(16, 16)
    rows, routing = quantize_rows(x, True), route(x, rank.gate, num_live, rank.usage)
    actual = rank.megamoe(rows, routing, rank.own, 16).clone()
    exchange_experts.twin(rows, routing, rank.own_blocks, rank.megamoe.recv, 16, True)
    assert relative_errors(actual, rank.megamoe.recv.results[:16]).median() < 0.03

    graph, worst = torch.cuda.CUDAGraph(), torch.zeros((), device="cuda")
    with torch.cuda.graph(graph):
        worst.copy_(worst.maximum(rank.error(x.normal_(), num_live.random_(17), 16)))
    for _ in range(num_replays):
        graph.replay()
    assert float(worst) == 0, f"rank {rank.number}: a replayed row is off by {float(worst)}"


def check_all_reduce():
    reduce = SmallAllReduce.create(dist.group.WORLD, torch.device("cuda", torch.cuda.current_device()), TIMEOUT)
    for dtype in (torch.bfloat16, torch.float32):
        for size in (8, 5120, 25 * 5120, 5120):
            x = torch.randn(size, device="cuda").to(dtype)
            assert reduce.takes(x)
            assert torch.equal(reduce(x), small_all_reduce.twin(x, reduce.buffers))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total = reduce(x.normal_())
    for _ in range(5):
        graph.replay()
        assert torch.equal(total, small_all_reduce.twin(x, reduce.buffers))


def run_rank(rank, num_ranks, store):
    os.environ.update(TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES="1", GLOO_SOCKET_IFNAME="lo")
    torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=num_ranks)
    check_megamoe(24, 5120, 2304, 600, num_replays=10)
    check_megamoe(8, 128, 96, 100, num_replays=1000)
    check_all_reduce()
    dist.barrier()
