"""Asks a short-lived process about a launch, where the answer needs the model's own code and so torch."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Literal

import msgspec

from finback.config.files import ANY_SHARD
from finback.config.memory import GIB, reserved_bytes, step_bytes, system_bytes
from finback.config.server import Config
from finback.errors import StartupError

MIN_TABLE_BYTES = 2 * 2**30  # of a rank; smaller Engram tables are never what keeps a model from fitting
# Generous bounds, for `may_overflow`.
REPLICATED_SHARE, MAX_REPLICATED_BYTES = 0.06, 32 * GIB  # of a checkpoint: what every attention group holds
STAGE_EXTRA_LAYERS = 4  # what a pipeline stage may hold beside its own
WEIGHT_GROWTH = 1.04  # by loading
MAX_HOPPER_BYTES = 150 * GIB  # a larger GPU is taken for a Blackwell
TABLES_BYTES = GIB // 2  # the device's page tables
SLACK_BYTES = 3 * GIB  # the smallest cache, and the weights that no rank splits


class PreflightRequest(msgspec.Struct):
    choices: list[Config]  # by falling chunk size
    places_engram: bool


class PreflightResult(msgspec.Struct):
    engram_placement: Literal["gpu", "cpu"] = "gpu"
    chunked_prefill_size: int = 0
    problem: str | None = None


class _Formats(msgspec.Struct, frozen=True):
    engram_embed_quant: str = "fp8"


class _Tables(msgspec.Struct):
    quantization_config: _Formats = _Formats()
    engram_num_embeddings: list[int] = []
    engram_head_dim: int = 0


def _engram_bytes(config: Config) -> int:
    try:
        tables = msgspec.convert(config.model.settings, _Tables)
    except msgspec.ValidationError:  # the model says what is wrong
        return 0
    values_per_byte = 2 if tables.quantization_config.engram_embed_quant == "mxfp4" else 1
    return sum(tables.engram_num_embeddings) * tables.engram_head_dim // values_per_byte


def has_large_tables(config: Config) -> bool:
    return _engram_bytes(config) >= MIN_TABLE_BYTES * config.tp_size


def may_overflow(config: Config, gpu_bytes: int) -> bool:
    """Whether a launch is near enough to its GPUs' limit to be worth the question, which takes seconds."""
    reserved = reserved_bytes(config, gpu_bytes)
    if sum(step_bytes(config)) + TABLES_BYTES > reserved:
        return True
    stored = sum(path.stat().st_size for path in Path(config.model.folder).rglob(ANY_SHARD) if path.exists())
    engram = min(_engram_bytes(config), stored)
    replicated = min(REPLICATED_SHARE * (stored - engram), MAX_REPLICATED_BYTES)
    split = stored - replicated - (engram if config.engram_placement == "cpu" else 0)
    held = replicated / config.attn_tp_size + split / config.tp_size
    if config.pp_size > 1:  # a stage may have all the tables, and the drafter
        share = (max(config.pp_layer_partition) + STAGE_EXTRA_LAYERS) / sum(config.pp_layer_partition)
        held = min(held, held * share + engram / config.tp_size)
    system = system_bytes(config, has_deep_gemm=gpu_bytes > MAX_HOPPER_BYTES)
    return held * WEIGHT_GROWTH + SLACK_BYTES + system + reserved > gpu_bytes


def preflight(choices: list[Config], *, places_engram: bool) -> Config:
    """Raises `StartupError` if the model cannot be served. The process is `finback.planning.preflight`."""
    run = subprocess.run(
        [sys.executable, "-P", "-m", "finback.planning.preflight"],
        input=msgspec.json.encode(PreflightRequest(choices, places_engram)),
        capture_output=True,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
    )
    if run.returncode:
        cause = run.stderr.decode(errors="replace").strip().rpartition("\n")[2] or f"exit status {run.returncode}"
        raise StartupError(f"the model could not be built from its config.json ({cause})")
    answer = msgspec.json.decode(run.stdout.splitlines()[-1], type=PreflightResult)
    if answer.problem:
        raise StartupError(answer.problem)
    chosen = next(config for config in choices if config.chunked_prefill_size == answer.chunked_prefill_size)
    return msgspec.structs.replace(chosen, engram_placement=answer.engram_placement)
