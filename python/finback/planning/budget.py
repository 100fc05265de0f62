"""One GPU's memory under a launch. The pools are sized by the server's own code, and the rest is estimated."""

import msgspec

from finback.config import Config
from finback.planning.outline import META, Outline
from finback.scheduler.core import usable_rows
from finback.worker import sizing
from finback.worker.sizing import GIB, Memory
from finback.worker.tables import Tables

# Allowances for what the driver keeps and CUDA's context, and for NCCL's buffers.
DRIVER_BYTES, NCCL_BYTES = 5 * GIB // 4, GIB
# Of the weights: what torch's allocator rounds them up by once they are packed. `test_packing.py` checks it.
LOADING_GAPS = 0.005
EXECUTABLE_BYTES = 8_000_000  # the driver's copy of a graph: on an H100 the slice's 41 took 0.32 GB more than 1
OWN_LOGIT_BYTES = 4  # of `sizing.LOGIT_BYTES`, what a graph holds; logprobs are eager
USEFUL_TOKENS = 32_768  # a launch should have room for a request this long, if the model can take one


class Budget(msgspec.Struct, frozen=True, kw_only=True):
    gpu_bytes: int
    weight_bytes: int  # at most, whatever their scales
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


def draw_up(config: Config, outline: Outline, gpu_bytes: int) -> Budget:
    on_host = config.engram_placement == "cpu"
    graph_bytes, working_bytes = _step_bytes(config)
    communication_bytes = NCCL_BYTES + _recv_buffer_bytes(config) if config.tp_size > 1 else 0
    budget = Budget(
        gpu_bytes=gpu_bytes,
        weight_bytes=outline.weight_bytes + outline.spread_bytes,
        engram_bytes=0 if on_host else outline.engram_bytes,
        host_engram_bytes=outline.engram_bytes if on_host else 0,
        system_bytes=DRIVER_BYTES + communication_bytes,
        graph_bytes=graph_bytes,
        working_bytes=working_bytes,
    )
    free_bytes = gpu_bytes - budget.weight_bytes - budget.engram_bytes - budget.system_bytes
    if free_bytes <= 0:
        return msgspec.structs.replace(budget, problem="the weights alone fill the GPU")
    memory = Memory(gpu_bytes, free_bytes - round(LOADING_GAPS * outline.weight_bytes))
    try:
        capacity = sizing.size_pools(config, memory, outline.page_bytes)
    except sizing.NoRoomError:
        return msgspec.structs.replace(budget, problem="no memory is left for the cache")
    pages = outline.page_bytes  # each pool has a page for padding
    budget = msgspec.structs.replace(
        budget,
        cache_bytes=(capacity.num_pages + 1) * pages.main + (capacity.num_window_pages + 1) * pages.window,
        host_cache_bytes=sizing.host_cache_bytes(config, capacity, pages),
        working_bytes=working_bytes + sizing.staging_bytes(config) + Tables(config, capacity, META).buffer.nbytes,
        token_capacity=capacity.num_pages * config.page_size,
        max_running_requests=usable_rows(config, capacity),
        max_request_tokens=sizing.context_limit(config, capacity),
    )
    return msgspec.structs.replace(budget, problem=_problem(config, budget))


def has_room(config: Config, budget: Budget) -> bool:
    """Whether the cache holds a request of a useful length."""
    wanted = min(USEFUL_TOKENS, config.context_length, config.max_total_tokens or USEFUL_TOKENS)
    return budget.token_capacity + config.page_size > wanted and budget.token_capacity > 0


def _step_bytes(config: Config) -> tuple[int, int]:
    """The graphs' pool, and what eager steps and the sampler take beside it."""
    activations, cells = sizing.activation_bytes(config), config.max_running_requests * config.model.vocab_size
    largest_bucket = max((0, *config.cuda_graph_bs_prefill, *config.decode_buckets))
    graph_logits = max(config.decode_buckets, default=0) * config.model.vocab_size * OWN_LOGIT_BYTES
    eager_logits = cells * config.verify_width * (sizing.LOGIT_BYTES - OWN_LOGIT_BYTES)
    graph_bytes = activations * largest_bucket // config.max_step_tokens + graph_logits
    graph_bytes += _num_graphs(config) * EXECUTABLE_BYTES
    return graph_bytes, activations + eager_logits + cells * sizing.SAMPLER_BYTES


def _num_graphs(config: Config) -> int:
    """The drafter's, which are a few layers deep, are left out."""
    prefill = config.cuda_graph_bs_prefill
    return len(prefill) + len(config.cuda_graph_bs_tail if prefill else ()) + len(config.decode_buckets)


def _recv_buffer_bytes(config: Config) -> int:
    """MegaMoE's symmetric buffer: every rank's rows in FP8, and a BF16 result for each choice of this rank's."""
    if config.moe_a2a_backend != "megamoe":
        return 0
    settings, num_rows = config.model.settings, config.max_step_tokens // config.attn_tp_size
    return num_rows * settings["hidden_size"] * (config.tp_size + 2 * (settings.get("num_experts_per_tok") or 0))


def _problem(config: Config, budget: Budget) -> str | None:
    if budget.total_bytes > budget.gpu_bytes:
        return "the cache leaves too little for graphs and activations"
    if config.max_total_tokens and budget.token_capacity + config.page_size <= config.max_total_tokens:
        return f"the cache holds fewer tokens than --max-total-tokens {config.max_total_tokens}"
    return None
