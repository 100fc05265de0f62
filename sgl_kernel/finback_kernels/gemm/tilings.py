"""How a launch of `tiled_gemm.cu` is cut into tiles, and what its blocks then need."""

from typing import NamedTuple

from torch import Tensor

from finback_kernels.formats import Format, Matrix
from finback_kernels.gpu import cards, nvrtc
from finback_kernels.moe.router import Routing

_DENSE_TILES = (64, 96, 128, 160, 176, 192, 256)  # tokens
_MOST_UNPROMOTED_INPUTS, _RUN = 4096, 16  # a longer sum is made in runs of so many stages
_MAX_SPLIT = 8  # the largest portable cluster
_MAX_STAGES = 8
_SHARED_BYTES = 227 * 1024  # a block's most
_RUN_WRITER_BYTES = 4608  # for each warpgroup with a whole unit, under MegaMoE
_STAGING_BYTES = 2 * 32 * 272  # of a `HalvesWriter`
_MOST_SPLIT_TILES = 54  # with more, narrow blocks have no room for split-K
_SHORT_INPUTS = 512  # a tile of no more has four stages in all
_MAX_HELD_CHUNKS = 12  # of 8 BF16 inputs, in a lane's registers


def cdiv(a: int, b: int) -> int:
    """Triton's takes 3 us a call, which start-up's many launches would feel."""
    return -(-a // b)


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

    def mean_tokens(self, weight: Matrix) -> float:
        """That each of its experts can expect."""
        return self.factors.numel() / (len(weight.data) * self.num_shards)


class Tiling(NamedTuple):
    tokens: int  # the most in a tile
    consumers: int  # warpgroups; a narrow block has one
    stages: int
    split: int = 1  # split-K: the narrow blocks that share a tile
    once: bool = False  # each weight is read by one tile; the experts' wide blocks work that out themselves
    holds: bool = False  # the next kernel may start only after this one's wait for its predecessor
    ahead: int = 0  # stages fetched into L2 once the ring is first full; it slows the experts and long GEMMs
    units: int = 1  # of 128 outputs in a tile: one for each warpgroup, or one for two

    def num_held_blocks(self, weight: Matrix) -> int:
        """The most runs of 128 inputs in a block's share of K."""
        return cdiv(cdiv(weight.num_inputs, 128), self.split)

    def quantizes(self, weight: Matrix) -> bool:
        """Whether a GEMM without SwiGLU can take BF16 rows."""
        if cards.is_deterministic(weight.data.device):
            return False
        return self.tokens == 8 and self.num_held_blocks(weight) <= 2 * _MAX_HELD_CHUNKS

    def num_tiles(self, weight: Matrix, num_tokens: int, lists: Lists | None) -> int:
        """For routed experts this is an upper bound: the counts stay on the device."""
        batch, num_units = weight.data.shape[:2]
        num_rows = batch * cdiv(num_tokens, self.tokens)
        if lists is not None:
            num_pairs = lists.factors.numel()
            num_rows = min(num_rows, num_pairs, batch + num_pairs // self.tokens)
        return num_rows * cdiv(num_units, self.units)

    def stage_bytes(self, weight: Matrix) -> int:
        return 128 * self.tokens + self.units * 4 * weight.data.shape[3]

    def shared_bytes(self, weight: Matrix, *, routed: bool, quantizes: bool = False) -> int:
        """Adds up the block's `struct Memory`."""
        ring = self.stages * self.stage_bytes(weight)
        if self.consumers == 1:
            ring += quantizes * (self.num_held_blocks(weight) - self.stages) * 128 * self.tokens
            parts = (self.split > 1) * cdiv(self.tokens // 4, self.split) * self.split * 2048
            return ring + parts + 16 * self.tokens + 320
        if not routed:
            return ring + _STAGING_BYTES + 16 * 256 + 256
        num_plans = 4 if weight.format is Format.Q4I and self.units > 1 else 2
        return ring + num_plans * (20 * self.tokens + 16) + 512 + (self.units == 1) * _STAGING_BYTES


def wide_tiling(weight: Matrix, tokens: int, units: int, *, routed: bool) -> Tiling:
    """With all the stages that fit."""
    tiling = Tiling(tokens, consumers=max(units, 2), stages=0, units=units)
    room = _SHARED_BYTES - tiling.shared_bytes(weight, routed=routed) - (units > 1) * units * _RUN_WRITER_BYTES
    return tiling._replace(stages=min(room // tiling.stage_bytes(weight), _MAX_STAGES))


def choose_tiling(weight: Matrix, num_rows: int, lists: Lists | None, gated: bool, aside: bool) -> Tiling:
    num_tokens = num_rows if lists is None else len(lists.factors)
    num_sms = nvrtc.num_sms(weight.data.device)
    mean = num_tokens if lists is None else lists.mean_tokens(weight)
    holds = gated and lists is not None  # which settles the lists for the down projection
    most = min(num_tokens, mean + 2.5 * mean**0.5)  # an expert's count varies, and a second tile would read it again
    tokens = next((size for size in (8, 16, 32) if most <= size), 64)
    num_tiles = Tiling(tokens, consumers=1, stages=0).num_tiles(weight, num_tokens, lists)
    can_be_wide = weight.num_outputs % 16 == 0  # a `HalvesWriter` stores 16 bytes at a time
    if can_be_wide and lists is None and num_tokens > 64 and num_tiles > _MOST_SPLIT_TILES:
        return _dense_tiling(weight, num_tokens, num_sms)
    if can_be_wide and lists is not None and num_tiles > 2 * num_sms and (tiling := _experts_tiling(weight, mean)):
        return tiling._replace(holds=holds)
    if lists is not None:
        split, stages = round(120 / num_tiles), _routed_stages(weight, num_tiles / num_sms, tokens, gated)
        is_under_tp = weight.format is Format.Q4I and gated and weight.num_outputs <= 1024
        if is_under_tp and num_sms < num_tiles <= 1.5 * num_sms:
            split = 2  # a request's drafts: the few SMs with two whole tiles would hold up all the others
    elif aside:
        num_rings, stages = _aside_rings(weight, tokens, gated)
        split = round(num_rings / num_tiles)
    else:
        split, stages = _dense_split(weight, num_tiles, tokens), _dense_stages(weight, num_tiles / num_sms, tokens)
        holds = tokens == 8
    split = max(min(split, _MAX_SPLIT, weight.num_inputs // 640), 1)
    if cards.is_deterministic(weight.data.device):  # a block of the cluster for each of a wide block's runs
        split = cdiv(weight.num_inputs, 128) // run_stages(weight) if lists is None and promotes(weight) else 1
    tiling = Tiling(tokens, 1, stages, split, once=most <= tokens, holds=holds)
    is_short = num_tiles <= num_sms and tiling.num_held_blocks(weight) <= 2 * stages
    if lists is None and not aside and tokens > 16 and is_short:  # all its weights can arrive while it waits
        return tiling._replace(holds=True, ahead=stages)
    return tiling


def promotes(weight: Matrix) -> bool:
    """Whether a dense GEMM's wide blocks move their sums to float32 on the way."""
    return weight.num_inputs > _MOST_UNPROMOTED_INPUTS


def run_stages(weight: Matrix) -> int:
    """How often they do. Under deterministic inference the runs are equal, so that split-K can make the same ones."""
    if not cards.is_deterministic(weight.data.device):
        return _RUN
    num_stages = cdiv(weight.num_inputs, 128)
    runs = (num_stages // split for split in range(1, _MAX_SPLIT + 1) if num_stages % split == 0)
    return min(runs, key=lambda run: abs(run - _RUN))


def _dense_tilings(weight: Matrix) -> list[Tiling]:
    sizes = _DENSE_TILES[:-1] if promotes(weight) else _DENSE_TILES  # the largest has no registers for more sums
    return [wide_tiling(weight, tokens, 1, routed=False) for tokens in sizes]


def companions(weight: Matrix, tiling: Tiling, *, routed: bool) -> list[Tiling]:
    """Those to load with this one. Warm-up doubles its sizes, and may step over all that they serve."""
    if tiling.consumers > 1 and not routed:
        return _dense_tilings(weight)
    if tiling.units != 2 or weight.format is not Format.Q4I:
        return []
    shapes = [(96, 3)] if _is_sliced(weight) else [(96, 3), (256, 1)]
    return [wide_tiling(weight, *shape, routed=True) for shape in shapes]


def _is_sliced(weight: Matrix) -> bool:
    """Whether these experts are as narrow as TP leaves them."""
    return min(weight.num_inputs, weight.num_outputs) <= 1024


def _dense_tiling(weight: Matrix, num_tokens: int, num_sms: int) -> Tiling:
    def cycles(tiling: Tiling) -> float:
        stage = max(4 * tiling.tokens, 256 + 3 * tiling.tokens)  # of the tensor cores, or of shared memory
        tile = cdiv(weight.num_inputs, 128) * stage + 8 * tiling.tokens + 300
        return cdiv(tiling.num_tiles(weight, num_tokens, None), num_sms) * tile

    return min(_dense_tilings(weight), key=cycles)


def _experts_tiling(weight: Matrix, mean: float) -> Tiling | None:
    """As many units as have registers for nearly every expert's tokens, or None where narrow blocks are faster."""
    if weight.format is not Format.Q4I:
        return wide_tiling(weight, 160, 2, routed=True) if mean > 48 else None
    is_short = weight.num_inputs <= _SHORT_INPUTS  # the down projection under TP
    halves_are_low = 272 < mean <= 352 and not _is_sliced(weight)  # two tiles, each better with two units
    if mean > 152 and not is_short and not halves_are_low:
        return wide_tiling(weight, 256, 1, routed=True)
    if mean > 80:
        return wide_tiling(weight, 160, 2, routed=True)
    if mean > (48 if _is_sliced(weight) else 42):
        return wide_tiling(weight, 96, 3, routed=True)
    if mean > 0.25 and is_short:  # a block for each tile would spend longer starting than multiplying
        return wide_tiling(weight, 48, 4, routed=True)
    return None


# These were measured inside decode layers on an H100, since a kernel shares its SMs with the next.
# 80 to 120 deep rings fill the memory bus, and leave room for that one's.


def _routed_stages(weight: Matrix, num_waves: float, tokens: int, gated: bool) -> int:
    if num_waves <= 1:
        return 5
    if weight.format is not Format.Q4I or weight.num_inputs <= _SHORT_INPUTS:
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
        return 5 if tokens == 8 else 4
    # The output groups fill their rings during attention. With more stages, the output projection could not start.
    return 6 if tokens == 8 and len(weight.data) > 1 else 5
