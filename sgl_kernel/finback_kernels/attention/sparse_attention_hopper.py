"""Launches the Hopper kernels of sparse attention, and divides the work to suit the number of queries."""

import functools
import math
from typing import NamedTuple

from torch import Tensor

from finback_kernels.attention import wide
from finback_kernels.attention.sparse_attention import Entries, Keys, PagedKeys, format_of
from finback_kernels.formats import Format, Records, Rows
from finback_kernels.gpu import cards, nvrtc
from finback_kernels.gpu.arguments import Pointer
from finback_kernels.libraries.joined_records import joined_stride

SOURCE, FEW_SOURCE, WIDE_SOURCE = "sparse_attention.cu", "sparse_attention_few.cu", "sparse_attention_wide.cu"
SHARED_BYTES_PER_SM = 228 * 1024
PLANNED_ENTRIES = 512  # paged entries have no bound, and are divided as if there were this many
MAX_HELD_TILES = 5  # of `attend_few`: each is 128 keys of a list, and 16 registers


class Call(NamedTuple):
    """The inputs of `sparse_attention`. Every tensor is contiguous."""

    q: Tensor
    rope: Tensor
    window: Keys
    entries: Entries
    sink: Tensor
    norm_eps: float | None = None


class Arguments(NamedTuple):
    """`Arguments` in `sparse_attention_arguments.cuh`."""

    q: Tensor
    rope: Tensor
    sink: Tensor
    window: Records
    window_slots: Tensor
    entries: Records
    entry_slots: Tensor
    values: Tensor
    scales: Tensor
    positions: Pointer
    req_indices: Pointer
    table_stride: int
    num_items: int
    norm_eps: float

    @classmethod
    def of(cls, call: Call, out: Rows, num_items: int) -> "Arguments":
        entries = call.entries or call.window  # unread, but the kernel needs pointers
        paged = entries if isinstance(entries, PagedKeys) else None
        return cls(
            q=call.q,
            rope=call.rope,
            sink=call.sink,
            window=call.window.cache,
            window_slots=call.window.slots,
            entries=entries.cache,
            entry_slots=entries[1],
            values=out.values,
            scales=out.scales,
            positions=paged.positions if paged else None,
            req_indices=paged.req_indices if paged else None,
            table_stride=paged.page_table.stride(0) if paged else 0,
            num_items=num_items,
            norm_eps=call.norm_eps or 0.0,
        )


class AttentionConfig(NamedTuple):
    heads: int
    group_heads: int
    dim: int
    rotated: int
    window: int
    entries: int
    normed: bool = False
    q8_entries: bool = False
    ratio: int = 0  # of paged entries
    page_entries: int = 0
    joined: bool = False  # see `joined_records`. Only `attend_few` reads those

    @classmethod
    def of(cls, call: Call, num_groups: int) -> "AttentionConfig":
        (_, heads, dim), entries = call.q.shape, call.entries
        rotated, window = 2 * call.rope.shape[-1], call.window.slots.shape[1]
        config = cls(heads, heads // num_groups, dim, rotated, window, entries=0, normed=call.norm_eps is not None)
        config = config._replace(joined=joined_stride(call.window.cache) > 0)
        if entries is None:
            return config
        config = config._replace(q8_entries=format_of(entries.cache, dim) is Format.Q8)
        if isinstance(entries, PagedKeys):
            page_entries = entries.page_size // entries.ratio
            return config._replace(entries=PLANNED_ENTRIES, ratio=entries.ratio, page_entries=page_entries)
        return config._replace(entries=entries.slots.shape[1])

    @property
    def has_hopper_widths(self) -> bool:
        return self.dim == 512 and self.rotated in range(8, 129, 8)

    def constants(self) -> dict[str, int]:
        return {
            "ALL_HEADS": self.heads,
            "GROUP_HEADS": self.group_heads,
            "NORMED": self.normed,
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
        return 65536 * self.warpgroups + (128 * self.warpgroups + 1072) * self.heads + 1024

    @property
    def resident_blocks(self) -> int:
        return SHARED_BYTES_PER_SM // (self.shared_bytes + 1024)

    def num_rounds(self, config: AttentionConfig) -> int:
        return sum(-(-count // (64 * self.warpgroups)) for count in (config.window, config.entries))

    def fits(self, config: AttentionConfig) -> bool:
        return (
            config.has_hopper_widths
            and config.heads % self.heads == self.heads % config.group_heads == 0
            and self.splits <= self.num_rounds(config) <= 32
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


def _plan_for(config: AttentionConfig, q: Tensor) -> Plan | None:
    """Deterministic inference always takes that of many queries."""
    num_sms = nvrtc.num_sms(q.device)
    return choose_plan(config, 32 * num_sms if cards.is_deterministic(q.device) else len(q), num_sms)


def fits(config: AttentionConfig, q: Tensor, settled: bool) -> bool:
    return _plan_for(config, q) is not None


def attend(call: Call, out: Rows, plan: Plan | None = None) -> None:
    """Fills `out`, by default with the fastest plan."""
    config, num_sms = AttentionConfig.of(call, out.scales.shape[1]), nvrtc.num_sms(call.q.device)
    plan = plan or _plan_for(config, call.q)
    assert plan is not None
    num_items = len(call.q) * config.heads // plan.heads
    num_blocks = num_items * plan.splits if plan.splits > 1 else min(num_items, plan.resident_blocks * num_sms)
    nvrtc.load_kernel(SOURCE, "sparse_attention", **plan.constants(config)).launch(
        (num_blocks,), 128 * plan.warpgroups, plan.shared_bytes, Arguments.of(call, out, num_items), cluster=plan.splits
    )


def fits_wide(config: AttentionConfig, q: Tensor, settled: bool) -> bool:
    """Whether `attend_wide` serves the shape and is the fastest."""
    has_whole_groups = wide.HEADS % config.group_heads == 0
    return config.has_hopper_widths and has_whole_groups and wide.fits(q, config.entries, idle_limit=1 / 2)


def attend_wide(call: Call, out: Rows) -> None:
    """Fills `out`."""
    constants = AttentionConfig.of(call, out.scales.shape[1]).constants()
    wide.launch(WIDE_SOURCE, constants, call.q, out.values, Arguments.of(call, out, wide.num_items(call.q)))


def fits_few(config: AttentionConfig, q: Tensor, settled: bool) -> bool:
    """Whether `attend_few` serves the shape and is the fastest. It takes a block for each head of each query."""
    return (
        config.has_hopper_widths
        and config.heads % 8 == 8 % config.group_heads == config.ratio == 0
        and -(-config.window // 128) + -(-config.entries // 128) <= MAX_HELD_TILES
        and len(q) * config.heads <= (2 if settled else 1) * nvrtc.num_sms(q.device)
    )


def attend_few(call: Call, out: Rows, settled: bool) -> None:
    """Fills `out`."""
    config = AttentionConfig.of(call, out.scales.shape[1])
    num_blocks = len(call.q) * config.heads
    nvrtc.load_kernel(FEW_SOURCE, "sparse_attention_few", JOINED=config.joined, **config.constants()).launch(
        (num_blocks,), 256, 0, Arguments.of(call, out, num_blocks // 8), settled, cluster=8
    )
