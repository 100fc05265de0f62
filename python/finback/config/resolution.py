"""Fills in what the flags leave open, from the model and the device."""

import logging
import secrets
from typing import Any

import msgspec

from finback.config.balancing import check_balancing
from finback.config.choices import check_choices
from finback.config.determinism import check_determinism
from finback.config.device import has_cuda
from finback.config.disaggregation import check_disaggregation
from finback.config.drafting import resolve_speculation
from finback.config.environment import report_environment
from finback.config.files import SETTINGS_FILES, absent_shards, fetch_shards, locate
from finback.config.flags import EngramFlags, ServerArgs
from finback.config.graphs import with_graph_buckets
from finback.config.keys import resolve_keys
from finback.config.kv_events import resolve_kv_events
from finback.config.machine import check_machine, gpu_bytes
from finback.config.model import ModelConfig, read_model_config, read_vision_config
from finback.config.parsing import parse_flags
from finback.config.pipeline import resolve_partition
from finback.config.preflight import has_large_tables, may_overflow, preflight
from finback.config.server import Config
from finback.config.splits import resolve_sizes
from finback.config.storage import check_storage, resolve_storage
from finback.config.tls import check_tls, resolve_tls
from finback.config.tracing import check_tracing, resolve_tracing
from finback.config.weight_formats import check_variant, check_weight_format, has_nvfp4_experts
from finback.errors import StartupError

logger = logging.getLogger(__name__)

MIN_PAGE_SIZE = 16
STEP_TIME_BUDGET = 53.0  # milliseconds; at less, the late layers' weight reads slow a long prefill by over 30%
MAX_LOOPBACK_RANKS = 8
SMALLER_CHUNKS = (4096, 2048)  # of a replica, for GPUs that the default does not fit


def resolve_config(**flags: Any) -> Config:
    """Builds the config from SGLang's flags in snake case."""
    return resolve_flags(parse_flags(flags))


def resolve_flags(flags: ServerArgs) -> Config:
    """The config of a launch on this machine, with the model's weights in its folder."""
    report_environment(flags)
    config = settle_flags(flags)
    check_disaggregation(config)
    check_storage(flags)
    check_tls(config.tls)
    check_tracing(config.tracing)
    check_machine(config, flags.device)
    shards = () if config.load_format == "dummy" else absent_shards(flags)
    places_engram = leaves_engram_open(flags, config) and has_cuda()
    choices = chunk_choices(flags, config)
    is_tight = len(choices) > 1 and (size := gpu_bytes(config)) and may_overflow(config, size)
    if shards or places_engram or is_tight:
        config = preflight(choices, places_engram=places_engram)
    if note := chunk_note(choices[0], config):
        logger.info(note)
    if places_engram and config.engram_placement == "cpu":
        logger.info("Engram's tables do not fit on the GPUs beside the weights, so they go to host memory")
    if shards:  # last, so that a launch that is refused costs no download
        fetch_shards(shards, flags)
    return config


def leaves_engram_open(flags: ServerArgs, config: Config) -> bool:
    """Whether the tables' place depends on the GPUs' memory. `config` has them on the GPUs until that is known."""
    return not (flags.engram_config or EngramFlags()).placement and config.device == "cuda" and has_large_tables(config)


