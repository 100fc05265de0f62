"""One rank's side of the symmetric-memory tests."""

import os
import random
import time

import torch
import torch.distributed as dist

from finback.parallel.symmetric import CustomAllReduce, MegaMoe
from finback_kernels.exchange import all_reduce
from finback_kernels.exchange.all_reduce import Mailboxes, custom_all_reduce
from finback_kernels.exchange.peers import Peers, exchange_experts
from finback_kernels.formats import Format
from finback_kernels.gemm import scaled_gemm
from finback_kernels.gemm.linear import quantize_rows
from finback_kernels.gpu import cards
from finback_kernels.mhc.streams import MixWeights, Streams, advance_streams, mix_coefficients, split_projection
from finback_kernels.moe.experts import Experts, routed_experts
from finback_kernels.moe.router import Gate, route
from support.kernels import relative_errors
from support.matrices import random_matrix, to_tiles

CHOSEN, TIMEOUT = 6, 20.0


class Rank:
    """Holds every expert too, so that the one-rank kernel can check its share of an exchange."""

    def __init__(self, num_experts, hidden, width, max_tokens, in_tiles):
        self.number, self.count, self.hidden = dist.get_rank(), dist.get_world_size(), hidden
        torch.manual_seed(0)
        gate_up = random_matrix(Format.Q4I, num_experts, 2 * width, hidden, "cuda", gain=3.0)
        down = random_matrix(Format.Q4I, num_experts, hidden, width, "cuda")
        self.whole, self.own, self.own_blocks = (
            Experts(to_tiles(gate_up, gated=True), to_tiles(down, gated=False), 10.0),
            Experts(to_tiles(self.share(gate_up), gated=True), to_tiles(self.share(down), gated=False), 10.0),
            Experts(self.share(gate_up), self.share(down), 10.0),
        )
        if not in_tiles:
            self.whole, self.own = Experts(gate_up, down, 10.0), self.own_blocks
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


def check_megamoe(num_experts, hidden, width, many, num_replays, in_tiles):
    rank = Rank(num_experts, hidden, width, many, in_tiles)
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
    reduce = CustomAllReduce.create(dist.group.WORLD, torch.device("cuda", torch.cuda.current_device()), TIMEOUT, 1536)
    for dtype in (torch.bfloat16, torch.float32):
        for shape in ((1, 8), (1, 5120), (65, 5120), (1, 5120), (450, 5128)):
            x = torch.randn(shape, device="cuda").to(dtype)
            assert reduce.takes(x)
            assert torch.equal(reduce(x), custom_all_reduce.twin(x, reduce.mailboxes))
    x = torch.full((1536, 5120), 1 + dist.get_rank(), dtype=torch.bfloat16, device="cuda")  # 256 requests' drafts
    assert reduce.takes(x) and (reduce(x) == sum(range(1, 1 + dist.get_world_size()))).all()

    few, many = (torch.empty(count, 5120, device="cuda") for count in (1, 100))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        totals = reduce(few.normal_()), reduce(many.normal_())
    for _ in range(5):
        graph.replay()
        for x, total in zip((few, many), totals, strict=True):
            assert torch.equal(total, custom_all_reduce.twin(x, reduce.mailboxes))


def run_rank(rank, num_ranks, store, in_tiles, num_replays=1000):
    os.environ.update(TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES="1", GLOO_SOCKET_IFNAME="lo")
    torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=num_ranks)
    cards.withdraw(["few_gemm.cu", "few_down.cu"], torch.device("cuda", torch.cuda.current_device()))  # other bits
    scaled_gemm._MAX_SPLITS = 1  # likewise
    check_all_reduce()
    check_megamoe(24, 5120, 2304, 1100, 10, in_tiles)  # two waves
    check_megamoe(20, 128, 96, 4200, num_replays, in_tiles)  # a wave for each expert or two
    if not in_tiles:
        scaled_gemm._MAX_SPLITS = 2  # which one rank and several both reach with so few rows
        Rank(8, 512, 512, 1, in_tiles).check("K in two parts", [1] * num_ranks)
    dist.barrier()


