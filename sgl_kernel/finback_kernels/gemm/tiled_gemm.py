"""Launches `tiled_gemm.cu`."""

from functools import partial
from typing import NamedTuple

from torch import Tensor
from triton import cdiv

from finback_kernels.formats import Format, Matrix, Rows
from finback_kernels.gemm.tiled_gemm_structs import Exchange, Problem, Window
from finback_kernels.gpu import nvrtc
from finback_kernels.gpu.arguments import absent
from finback_kernels.moe.router import Routing

SOURCE = "tiled_gemm.cu"
_MAX_SPLIT = 8  # the largest portable cluster
_WIDE_TILES = (80, 96, 128)  # tokens, with two consumers
_WIDEST_TILE = 160  # all that registers hold. It spreads the cost of widening FP4 over more tokens
_TILE_OVERHEAD = 32  # what a tile costs whatever its tokens, in tokens
_SHORT_INPUTS = 512  # a tile of no more has four stages in all
_MAX_HELD_CHUNKS = 12  # of 8 BF16 inputs, in a lane's registers


class Lists(NamedTuple):
    """The pairs of the experts that one launch computes."""

    counts: Tensor  # [B]
    pairs: Tensor  # [B, T]
    factors: Tensor  # [T, k]
    num_shards: int  # the choices are spread over this many sets of B experts
    settled: bool = False  # the launch before has read them, so this one need not wait for it to learn its weights

    @classmethod
    def of(cls, routing: Routing, num_shards: int = 1) -> "Lists":
        return cls(routing.counts, routing.pairs, routing.weights, num_shards)


class Tiling(NamedTuple):
    tokens: int  # rows of a tile
    consumers: int  # units of 128 outputs in a tile
    stages: int
    split: int  # split-K: the blocks that share a tile
    once: bool  # each weight is read by one tile
    holds: bool = False  # the next kernel may start only after this one's wait for its predecessor
    ahead: int = 0  # stages fetched into L2 once the ring is first full; it slows the experts and long GEMMs

    def num_held_blocks(self, weight: Matrix) -> int:
        """The most runs of 128 inputs in a block's share of K."""
        return cdiv(cdiv(weight.num_inputs, 128), self.split)

    def quantizes(self, weight: Matrix) -> bool:
        """Whether a GEMM without SwiGLU can take BF16 rows."""
        return self.tokens == 8 and self.num_held_blocks(weight) <= 2 * _MAX_HELD_CHUNKS


