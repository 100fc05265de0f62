"""Asks a short-lived process about a launch, where the answer needs the model's own code and so torch."""

import os
import subprocess
import sys
from typing import Literal

import msgspec

from finback.config.server import Config
from finback.errors import StartupError

MIN_TABLE_BYTES = 2 * 2**30  # of a rank; smaller Engram tables are never what keeps a model from fitting


class Question(msgspec.Struct):
    config: Config
    places_engram: bool


class Answer(msgspec.Struct):
    engram_placement: Literal["gpu", "cpu"]
    problem: str | None = None


class _Tables(msgspec.Struct):
    engram_num_embeddings: list[int] = []
    engram_head_dim: int = 0


def has_large_tables(config: Config) -> bool:
    try:
        tables = msgspec.convert(config.model.settings, _Tables)
    except msgspec.ValidationError:  # the model says what is wrong
        return False
    return sum(tables.engram_num_embeddings) * tables.engram_head_dim >= MIN_TABLE_BYTES * config.tp_size


def preflight(config: Config, *, places_engram: bool) -> Config:
    """Raises `StartupError` if the model cannot be served. The process is `finback.planning.preflight`."""
    run = subprocess.run(
        [sys.executable, "-P", "-m", "finback.planning.preflight"],
        input=msgspec.json.encode(Question(config, places_engram)),
        capture_output=True,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
    )
    if run.returncode:
        cause = run.stderr.decode(errors="replace").strip().rpartition("\n")[2] or f"exit status {run.returncode}"
        raise StartupError(f"the model could not be built from its config.json ({cause})")
    answer = msgspec.json.decode(run.stdout.splitlines()[-1], type=Answer)
    if answer.problem:
        raise StartupError(answer.problem)
    return msgspec.structs.replace(config, engram_placement=answer.engram_placement)
