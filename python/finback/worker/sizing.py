"""How many requests and pages a worker offers. Plain arithmetic, without torch."""

import logging
from dataclasses import dataclass

from finback.config import Config
from finback.config.memory import GIB, reserved_bytes
from finback.config.window import WindowShape, pages_for
from finback.errors import StartupError
from finback.messages.plans import Capacity

logger = logging.getLogger(__name__)

MAX_SLOTS = 2**30  # slots are int32
CPU_POOL_BYTES, CPU_POOL_TOKENS = GIB, 32_768
# Unless a flag asks for more, the main pool holds every request at full length this many times over.
MAX_CONTEXTS_PER_REQUEST = 4
DEFAULT_TAILS_PER_REQUEST = 4
# The most of the pools' memory that cached windows, and all windows, take by default.
DEFAULT_TAILS_SHARE, MAX_WINDOW_SHARE = 0.25, 0.75

STAGING_BYTES = 128 * 2**20  # the host tier's buffer on the device; gathering into it takes as much again
MAX_HOST_SHARE = 0.9  # of a node's available memory, for the host tiers of all its ranks


class NoRoomError(StartupError):
    """The device has no memory left for the pools."""


@dataclass(frozen=True)
class Memory:
    """The device once the weights are on it."""

    total_bytes: int
    free_bytes: int


@dataclass(frozen=True)
class PageBytes:
    main: int
    window: int