def chunk_choices(flags: ServerArgs, config: Config) -> list[Config]:
    """`config`, and the same with each smaller chunk that the flags leave open."""
    if flags.chunked_prefill_size is not None or config.device != "cuda" or not config.gpu_id_step:
        return [config]
    sizes = (max(1, size // config.attn_dp_size) for size in SMALLER_CHUNKS)
    smaller = (msgspec.structs.replace(config, chunked_prefill_size=size) for size in sizes)
    return [config, *(with_graph_buckets(each, flags) for each in smaller)]


def chunk_note(default: Config, chosen: Config) -> str:
    before, after = (config.chunked_prefill_size * config.attn_dp_size for config in (default, chosen))
    if before == after:
        return ""
    return f"Chunks of {before} tokens do not fit on these GPUs, so --chunked-prefill-size is {after}"


def settle_flags(flags: ServerArgs) -> Config:
    """What follows from the flags and `config.json` alone."""
    keys = resolve_keys(flags)
    folder = locate("--model-path", flags.model_path, SETTINGS_FILES, flags)
    model = read_model_config(folder, flags.json_model_override_args or {})
    _check_formats(flags, model)
    if flags.enable_hierarchical_cache and flags.disable_radix_cache:
        raise StartupError(
            "--enable-hierarchical-cache extends the prefix cache, which --disable-radix-cache turns off; remove one"
        )
    _check_loopback(flags)
    on_cuda = flags.device == "cuda" or (flags.device == "auto" and has_cuda())
    context_length = _context_length(flags, model)
    sizes = resolve_sizes(flags, model)
    max_running_requests = max(1, (flags.max_running_requests or (256 if on_cuda else 32)) // sizes.attn_dp_size)
    if flags.tokenizer_path:
        tokenizer_folder = locate("--tokenizer-path", flags.tokenizer_path, SETTINGS_FILES, flags)
    else:
        tokenizer_folder = folder
    speculation = resolve_speculation(flags, model, "cuda" if on_cuda else "cpu")
    given = {name: value for name, value in msgspec.structs.asdict(flags).items() if name in Config.__struct_fields__}
    resolved: dict[str, Any] = {
        **sizes._asdict(),
        "model": model,
        "keys": keys,
        "tls": resolve_tls(flags),
        "tracing": resolve_tracing(flags),
        "device": "cuda" if on_cuda else "cpu",
        "dtype": "float32" if flags.dtype in ("float32", "float") else "bfloat16",
        "load_format": "dummy" if flags.load_format == "dummy" else "auto",
        "engram_placement": (flags.engram_config or EngramFlags()).placement or "gpu",
        "random_seed": flags.random_seed or 0,
        "request_seed": secrets.randbits(63) if flags.random_seed is None else flags.random_seed,
        "context_length": context_length,
        "page_size": _page_size(flags, model),
        "max_running_requests": max_running_requests,
        "chunked_prefill_size": _chunk_size(flags, on_cuda, context_length, max_running_requests, sizes.attn_dp_size),
        "step_time_budget": _step_time_budget(flags, on_cuda),
        "enable_decoder_swa_bounded_replay": _decoder_replay(flags, model),
        "enable_encoder_swa_bounded_replay": _encoder_replay(flags, model),
        "storage": resolve_storage(flags),
        "kv_events": resolve_kv_events(flags, sizes.dp_size * sizes.attn_dp_size),
        "speculation": speculation,
        "pp_layer_partition": resolve_partition(flags, model, speculation),
        "pp_async_batch_depth": flags.pp_async_batch_depth if flags.pp_size > 1 else 0,
        "vision": None if flags.language_model_only else read_vision_config(model),
        "default_chat_template_kwargs": flags.default_chat_template_kwargs or {},
        "served_model_name": flags.served_model_name or flags.model_path,
        "tokenizer_path": flags.tokenizer_path or flags.model_path,
        "tokenizer_folder": str(tokenizer_folder),
    }
    config = with_graph_buckets(Config(**given | resolved), flags)
    check_balancing(config)
    check_choices(config)
    check_determinism(config)
    return config


def _check_loopback(flags: ServerArgs) -> None:
    if flags.loopback_ranks > MAX_LOOPBACK_RANKS:
        raise StartupError(f"--loopback-ranks is at most {MAX_LOOPBACK_RANKS}, the GPUs of a node")
    if flags.loopback_ranks > 1 and (flags.load_format != "dummy" or flags.tp_size * flags.pp_size * flags.dp_size > 1):
        raise StartupError(
            "--loopback-ranks times one rank and gives meaningless outputs, so it needs --load-format dummy and "
            "a single rank; remove it to serve a model"
        )


def _check_formats(flags: ServerArgs, model: ModelConfig) -> None:
    """Recipes spell out the formats that a checkpoint has anyway. finback converts to no others."""
    stored = model.settings.get("quantization_config")
    if flags.quantization == "fp8" and not (isinstance(stored, dict) and stored.get("quant_method") == "fp8"):
        raise StartupError("finback does not support --quantization fp8 for weights not stored so; remove the flag")
    if flags.quantization == "modelopt_fp4" and not has_nvfp4_experts(model.settings):
        raise StartupError(
            "finback does not support --quantization modelopt_fp4 for weights not stored so; remove the flag"
        )
    check_variant(model.settings, model.family)
    check_weight_format(model.settings, model.traits)
    own = ("fp8_e4m3",) if model.traits.is_deepseek else ("bfloat16", "bf16")
    if flags.kv_cache_dtype != "auto" and (flags.kv_cache_dtype not in own or flags.dtype in ("float32", "float")):
        raise StartupError(
            f"finback does not support --kv-cache-dtype {flags.kv_cache_dtype} for {model.architecture} with "
            f"--dtype {flags.dtype}; use auto"
        )


def _context_length(flags: ServerArgs, model: ModelConfig) -> int:
    if flags.context_length and flags.context_length > model.max_positions:
        raise StartupError(
            f"--context-length {flags.context_length} is beyond the model's {model.max_positions} positions; "
            "lower it, unless the model's card gives the RoPE scaling for more (see docs/models.md)"
        )
    return flags.context_length or model.max_positions


def _page_size(flags: ServerArgs, model: ModelConfig) -> int:
    size = flags.page_size or max(model.traits.page_size, model.min_page_size)
    if size < model.min_page_size:
        raise StartupError(
            f"--page-size {size} is less than the {model.min_page_size} tokens of one of this model's compressed "
            f"entries; remove the flag, or use a power of two from {model.min_page_size}"
        )
    if size < MIN_PAGE_SIZE or size.bit_count() != 1:
        raise StartupError(f"finback does not support --page-size {size}; use a power of two from {MIN_PAGE_SIZE}")
    if flags.max_total_tokens and flags.max_total_tokens < size:
        raise StartupError(f"--max-total-tokens {flags.max_total_tokens} is less than a page; use {size} or more")
    return size


def _chunk_size(
    flags: ServerArgs, on_cuda: bool, context_length: int, max_running_requests: int, num_groups: int
) -> int:
    if flags.chunked_prefill_size == 0:
        raise StartupError("--chunked-prefill-size cannot be 0; use a number of tokens, or -1 for no chunking")
    if flags.chunked_prefill_size == -1:  # the longest prompt, beside a decode token of every other request
        return min(context_length, flags.max_total_tokens or context_length) + max_running_requests
    default = 2048 if not on_cuda else 8192 if flags.pp_size == 1 else 4096  # a pipeline overlaps smaller chunks
    return max(1, (flags.chunked_prefill_size or default) // num_groups)


def _step_time_budget(flags: ServerArgs, on_cuda: bool) -> float:
    if flags.step_time_budget is not None:
        return flags.step_time_budget
    return STEP_TIME_BUDGET if on_cuda else 0.0


def _decoder_replay(flags: ServerArgs, model: ModelConfig) -> bool:
    if flags.enable_decoder_swa_bounded_replay and not model.allows_decoder_replay:
        raise StartupError(
            "--enable-decoder-swa-bounded-replay needs DeepSeek-V4.1's late layers, which write no shared cache and "
            f"have no Engram, and this {model.architecture} has none; remove the flag"
        )
    if flags.enable_return_routed_experts or flags.enable_return_indexer_topk:
        return bool(flags.enable_decoder_swa_bounded_replay)  # a trainer needs the late layers' choices for every token
    return model.allows_decoder_replay and flags.enable_decoder_swa_bounded_replay is not False


def _encoder_replay(flags: ServerArgs, model: ModelConfig) -> bool:
    if flags.enable_encoder_swa_bounded_replay and not model.allows_encoder_replay:
        raise StartupError(
            "--enable-encoder-swa-bounded-replay needs DeepSeek-V4.1's sliding-window cache, which a replay can "
            f"rebuild and {model.architecture} lacks; remove the flag"
        )
    return flags.enable_encoder_swa_bounded_replay