class StreamRanks:
    """Ranks of one process, each with a stream. Unlike processes they run at the same time, and so can race."""

    def __init__(self, count):
        data = torch.zeros(count, count, all_reduce.mailbox_bytes(count), dtype=torch.uint8, device="cuda")
        places = torch.arange(count, device="cuda") * data.stride(0)
        peers = (Peers(places - places[rank], rank, count, TIMEOUT, None) for rank in range(count))
        self.mailboxes = [Mailboxes(each, places.new_zeros(1), data[each.rank]) for each in peers]
        self.streams = [torch.cuda.Stream() for _ in range(count)]

    def run(self, calls):
        """Each call takes a rank's mailboxes. Returns each call's results by rank."""
        alone = CustomAllReduce.looped_back(len(self.streams), torch.device("cuda"), 0).mailboxes
        for stream in self.streams:  # loading a kernel or allocating could wait for a rank that waits for this one
            torch.cuda.synchronize()
            with stream:
                results = [(torch.cuda._sleep(1), call(alone)) for call in calls]
        torch.cuda.synchronize()
        results = [[] for _ in calls]
        for stream, mailboxes in zip(self.streams, self.mailboxes, strict=True):
            with stream:
                for call, by_rank in zip(calls, results, strict=True):
                    torch.cuda._sleep(random.choice((1, 1, 1, 3000, 30_000)))  # the ranks drift apart
                    by_rank.append(call(mailboxes))
        torch.cuda.synchronize()
        return results


def race_all_reduces(_, num_ranks):
    """In a process of its own, since a fault traps."""
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"  # or streams could queue behind each other
    all_reduce._BYTES_IN_FLIGHT = 96 * 1024  # so that all ranks' blocks fit the GPU together
    random.seed(0), torch.manual_seed(0)
    ranks = StreamRanks(num_ranks)
    race_plain_calls(ranks, num_ranks)
    race_stream_updates(ranks, num_ranks)


def sum_in_order(parts):
    return sum((part.float() for part in parts[1:]), parts[0].float()).to(parts.dtype)


def race_plain_calls(ranks, num_ranks):
    largest = all_reduce.one_shot_bytes(num_ranks) // 10_240
    sizes = [random.choice((1, 2, largest, largest + 1, 2 * largest + 5)) for _ in range(60)]
    inputs = [torch.randn(num_ranks, size, 5120, device="cuda").bfloat16() for size in sizes]
    for x in inputs:
        x[0, 0, :16].view(torch.int16).fill_(-1)  # the NaN whose inverse is an empty place
        x[:, 0, 16:32] = 0
    results = ranks.run([lambda own, x=x: custom_all_reduce(x[own.peers.rank], own) for x in inputs])
    for x, by_rank in zip(inputs, results, strict=True):
        for actual in by_rank:
            torch.testing.assert_close(actual, sum_in_order(x), rtol=0, atol=0, equal_nan=True)


def race_stream_updates(ranks, num_ranks):
    """The all-reduce inside `advance_streams`, and before it for more tokens, against the update of the known sum."""

    def normal(*shape):
        return torch.randn(*shape, device="cuda").bfloat16()

    projection = split_projection(normal(24, 4 * 2048).float() / 90, torch.bfloat16)
    weights, norm = MixWeights(projection, normal(24).float(), torch.ones(3, device="cuda"), 20, 1e-6), normal(2048)
    calls, expected = [], []
    for size in (1, 1, 3, 1, 2, all_reduce.one_shot_bytes(num_ranks) // 4096 + 1) * 5:
        values, parts, terms = normal(size, 4, 2048), normal(num_ranks, size, 2048), normal(num_ranks, size, 6, 2048)
        streams = Streams(values, mix_coefficients(values, weights, 1e-6))
        total = sum_in_order(sum_in_order(torch.cat([parts[None], terms.movedim(2, 0)])))
        expected.append(advance_streams(streams._replace(output=total), norm, 1e-6, True))

        def call(own, streams=streams, parts=parts, terms=terms):
            pending = streams._replace(output=parts[own.peers.rank], routed=terms[own.peers.rank], mailboxes=own)
            return advance_streams(pending, norm, 1e-6, True)

        calls.append(call)
    for wanted, by_rank in zip(expected, ranks.run(calls), strict=True):
        for actual in by_rank:
            assert torch.equal(actual.values, wanted.values) and torch.equal(actual.x, wanted.x)
