"""What a rank needs on its GPU beside the weights and the KV cache, estimated without torch."""

from finback.config.mega_buffer import deep_gemm_bytes, suits_deep_gemm
from finback.config.server import Config
from finback.config.vision import CACHED_IMAGES

GIB = 2**30

# The room left beside the pools on a GPU. Activations count twice: in the graphs' pool and for eager steps.
FIXED_RESERVE_BYTES = 3 * GIB  # graph executables, kernel code, library workspaces and the indexer's scratch
ACTIVATION_BYTES_PER_CHANNEL = 80  # for each token and hidden channel; V4.1's live tensors peak at 76
GATHERED_BYTES_PER_CHANNEL = 4  # the same for each expert that a token of another attention group chooses
LOGIT_BYTES = 12  # for each decode row and vocabulary entry: logits, a copy of the scored rows and their logprobs
SAMPLER_BYTES = 8  # for each request and vocabulary entry: penalty counts and biases
MOVE_BYTES = 64 * 2**20  # of experts that a rank sends at a time when they move, and as much that it receives
EXECUTABLE_BYTES = 8_000_000  # the driver's copy of a graph: on an H100 the slice's 41 took 0.32 GB more than 1
OWN_LOGIT_BYTES = 4  # of `LOGIT_BYTES`, what a graph holds; logprobs are eager
# For each patch in the image tower, in values of the model's type. At the released size live tensors take 77%.
TOWER_VALUES_PER_INNER_CHANNEL, TOWER_VALUES_PER_CHANNEL = 3, 10
# Allowances for what the driver keeps and CUDA's context, and for NCCL's buffers.
DRIVER_BYTES, NCCL_BYTES = 5 * GIB // 4, GIB


def reserved_bytes(config: Config, total_bytes: int) -> int:
    """What the pools leave free on a device of `total_bytes`."""
    cells = config.max_running_requests * config.model.vocab_size
    if config.mem_fraction_static is not None:
        return int((1 - config.mem_fraction_static) * total_bytes) + cells * SAMPLER_BYTES + crossing_bytes(config)
    reserve = FIXED_RESERVE_BYTES + 2 * activation_bytes(config) + image_bytes(config) + crossing_bytes(config)
    return reserve + cells * (LOGIT_BYTES * config.verify_width + SAMPLER_BYTES)


def system_bytes(config: Config, *, has_deep_gemm: bool) -> int:
    """The driver's, and the buffers for communication. `has_deep_gemm` says that the card runs that library."""
    exchange_bytes = deep_gemm_bytes if has_deep_gemm and suits_deep_gemm(config) else _recv_buffer_bytes
    return DRIVER_BYTES + NCCL_BYTES * (config.ranks_per_replica > 1) + exchange_bytes(config)


def activation_bytes(config: Config) -> int:
    """What a full chunk may allocate, at any context length."""
    settings = config.model.settings
    num_foreign_pairs = (config.attn_dp_size - 1) * (settings.get("num_experts_per_tok") or 0)
    per_channel = ACTIVATION_BYTES_PER_CHANNEL + num_foreign_pairs * GATHERED_BYTES_PER_CHANNEL
    return config.max_step_tokens * settings["hidden_size"] * per_channel


def crossing_bytes(config: Config) -> int:
    """A pipeline stage's buffers for a full chunk: one received, one written, and one on its way to the next stage."""
    if config.pp_size == 1:
        return 0
    settings = config.model.settings
    width = (settings.get("hc_mult", 1) + 1) * settings["hidden_size"]  # the streams, and an allowance for the rest
    return 3 * config.max_step_tokens * width * _value_bytes(config)


def image_bytes(config: Config) -> int:
    """The tower's peak, the cache of its results with one more, and a step's vectors."""
    if config.vision is None:
        return 0
    num_vectors = (CACHED_IMAGES + 1) * config.vision.max_image_tokens + config.max_step_tokens
    return tower_bytes(config) + num_vectors * config.model.settings["hidden_size"] * _value_bytes(config)


def tower_bytes(config: Config) -> int:
    """What the image tower may allocate for the largest image."""
    vision = config.vision
    assert vision is not None
    inner, width = vision.intermediate_size, vision.hidden_size
    per_patch = TOWER_VALUES_PER_INNER_CHANNEL * inner + TOWER_VALUES_PER_CHANNEL * width
    return vision.max_image_tokens * vision.downsample_ratio**2 * per_patch * _value_bytes(config)


def _value_bytes(config: Config) -> int:
    return 4 if config.dtype == "float32" else 2


def step_bytes(config: Config) -> tuple[int, int]:
    """The graphs' pool, and what eager steps and the sampler take beside it."""
    activations, cells = activation_bytes(config), config.max_running_requests * config.model.vocab_size
    largest_bucket = max((0, *config.cuda_graph_bs_prefill, *config.decode_buckets))
    graph_logits = max(config.decode_buckets, default=0) * config.model.vocab_size * OWN_LOGIT_BYTES
    eager_logits = cells * config.verify_width * (LOGIT_BYTES - OWN_LOGIT_BYTES)
    graph_bytes = activations * largest_bucket // config.max_step_tokens + graph_logits
    graph_bytes += _num_graphs(config) * EXECUTABLE_BYTES
    in_transit = crossing_bytes(config) + (2 * MOVE_BYTES if config.places_experts else 0)
    return graph_bytes, activations + eager_logits + cells * SAMPLER_BYTES + image_bytes(config) + in_transit


def _num_graphs(config: Config) -> int:
    """The drafter's, which are a few layers deep, are left out."""
    prefill = config.cuda_graph_bs_prefill
    return len(prefill) + len(config.cuda_graph_bs_tail if prefill else ()) + len(config.decode_buckets)


def _recv_buffer_bytes(config: Config) -> int:
    """MegaMoE's symmetric buffer: every rank's rows in FP8, and a BF16 result for each choice of this rank's."""
    if config.moe_a2a_backend != "megamoe" or config.tp_size == 1:
        return 0
    settings, num_rows = config.model.settings, config.max_step_tokens // config.attn_tp_size
    return num_rows * settings["hidden_size"] * (config.tp_size + 2 * (settings.get("num_experts_per_tok") or 0))
