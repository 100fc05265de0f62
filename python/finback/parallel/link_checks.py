"""Compares our all-reduce and exchange with NCCL's at start-up, on data that changes with every call.

Calls run in bursts with nothing between them, since a collective of NCCL's would bring the ranks into step and hide a
race. Every rank of the server must call these functions, which raise `LinkError` on all if one sees a difference.
"""

import time
from collections.abc import Callable
from functools import partial
from itertools import cycle

import torch
from torch import Tensor

from finback.parallel.collectives import all_reduce, share_integers
from finback.parallel.exchange import AllToAll
from finback.parallel.groups import Group, Ranks
from finback.parallel.links import Link, LinkError
from finback.parallel.megamoe import DeepGemmTransport, SymmetricTransport
from finback.parallel.symmetric import CustomAllReduce
from finback_kernels.exchange.all_reduce import Mailboxes, one_shot_bytes, two_shot_bytes
from finback_kernels.exchange.choices import regroup, sum_choices
from finback_kernels.formats import SCALE_BLOCK, Format, Matrix, Records, Rows
from finback_kernels.gemm.linear import quantize_rows
from finback_kernels.libraries.mega_layout import from_blocks
from finback_kernels.matrices import prepare_matrix
from finback_kernels.mhc.streams import Streams, advance_streams
from finback_kernels.moe.experts import Experts, routed_experts
from finback_kernels.moe.router import Routing

MAX_CALLS, MAX_SECONDS = 1000, 0.4  # of one comparison; the time ends it where ranks take turns on one GPU
BURST = 16
ROW_BYTES = 10_240  # a decoding token's all-reduce in V4.1
# The exchange's experts. Every rank sends rows to each of them in most calls, so their counters are contended.
NUM_HELD, NUM_CHOSEN, NUM_TOKENS, HIDDEN_SIZE, WIDTH = 4, 4, 32, 1024, 256
MAX_TOKENS = 1024  # every other call announces so many, which makes it travel in two waves
# Of an output, over its row's RMS. The two round their sums differently, by up to 0.03; a stale value is off by 1.
MAX_EXCHANGE_ERROR = 0.1
# DeepGEMM quantises the hidden rows before they are rounded, so some codes differ: by the self-test's bound for a row.
MAX_DEEP_GEMM_ERROR = 0.15
_HOLD_CYCLES = 20_000_000  # about 10 ms

Call = Callable[[], object]


