"""One GPU's memory under a launch. The pools are sized by the server's own code, and the rest is estimated."""

from collections.abc import Callable

import msgspec

from finback.config import Config
from finback.config.memory import step_bytes, system_bytes
from finback.messages.plans import Capacity
from finback.planning.outline import META, Outline
from finback.scheduler.core import usable_requests
from finback.worker import sizing
from finback.worker.sizing import Memory
from finback.worker.tables import Tables

# Of the weights: what torch's allocator rounds them up by. `test_weight_memory.py` checks it.
LOADING_GAPS = 0.005
USEFUL_TOKENS = 32_768  # a launch should have room for a request this long, if the model can take one


class Budget(msgspec.Struct, frozen=True, kw_only=True):
    gpu_bytes: int
    weight_bytes: int
    engram_bytes: int
    host_engram_bytes: int  # for each node
    system_bytes: int
    graph_bytes: int
    working_bytes: int
    cache_bytes: int = 0
    host_cache_bytes: int = 0  # for each node
    token_capacity: int = 0  # of each attention group, as is the next
    max_running_requests: int = 0
    max_request_tokens: int = 0
    problem: str | None = None

    @property
    def total_bytes(self) -> int:
        held = self.weight_bytes + self.engram_bytes + self.cache_bytes
        return held + self.graph_bytes + self.working_bytes + self.system_bytes

    @property
    def overflows(self) -> bool:
        """Unlike a cache that is only smaller than was asked for, this ends a launch or a step."""
        return not self.token_capacity or self.total_bytes > self.gpu_bytes


def draw_up(config: Config, outlines: list[Outline], gpu_bytes: int) -> list[Budget]:
    """One for each pipeline stage. They all take the smallest pools that any has room for."""
    budgets = [_without_cache(config, outline, gpu_bytes) for outline in outlines]
    offers = [_offer(config, outline, budget) for outline, budget in zip(outlines, budgets, strict=True)]
    capacities = [msgspec.structs.astuple(offer) for offer in offers if isinstance(offer, Capacity)]
    if len(capacities) < len(offers):
        problems = (None if isinstance(offer, Capacity) else offer for offer in offers)
        return [msgspec.structs.replace(budget, problem=text) for budget, text in zip(budgets, problems, strict=True)]
    capacity = Capacity(*map(min, zip(*capacities, strict=True)))
    return [_with_cache(config, outline, budget, capacity) for outline, budget in zip(outlines, budgets, strict=True)]


def fullest(budgets: list[Budget]) -> Budget:
    """The pipeline stage that decides whether a launch fits, with the host memory of them all."""
    return msgspec.structs.replace(
        max(budgets, key=lambda budget: (budget.problem is not None, budget.total_bytes)),
        host_engram_bytes=sum(budget.host_engram_bytes for budget in budgets),
        host_cache_bytes=sum(budget.host_cache_bytes for budget in budgets) // len(budgets),
    )


def _without_cache(config: Config, outline: Outline, gpu_bytes: int) -> Budget:
    on_host = config.engram_placement == "cpu"
    graph_bytes, working_bytes = step_bytes(config)
    return Budget(
        gpu_bytes=gpu_bytes,
        weight_bytes=outline.weight_bytes,
        engram_bytes=0 if on_host else outline.engram_bytes,
        host_engram_bytes=outline.engram_bytes if on_host else 0,
        system_bytes=system_bytes(config, has_deep_gemm=outline.has_deep_gemm),
        graph_bytes=graph_bytes,
        working_bytes=working_bytes,
    )


def _offer(config: Config, outline: Outline, budget: Budget) -> Capacity | str:
    """The pools that a rank has room for, or why it has none."""
    free_bytes = budget.gpu_bytes - budget.weight_bytes - budget.engram_bytes - budget.system_bytes
    if free_bytes <= 0:
        return "the weights alone fill the GPU"
    memory = Memory(budget.gpu_bytes, free_bytes - round(LOADING_GAPS * outline.weight_bytes))
    try:
        return sizing.size_pools(config, memory, outline.page_bytes)
    except sizing.NoRoomError:
        return "no memory is left for the cache"


def _with_cache(config: Config, outline: Outline, budget: Budget, capacity: Capacity) -> Budget:
    table_bytes = Tables(config, capacity, META).buffer.nbytes
    pages = outline.page_bytes  # each pool has a page for padding
    budget = msgspec.structs.replace(
        budget,
        cache_bytes=(capacity.num_pages + 1) * pages.main + (capacity.num_window_pages + 1) * pages.window,
        host_cache_bytes=sizing.host_cache_bytes(config, capacity, pages),
        working_bytes=budget.working_bytes + sizing.staging_bytes(config) + table_bytes,
        token_capacity=capacity.num_pages * config.page_size,
        max_running_requests=usable_requests(config, capacity),
        max_request_tokens=sizing.context_limit(config, capacity),
    )
    return msgspec.structs.replace(budget, problem=_problem(config, budget))


def has_room(config: Config, budget: Budget) -> bool:
    """Whether the cache holds a request of a useful length."""
    wanted = min(USEFUL_TOKENS, config.context_length, config.max_total_tokens or USEFUL_TOKENS)
    return budget.token_capacity + config.page_size > wanted and budget.token_capacity > 0


def fit(choices: list[Config], budget: Callable[[Config], Budget], *, places_engram: bool) -> Config:
    """Settles what the flags leave to the GPUs' memory. `choices` have ever smaller chunks, after the default."""
    if places_engram and not has_room(choices[0], budget(choices[0])):
        choices = [msgspec.structs.replace(config, engram_placement="cpu") for config in choices]
    default, *smaller = choices
    if not smaller or not budget(default).overflows:
        return default
    fitting = [config for config in smaller if not budget(config).overflows]
    roomy = [config for config in fitting if has_room(config, budget(config))]
    return (roomy or fitting[-1:] or [default])[0]


def _problem(config: Config, budget: Budget) -> str | None:
    if budget.total_bytes > budget.gpu_bytes:
        return "the cache leaves too little for graphs and activations"
    if config.max_total_tokens and budget.token_capacity + config.page_size <= config.max_total_tokens:
        return f"the cache holds fewer tokens than --max-total-tokens {config.max_total_tokens}"
    return None