def _num_tiles(weight: Matrix, tokens: int, consumers: int, num_tokens: int, lists: Lists | None) -> int:
    """For routed experts this is an upper bound: the counts stay on the device."""
    batch, num_units = weight.data.shape[:2]
    token_tiles = batch * cdiv(num_tokens, tokens)
    if lists is not None:
        num_pairs = lists.factors.numel()
        token_tiles = min(token_tiles, num_pairs, batch + num_pairs // tokens)
    return token_tiles * cdiv(num_units, consumers)


def choose_tiling(weight: Matrix, num_rows: int, lists: Lists | None, gated: bool, aside: bool) -> Tiling:
    num_tokens = num_rows if lists is None else len(lists.factors)
    (batch, num_units), num_sms = weight.data.shape[:2], nvrtc.num_sms(weight.data.device)
    mean = num_tokens if lists is None else lists.factors.numel() / (batch * lists.num_shards)
    fp4 = weight.format is Format.Q4I
    holds = gated and lists is not None  # which settles the lists for the down projection

    def most(deviations: float) -> float:
        """An expert's count varies about its mean, and a second tile would read its weights again."""
        return min(num_tokens, mean + deviations * mean**0.5)

    def wide_time(tokens: int) -> int:
        return cdiv(_num_tiles(weight, tokens, 2, num_tokens, None), num_sms) * (tokens + _TILE_OVERHEAD)

    if fp4 and mean > 2 * _WIDEST_TILE and batch <= 64:  # more experts' counts would spill registers
        return Tiling(_WIDEST_TILE, 2, 5, 1, once=False, holds=holds)
    if most(2.5) > 64:
        holding = next((size for size in _WIDE_TILES if most(2) <= size), _WIDE_TILES[-1])
        tokens = min(_WIDE_TILES, key=wide_time) if lists is None else holding
        if _num_tiles(weight, tokens, 2, num_tokens, lists) >= 0.55 * num_sms:
            return Tiling(tokens, 2, 6 if fp4 else 4, 1, once=most(2) <= tokens, holds=holds)
    tokens = next((size for size in (8, 16, 32) if most(2.5) <= size), 64)
    if fp4 and num_tokens > 32 and weight.num_inputs <= _SHORT_INPUTS and batch * num_units > 32 * num_sms:
        # The down projection under TP. A block for each tile would spend longer starting than multiplying.
        return Tiling(max(tokens, 16), 2, 6, 1, once=most(2.5) <= tokens, holds=holds)
    num_tiles = _num_tiles(weight, tokens, 1, num_tokens, lists)
    if lists is not None:
        split, stages = round(120 / num_tiles), _routed_stages(weight, num_tiles / num_sms, tokens, gated)
    elif aside:
        num_rings, stages = _aside_rings(weight, tokens, gated)
        split = round(num_rings / num_tiles)
    else:
        split, stages = _dense_split(weight, num_tiles, tokens), _dense_stages(weight, num_tiles / num_sms, tokens)
        holds = tokens == 8
    split = max(min(split, _MAX_SPLIT, weight.num_inputs // 640), 1)
    tiling = Tiling(tokens, 1, stages, split, once=most(2.5) <= tokens, holds=holds)
    is_short = num_tiles <= num_sms and tiling.num_held_blocks(weight) <= 2 * stages
    if lists is None and not aside and tokens > 16 and is_short:  # all its weights can arrive while it waits
        return tiling._replace(holds=True, ahead=stages)
    return tiling


# These were measured inside decode layers on an H100, since a kernel shares its SMs with the next.
# 80 to 120 deep rings fill the memory bus, and leave room for that one's.


def _routed_stages(weight: Matrix, num_waves: float, tokens: int, gated: bool) -> int:
    if num_waves <= 1:
        return 5
    if weight.format is not Format.Q4I or weight.num_inputs <= _SHORT_INPUTS or (num_waves <= 1.5 and not gated):
        return 4
    return 8 if gated and num_waves > 4 and tokens < 64 else 6  # two blocks must fit an SM


def _aside_rings(weight: Matrix, tokens: int, gated: bool) -> tuple[int, int]:
    """Their number and depth. The routed experts need the room: 5 to 10 us a layer."""
    if gated:
        return 40 if tokens <= 16 else 80, 3 if tokens == 64 else 5
    return 80, 3 if tokens <= 16 and weight.num_inputs <= 4096 else 5


def _dense_split(weight: Matrix, num_tiles: int, tokens: int) -> int:
    if tokens <= 16:
        return round(120 / num_tiles)
    # Such a block fills an SM, and the clusters of more than 108 may need a second wave.
    return min(cdiv(80, num_tiles), 108 // num_tiles, cdiv(weight.num_inputs, 1280))


def _dense_stages(weight: Matrix, num_waves: float, tokens: int) -> int:
    if num_waves > 1:
        return 6 if tokens == 8 else 4
    return 8 if tokens == 8 and len(weight.data) > 1 else 5  # the output groups fill their rings during attention


def tiled_gemm(
    x: Rows | Tensor,
    weight: Matrix,
    out: Tensor,
    tiling: Tiling,
    lists: Lists | None = None,
    limit: float | None = None,
    *,
    exchange: Exchange | None = None,
    window: Window | None = None,
) -> None:
    """See `gemm.linear_gpu.gemm`."""
    quantizes, split, dispatches = isinstance(x, Tensor), tiling.split, exchange is not None and limit is not None
    assert not quantizes or tiling.quantizes(weight)
    assert split == 1 or not (exchange or window)
    num_tokens, num_chosen = (len(out), 1) if lists is None else lists.factors.shape
    batch, num_units, num_records, record_bytes = weight.data.shape
    load_kernel = partial(
        nvrtc.load_kernel,
        SOURCE,
        "tiled_gemm" if lists is None else "tiled_experts",
        FP4=weight.format is Format.Q4I,
        GATED=limit is not None,
        LANE_EXPERTS=0 if lists is None else cdiv(batch, 32),
        RAGGED=weight.num_inputs % 128 != 0,
        CONSUMERS=tiling.consumers,
        EXCHANGE=exchange is not None,
        HELD_CHUNKS=cdiv(tiling.num_held_blocks(weight), 2) if quantizes else 0,
        NORMS=window is not None,
    )
    if tiling.consumers == 2:  # a wide tile may serve only sizes that warm-up steps over, so they are loaded together
        for tokens in _WIDE_TILES:
            load_kernel(TOKENS=tokens)
    kernel = load_kernel(TOKENS=tiling.tokens)
    num_tiles = _num_tiles(weight, tiling.tokens, tiling.consumers, num_tokens, lists)
    wide_grid = 1, min(num_tiles, nvrtc.num_sms(out.device))
    grid = wide_grid if tiling.consumers == 2 else (split, num_units, num_tiles // num_units)
    shared_bytes = (  # `struct Memory`
        (tiling.num_held_blocks(weight) if quantizes else tiling.stages) * tiling.tokens * 128
        + tiling.stages * tiling.consumers * 4 * record_bytes
        + (split > 1) * cdiv(tiling.tokens // 4, split) * split * 2048
        + (32 * tiling.tokens + 320)
    )
    problem = Problem(
        weights=weight.data,
        weight_scales=weight.scales,
        shifts=weight.shifts,
        x=x if isinstance(x, Tensor) else x.values,
        x_scales=None if isinstance(x, Tensor) else x.scales,
        out=out,
        counts=lists.counts if lists else None,
        pairs=lists.pairs if lists else None,
        factors=lists.factors if lists else None,
        num_tokens=num_tokens,
        batch=batch,
        num_units=num_units,
        num_inputs=weight.num_inputs,
        width=out.shape[-1] // (batch if lists is None else 1),
        num_chosen=num_chosen,
        shift_span=0 if weight.shifts is None else (num_records // weight.shifts.shape[2]).bit_length() - 1,
        stages=tiling.stages,
        once=tiling.once,
        holds=tiling.holds,
        ahead=tiling.ahead,
        settled=lists is not None and lists.settled,
        limit=limit or 0.0,
    )
    threads = 384 if tiling.consumers == 2 else 192 + 32 * (dispatches - (quantizes and window is None))
    structs = problem, exchange or absent(Exchange), window or absent(Window)
    kernel.launch(grid, threads, shared_bytes, *structs, cluster=split)