def check_all_reduce(ours: CustomAllReduce, ranks: Ranks) -> Link:
    """Both protocols, alone and inside the update of the streams, in an order that has each follow the other."""
    group, device = ranks.attention, ours.mailboxes.data.device
    random = torch.Generator(device).manual_seed(ranks.server.rank)
    bound, one_shot = max(128 // group.size, 1), one_shot_bytes(group.size)
    two_passes = group.size * two_shot_bytes(group.size) + ROW_BYTES
    sizes = (ROW_BYTES, 16, one_shot, one_shot + 16, two_passes, ROW_BYTES)

    def draw(dtype: torch.dtype, *shape: int) -> Tensor:
        """Integers whose sums are exact in any order."""
        return torch.randint(-bound, bound + 1, shape, generator=random, device=device, dtype=dtype)

    def count_wrong() -> int:
        dtypes = (torch.bfloat16, torch.float32) * (BURST // 4)
        inputs = [draw(dtype, size // dtype.itemsize) for dtype in dtypes for size in sizes]
        outputs = [draw(torch.bfloat16, 1 + call % 8, 2, HIDDEN_SIZE) for call in range(BURST)]
        parts = [(output[:, 0].contiguous(), output[:, 1:].contiguous()) for output in outputs]
        _hold(device)
        actual = [*map(ours, inputs), *(_update(*part, ours.mailboxes) for part in parts)]
        totals = all_reduce(torch.cat(outputs).sum(1), group).split([len(output) for output in outputs])
        expected = [all_reduce(torch.cat(inputs), group), *(_update(total) for total in totals)]
        return int((torch.cat(actual) != torch.cat(expected)).sum())

    count = _compare("our all-reduce", count_wrong, BURST // 2 * len(sizes) + BURST, ranks.server)
    x = draw(torch.bfloat16, ROW_BYTES // 2)
    return _timed(count, partial(ours, x), partial(all_reduce, x, group), device)


def _update(output: Tensor, terms: Tensor | None = None, mailboxes: Mailboxes | None = None) -> Tensor:
    """Writes the output into one stream of zeros."""
    mix, norm = output.new_ones(len(output), 3, dtype=torch.float32), output.new_ones(HIDDEN_SIZE)
    streams = Streams(torch.zeros_like(output[:, None]), mix, output, terms, mailboxes)
    written = advance_streams(streams, norm, 1e-6, True).values
    assert written is not None
    return written.flatten()


def check_exchange(transport: SymmetricTransport | DeepGemmTransport, experts: Experts, ranks: Ranks) -> Link:
    """`experts` are from `random_experts`, and the transport has the same weights."""
    group, device = ranks.replica, experts.down.data.device
    random = torch.Generator(device).manual_seed(ranks.server.rank)
    num_experts, counts = NUM_HELD * group.size, (NUM_TOKENS,) * group.size

    def run_held(inputs: tuple[Tensor, ...], routing: Routing) -> Tensor:
        return routed_experts(Rows(*inputs), routing, experts, True)

    is_ours = isinstance(transport, SymmetricTransport)
    nccl = AllToAll(group, run_held, group.share.span(num_experts))

    announced = cycle([counts, (MAX_TOKENS,) * group.size])

    def ours(rows: Rows, routing: Routing) -> Tensor:
        terms = transport(rows, routing, next(announced))
        return sum_choices(terms, None, routing.experts, 0, num_experts) if is_ours else terms[:, 0]

    def theirs(rows: Rows, routing: Routing) -> Tensor:
        return nccl(rows, routing, counts)[:, 0]

    def draw(num_live: int) -> tuple[Rows, Routing]:
        x = torch.randn(NUM_TOKENS, HIDDEN_SIZE, generator=random, device=device, dtype=torch.bfloat16)
        weights, choices = torch.rand(NUM_TOKENS, num_experts, generator=random, device=device).topk(NUM_CHOSEN)
        choices[num_live:] = -1
        return quantize_rows(x, True), regroup(choices.int(), weights, 0, num_experts)

    def count_wrong() -> int:
        loads = (NUM_TOKENS, NUM_TOKENS, 1, NUM_TOKENS, 0)  # uneven, so that ranks drift apart
        inputs = [draw(loads[(call + group.rank) % len(loads)]) for call in range(BURST)]
        _hold(device)
        actual, expected = (torch.cat([run(*each) for each in inputs]).float() for run in (ours, theirs))
        gaps, sizes = (actual - expected).abs(), _row_rms(expected)
        close = gaps <= MAX_EXCHANGE_ERROR * sizes if is_ours else _row_rms(gaps) <= MAX_DEEP_GEMM_ERROR * sizes
        return int((~close).expand_as(gaps).sum())

    name = "our exchange" if is_ours else "DeepGEMM's exchange"
    count, full = _compare(name, count_wrong, BURST, ranks.server), draw(NUM_TOKENS)
    return _timed(count, partial(transport, *full, counts), partial(theirs, *full), device)


def _row_rms(x: Tensor) -> Tensor:
    return x.square().mean(1, keepdim=True).sqrt()


def for_deep_gemm(experts: Experts) -> Experts:
    return experts._replace(gate_up=from_blocks(experts.gate_up, True), down=from_blocks(experts.down, False))


def random_experts(seed: int, device: torch.device) -> Experts:
    random = torch.Generator(device).manual_seed(seed)

    def matrix(num_outputs: int, num_inputs: int, gated: bool) -> Matrix:
        shape = (NUM_HELD, num_outputs, num_inputs // 2)
        codes = torch.randint(256, shape, generator=random, device=device, dtype=torch.uint8)
        scales = codes.new_full((NUM_HELD, num_outputs, num_inputs // SCALE_BLOCK), 127 - 6)  # for outputs near 1
        return prepare_matrix(Records(codes, scales), Format.Q4I, torch.bfloat16, gated=gated)

    return Experts(matrix(2 * WIDTH, HIDDEN_SIZE, True), matrix(HIDDEN_SIZE, WIDTH, False), 10.0)


def _compare(name: str, count_wrong: Callable[[], int], calls_per_burst: int, server: Group) -> int:
    """Returns the number of calls. The first burst, which compiles, does not count against the time."""
    count, deadline, is_late = 0, None, False
    while count < MAX_CALLS and not is_late:
        num_wrong, count = count_wrong(), count + calls_per_burst
        deadline = deadline or time.monotonic() + MAX_SECONDS
        wrong, late = zip(*share_integers([num_wrong, time.monotonic() > deadline], server), strict=True)
        if any(wrong):
            rank = wrong.index(max(wrong))
            raise LinkError(f"{name} differs from NCCL's in {wrong[rank]} values of {count} calls on rank {rank}")
        is_late = any(late)
    return count


def _timed(num_compared: int, ours: Call, theirs: Call, device: torch.device) -> Link:
    own, nccl = (_microseconds(call, device) for call in (ours, theirs))
    return Link("finback", num_compared=num_compared, microseconds=own, nccl_microseconds=nccl)


def _microseconds(call: Call, device: torch.device, count: int = 8) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    _hold(device)
    call()  # absorbs the ranks' skew
    start.record()
    for _ in range(count):
        call()
    end.record()
    end.synchronize()
    return round(1000 * start.elapsed_time(end) / count, 1)


def _hold(device: torch.device) -> None:
    """Keeps the GPU busy while the host queues the next calls, which then run as closely as in a graph."""
    if device.type == "cuda":
        torch.cuda._sleep(_HOLD_CYCLES)
