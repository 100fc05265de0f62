"""Which launches DeepGEMM's MegaMoE may serve, and the size of its buffers, which it tells only on its GPU."""

from finback.config.server import Config
from finback.config.weight_formats import has_nvfp4_experts

_ROW_ALIGNMENT, _LARGEST_TILE = 1920, 240
_SIGNAL_BYTES = 21 * 2**20
_MOST_RINGED_TOKENS = 5760  # of a rank. Beyond this, the buffer has a row for every choice that could arrive
_RING_SLACK_TILES = 32  # an allowance for those that the SMs have in flight


def suits_deep_gemm(config: Config) -> bool:
    """Whether the launch asks for MegaMoE, of routed experts that `config.json` says are MXFP4."""
    settings = config.model.settings
    formats = config.model.settings.get("quantization_config")
    is_asked = config.moe_a2a_backend == "megamoe" and config.tp_size > 1 and config.dtype == "bfloat16"
    if not (is_asked and config.model.traits.has_fp4_experts and isinstance(formats, dict)):
        return False
    return not has_nvfp4_experts(settings) and "fp8" not in (settings.get("expert_dtype"), formats.get("expert_dtype"))


def deep_gemm_bytes(config: Config) -> int:
    """Layers share a buffer, but for a drafter's that have experts in other numbers."""
    settings, num_redundant = config.model.settings, config.ep_num_redundant_experts
    count, num_chosen = settings["n_routed_experts"], settings["num_experts_per_tok"]
    kinds = {(count, num_chosen)}
    if config.speculation and settings.get("dspark_n_routed_experts"):
        kinds.add((settings["dspark_n_routed_experts"], settings.get("dspark_num_experts_per_tok") or num_chosen))
    max_tokens = -(-config.max_step_tokens // config.attn_tp_size)
    widths = settings["hidden_size"], settings["moe_intermediate_size"]
    return sum(buffer_bytes(config.tp_size, each + num_redundant, max_tokens, k, *widths) for each, k in kinds)


def _aligned(num_rows: int) -> int:
    return num_rows + -num_rows % _ROW_ALIGNMENT


def buffer_bytes(
    num_ranks: int, num_experts: int, max_tokens: int, num_chosen: int, hidden_size: int, width: int
) -> int:
    """At most a little more than the library's own figure. `max_tokens` are one rank's in one call."""
    num_held, max_tokens = num_experts // num_ranks, _aligned(max_tokens)
    num_received = _aligned(num_ranks * max_tokens * min(num_chosen, num_held) + num_held * _LARGEST_TILE)
    num_rows = num_received
    if max_tokens <= _MOST_RINGED_TOKENS:  # a ring holds the rows by which the first GEMM may lead the second
        lead = abs(hidden_size - 2 * width) / max(hidden_size, 2 * width)
        num_rows = min(_aligned(int(lead * num_received) + _RING_SLACK_TILES * _LARGEST_TILE), num_received)
    row_bytes = (hidden_size + width) * 3 // 2 + 8  # both GEMMs' inputs, with scales padded for the smallest tile
    token_bytes = hidden_size * 33 // 32 + num_chosen * (2 * hidden_size + 16) + 4 * num_experts + 4
    return _SIGNAL_BYTES + 12 * num_received + num_rows * row_bytes + max_tokens * token_bytes
