"""Launches the Hopper kernels of sparse attention, and divides the work to suit the number of queries."""

import functools
import math
from typing import NamedTuple

from torch import Tensor

from finback_kernels.attention.sparse_attention import Entries, Keys, PagedKeys, format_of
from finback_kernels.formats import Format, Records, Rows
from finback_kernels.gpu import nvrtc
from finback_kernels.gpu.arguments import Pointer

SOURCE, FEW_SOURCE = "sparse_attention.cu", "sparse_attention_few.cu"
SHARED_BYTES_PER_SM = 228 * 1024
PLANNED_ENTRIES = 512  # paged entries have no bound, and are divided as if there were this many
MAX_HELD_TILES = 5  # of `attend_few`: each is 128 keys of a list, and 16 registers


class Parameters(NamedTuple):
    """Those of `sparse_attention.cu`, which takes them one by one."""

    q: Tensor
    rope: Tensor
    sink: Tensor
    window_codes: Tensor
    window_scales: Tensor
    window_slots: Tensor
    entry_codes: Tensor
    entry_scales: Tensor
    entry_slots: Tensor
    values: Tensor
    scales: Tensor
    num_items: int
    positions: Pointer
    req_indices: Pointer
    table_stride: int


class FewArguments(NamedTuple):
    """`Arguments` in `sparse_attention_few.cu`."""

    q: Tensor
    rope: Tensor
    sink: Tensor
    window: Records
    window_slots: Tensor
    entries: Records
    entry_slots: Tensor
    values: Tensor
    scales: Tensor


