"""Turns both generations of SGLang's graph flags into bucket sizes."""

import msgspec

from finback.config.flags import GraphFlags, GraphStageFlags, ServerArgs
from finback.config.server import Config
from finback.errors import StartupError

MIN_PREFILL_BUCKET = 16
MIN_TAIL_BUCKET = 8  # up to which a layer takes fewer launches; the tail beside a long prompt has only the streams
MAX_TAIL_BUCKET = 2048
# The largest default prefill bucket when no flag gives a chunk size to cover.
DEFAULT_PREFILL_BUCKET = {"cuda": 8192, "cpu": 512}


def with_graph_buckets(config: Config, flags: ServerArgs) -> Config:
    decode, prefill = _stages(flags)
    chunk_size = config.chunked_prefill_size
    decode_buckets: tuple[int, ...] = ()
    prefill_buckets: tuple[int, ...] = ()
    tail_buckets: tuple[int, ...] = ()
    if _is_graphed("decode", "full", decode, config):
        limit = min(config.max_running_requests, chunk_size)
        ladder = _ladder(config, 1, decode.max_bs or limit, halves_from=16, quarters_from=64)
        decode_buckets = _sizes(decode.bs or ladder, min(limit, decode.max_bs or limit))
    if _is_graphed("prefill", "breakable", prefill, config):
        covers_chunk = config.device == "cuda" and flags.chunked_prefill_size != -1
        largest = prefill.max_bs or (chunk_size if covers_chunk else DEFAULT_PREFILL_BUCKET[config.device])
        ladder = _ladder(config, MIN_PREFILL_BUCKET, largest, halves_from=128, quarters_from=512)
        prefill_buckets = _sizes(prefill.bs or ladder, min(chunk_size, prefill.max_bs or chunk_size))
    if prefill_buckets and config.enable_decoder_swa_bounded_replay:
        largest = min(prefill_buckets[-1], MAX_TAIL_BUCKET if config.device == "cuda" else 64)
        smallest = MIN_TAIL_BUCKET if config.device == "cuda" else MIN_PREFILL_BUCKET
        ladder = [
            *_ladder(config, smallest, largest, halves_from=128, quarters_from=MAX_TAIL_BUCKET),
            config.model.window,
        ]
        tail_buckets = _sizes(flags.cuda_graph_bs_tail or _sizes(ladder, MAX_TAIL_BUCKET), prefill_buckets[-1])
    return msgspec.structs.replace(
        config,
        cuda_graph_bs_decode=decode_buckets,
        cuda_graph_bs_prefill=prefill_buckets,
        cuda_graph_bs_tail=tail_buckets,
    )


def _stages(flags: ServerArgs) -> tuple[GraphStageFlags, GraphStageFlags]:
    """The decode and prefill settings. The JSON outranks a backend flag, which outranks the switches."""
    json = flags.cuda_graph_config or GraphFlags()
    no_decode = flags.disable_cuda_graph or flags.disable_decode_cuda_graph
    no_prefill = flags.disable_cuda_graph or flags.disable_prefill_cuda_graph
    decode = GraphStageFlags(
        json.decode.backend or flags.cuda_graph_backend_decode or ("disabled" if no_decode else None),
        json.decode.max_bs or flags.cuda_graph_max_bs_decode,
        json.decode.bs or flags.cuda_graph_bs_decode,
    )
    prefill = GraphStageFlags(
        json.prefill.backend
        or flags.cuda_graph_backend_prefill
        or ("disabled" if no_prefill else "breakable" if flags.enable_piecewise_cuda_graph else None),
        json.prefill.max_bs or flags.cuda_graph_max_bs_prefill,
        json.prefill.bs or flags.cuda_graph_bs_prefill,
    )
    return decode, prefill


def _is_graphed(name: str, backend: str, stage: GraphStageFlags, config: Config) -> bool:
    if stage.backend == "disabled":
        return False
    if stage.backend not in (None, backend):
        raise StartupError(f"finback does not support {stage.backend} for {name} in --cuda-graph-config; use {backend}")
    asked = stage.backend is not None or stage.bs is not None
    if config.device == "cpu":
        return asked
    if asked and config.dtype == "float32":
        raise StartupError(f"--dtype float32 runs eagerly on CUDA; remove the {name} graph flags, or use bfloat16")
    return config.dtype != "float32"


def _ladder(config: Config, smallest: int, largest: int, halves_from: int, quarters_from: int) -> list[int]:
    """Sizes that double, with finer steps where padding costs time. The CPU recorder, a test aid, gets few."""
    ratio = 2 if config.device == "cuda" else 4
    sizes, size = [largest], smallest
    while size < largest:
        num_steps = 1 if ratio > 2 or size < halves_from else 2 if size < quarters_from else 4
        sizes += range(size, 2 * size, size // num_steps)
        size *= ratio
    return [min(size, largest) for size in sizes]


def _sizes(buckets: list[int] | tuple[int, ...], limit: int) -> tuple[int, ...]:
    """No step exceeds `limit`, so larger buckets shrink to it."""
    return tuple(sorted({min(bucket, limit) for bucket in buckets}))