def size_pools(config: Config, memory: Memory, page_bytes: PageBytes) -> Capacity:
    padding_bytes = page_bytes.main + page_bytes.window
    budget = _pool_budget(config, memory) - padding_bytes - staging_bytes(config)
    wanted = _wanted_pages(config)
    max_num_reqs = min(config.max_running_requests, max(wanted, 1))

    if not config.model.window:
        num_window_pages = 0
    elif (ratio := config.swa_full_tokens_ratio) is not None:
        num_pages = min(wanted, int(budget / (page_bytes.main + ratio * page_bytes.window)))
        num_window_pages = max(int(num_pages * ratio), WindowShape.of(config).pages_per_request)
    else:
        num_window_pages = _window_pages(config, max_num_reqs, wanted, budget // page_bytes.window)
    # A pipeline stage may have no layer that uses the main pool.
    num_pages = min(wanted, (budget - num_window_pages * page_bytes.window) // max(page_bytes.main, 1))

    _check(config, memory, num_pages)
    if config.max_total_tokens is not None and num_pages < wanted:
        logger.warning(
            "Memory holds %d tokens, fewer than --max-total-tokens %d",
            num_pages * config.page_size,
            config.max_total_tokens,
        )
    host_pages = _host_pages(config, page_bytes, num_pages, num_window_pages)
    return Capacity(min(max_num_reqs, num_pages), num_pages, num_window_pages, *host_pages)


def host_cache_bytes(config: Config, capacity: Capacity, page_bytes: PageBytes) -> int:
    """What the host tiers of a node's ranks take together."""
    own = capacity.num_host_pages * page_bytes.main + capacity.num_host_window_pages * page_bytes.window
    return own * config.ranks_per_node


def check_host_memory(config: Config, needed_bytes: int, available_bytes: int) -> None:
    """Pinned memory cannot be swapped, and a host that it filled would kill some process without a word."""
    if needed_bytes > (most := MAX_HOST_SHARE * available_bytes):
        raise StartupError(
            f"the host KV cache needs {needed_bytes / 1e9:.1f} GB on this node, which has {available_bytes / 1e9:.1f} "
            f"GB available; pass a --hicache-size below {most / config.ranks_per_node / 1e9:.1f} (GB for each rank)"
        )


def staging_bytes(config: Config) -> int:
    return 2 * STAGING_BYTES if config.enable_hierarchical_cache and config.device == "cuda" else 0


def context_limit(config: Config, capacity: Capacity) -> int:
    """The longest sequence that can be served."""
    return min(config.context_length, capacity.num_pages * config.page_size)


def _pool_budget(config: Config, memory: Memory) -> int:
    # Pools are zeroed, and a host that they filled would kill some process without a word.
    most = memory.free_bytes if config.device == "cuda" else max(memory.free_bytes // 2, CPU_POOL_BYTES)
    if config.mem_fraction_static is not None:
        return min(memory.free_bytes - reserved_bytes(config, memory.total_bytes), most)
    if config.device == "cpu":
        # The modest default does not depend on the weights, which may have left little.
        return CPU_POOL_BYTES if config.max_total_tokens is None else most
    return memory.free_bytes - reserved_bytes(config, memory.total_bytes)


def _wanted_pages(config: Config) -> int:
    if config.max_total_tokens is not None:
        num_tokens = config.max_total_tokens
    elif config.mem_fraction_static is not None:
        num_tokens = MAX_SLOTS
    elif config.device == "cpu":
        num_tokens = CPU_POOL_TOKENS
    else:
        longest = max(config.context_length, config.page_size)
        num_tokens = MAX_CONTEXTS_PER_REQUEST * config.max_running_requests * longest
    return min(num_tokens, MAX_SLOTS) // config.page_size


def _window_pages(config: Config, max_num_reqs: int, num_main_pages: int, num_affordable: int) -> int:
    """Room for every running request's window, the chunks in flight, and the windows of cached prefixes."""
    shape = WindowShape.of(config)
    in_flight = (config.num_micro_batches + 1) * min(
        pages_for(config.chunked_prefill_size, config.page_size), num_main_pages
    )
    working = max_num_reqs * shape.pages_per_request + in_flight
    if not shape.cached:
        kept = 0
    elif config.swa_prefix_tails is not None:
        kept = config.swa_prefix_tails * (shape.reach_pages + 1)
    else:
        kept = max(DEFAULT_TAILS_PER_REQUEST * max_num_reqs * (shape.reach_pages + 1), in_flight)
        kept = min(kept, num_main_pages, int(num_affordable * DEFAULT_TAILS_SHARE))
    # The scheduler runs fewer requests and shorter chunks in a smaller pool, which beats not starting.
    if config.swa_prefix_tails is None:
        return max(shape.pages_per_request, min(working + kept, int(num_affordable * MAX_WINDOW_SHARE)))
    return working + kept


def _host_pages(config: Config, page_bytes: PageBytes, num_pages: int, num_window_pages: int) -> tuple[int, int]:
    """Each host pool is the same multiple of its device pool."""
    if not config.enable_hierarchical_cache:
        return 0, 0
    shape = WindowShape.of(config)
    num_window_pages *= shape.cached
    device_bytes = num_pages * page_bytes.main + num_window_pages * page_bytes.window
    ratio = config.hicache_size * 1e9 / max(device_bytes, 1) or config.hicache_ratio
    counts = int(ratio * num_pages), int(ratio * num_window_pages)
    if counts[0] < 1 or counts[1] < shape.reach_pages * shape.cached:
        flag = f"--hicache-size {config.hicache_size:g}" if config.hicache_size else f"--hicache-ratio {ratio:g}"
        raise StartupError(f"{flag} leaves the host KV cache too small for one prefix hit; raise it")
    return counts


def _check(config: Config, memory: Memory, num_pages: int) -> None:
    if config.max_total_tokens is not None and config.max_total_tokens < config.page_size:
        raise StartupError(
            f"--max-total-tokens {config.max_total_tokens} is less than one page; raise it to {config.page_size} "
            "or more, or lower --page-size"
        )
    if num_pages < 1:
        verb = "set" if config.mem_fraction_static is None else "raise"
        tails = f", --swa-prefix-tails ({config.swa_prefix_tails})" if config.swa_prefix_tails else ""
        raise NoRoomError(
            f"too little memory for the cache: {max(memory.free_bytes, 0) / GIB:.1f} of {memory.total_bytes / GIB:.1f} "
            f"GiB is free after the weights; {verb} --mem-fraction-static, or lower --max-running-requests "
            f"({config.max_running_requests}){tails} or --chunked-prefill-size ({config.chunked_prefill_size})"
        )