class AttentionConfig(NamedTuple):
    heads: int
    group_heads: int
    dim: int
    rotated: int
    window: int
    entries: int
    q8_entries: bool = False
    ratio: int = 0  # of paged entries
    page_entries: int = 0

    @classmethod
    def of(cls, q: Tensor, rope: Tensor, window: Keys, entries: Entries, num_groups: int) -> "AttentionConfig":
        _, heads, dim = q.shape
        sizes = (heads, heads // num_groups, dim, 2 * rope.shape[-1], window.slots.shape[1])
        if entries is None:
            return cls(*sizes, 0)
        is_q8 = format_of(entries.cache, dim) is Format.Q8
        if isinstance(entries, PagedKeys):
            return cls(*sizes, PLANNED_ENTRIES, is_q8, entries.ratio, entries.page_size // entries.ratio)
        return cls(*sizes, entries.slots.shape[1], is_q8)

    def constants(self) -> dict[str, int]:
        return {
            "ALL_HEADS": self.heads,
            "GROUP_HEADS": self.group_heads,
            "ROTATED": self.rotated,
            "WINDOW": self.window,
            "ENTRIES": self.entries,
            "Q8_ENTRIES": self.q8_entries,
            "RATIO": self.ratio,
            "PAGE_ENTRIES": self.page_entries,
        }


class Plan(NamedTuple):
    """A block takes `heads` heads of a query and every `splits`-th round of 64 keys per warpgroup."""

    heads: int
    warpgroups: int
    splits: int

    @property
    def shared_bytes(self) -> int:
        """The size of the kernel's `Shared`, which checks it."""
        weights_or_output = 512 if self.heads == 64 else 128 * self.warpgroups
        return 65536 * self.warpgroups + (weights_or_output + 1056) * self.heads + 1024

    @property
    def resident_blocks(self) -> int:
        return SHARED_BYTES_PER_SM // (self.shared_bytes + 1024)

    def num_rounds(self, config: AttentionConfig) -> int:
        return sum(-(-count // (64 * self.warpgroups)) for count in (config.window, config.entries))

    def fits(self, config: AttentionConfig) -> bool:
        return (
            config.dim == 512
            and config.rotated in range(8, 129, 8)
            and config.heads % self.heads == self.heads % config.group_heads == 0
            and self.splits <= self.num_rounds(config) <= 32
            and (self.heads < 64 or (config.window <= 128 and not config.q8_entries))
        )

    def constants(self, config: AttentionConfig) -> dict[str, int]:
        return config.constants() | {
            "HEADS": self.heads,
            "WARPGROUPS": self.warpgroups,
            "SPLITS": self.splits,
            "RESIDENT_BLOCKS": self.resident_blocks,
            "SHARED_BYTES": self.shared_bytes,
        }


# Each plan with the most items per SM at which it is the fastest. Few queries fill the GPU only when their
# heads and keys are divided, but a block with fewer heads expands the same keys for less.
PLANS = (
    (Plan(8, 1, 5), 0.5),
    (Plan(16, 2, 2), 0.5),
    (Plan(32, 2, 2), 0.5),
    (Plan(32, 2, 1), 1),
    (Plan(64, 2, 1), math.inf),
    (Plan(32, 2, 1), math.inf),
    (Plan(16, 1, 1), math.inf),
    (Plan(8, 1, 1), math.inf),
)


@functools.lru_cache(maxsize=64)
def choose_plan(config: AttentionConfig, num_queries: int, num_sms: int) -> Plan | None:
    """None if the kernel does not serve this shape."""
    for plan, limit in PLANS:
        plan = plan._replace(splits=min(plan.splits, plan.num_rounds(config)))
        if plan.fits(config) and num_queries * config.heads <= limit * num_sms * plan.heads:
            return plan
    return None


def fits(config: AttentionConfig, q: Tensor, settled: bool) -> bool:
    return choose_plan(config, len(q), nvrtc.num_sms(q.device)) is not None


def attend(
    q: Tensor, rope: Tensor, window: Keys, entries: Entries, sink: Tensor, out: Rows, plan: Plan | None = None
) -> None:
    """Fills `out`, by default with the fastest plan. Every tensor is contiguous."""
    config = AttentionConfig.of(q, rope, window, entries, out.scales.shape[1])
    plan = plan or choose_plan(config, len(q), nvrtc.num_sms(q.device))
    assert plan is not None
    num_items = len(q) * config.heads // plan.heads
    wave = plan.resident_blocks * nvrtc.num_sms(q.device)
    num_blocks = num_items * plan.splits if plan.splits > 1 else min(num_items, wave)
    entries = entries or window  # unread, but the kernel needs pointers
    cache, slots = entries[0], entries[1]
    paged = entries if isinstance(entries, PagedKeys) else None
    parameters = Parameters(
        q=q,
        rope=rope,
        sink=sink,
        window_codes=window.cache.codes,
        window_scales=window.cache.scales,
        window_slots=window.slots,
        entry_codes=cache.codes,
        entry_scales=cache.scales,
        entry_slots=slots,
        values=out.values,
        scales=out.scales,
        num_items=num_items,
        positions=paged.positions if paged else None,
        req_indices=paged.req_indices if paged else None,
        table_stride=slots.stride(0) if paged else 0,
    )
    kernel = nvrtc.load_kernel(SOURCE, "sparse_attention", **plan.constants(config))
    kernel.launch((num_blocks,), 128 * plan.warpgroups, plan.shared_bytes, *parameters, cluster=plan.splits)


def fits_few(config: AttentionConfig, q: Tensor, settled: bool) -> bool:
    """Whether `attend_few` serves the shape and is the fastest. It takes a block for each head of each query."""
    return (
        config.dim == 512
        and config.rotated in range(8, 129, 8)
        and config.heads % 8 == 8 % config.group_heads == config.ratio == 0
        and -(-config.window // 128) + -(-config.entries // 128) <= MAX_HELD_TILES
        and len(q) * config.heads <= (2 if settled else 1) * nvrtc.num_sms(q.device)
    )


def attend_few(q: Tensor, rope: Tensor, window: Keys, entries: Entries, sink: Tensor, out: Rows, settled: bool) -> None:
    """Fills `out`. Every tensor is contiguous."""
    config = AttentionConfig.of(q, rope, window, entries, out.scales.shape[1])
    cache, slots = (entries or window)[:2]
    nvrtc.load_kernel(FEW_SOURCE, "sparse_attention_few", **config.constants()).launch(
        (len(q) * config.heads,),
        256,
        0,
        FewArguments(
            q=q,
            rope=rope,
            sink=sink,
            window=window.cache,
            window_slots=window.slots,
            entries=cache,
            entry_slots=slots,
            values=out.values,
            scales=out.scales,
        ),
        settled,
        cluster=8,
    )
