"""Reads `--init-expert-location`, in SGLang's forms: JSON, or the path of a `.json` or `.pt` file."""

import json
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from finback.config import Config
from finback.errors import StartupError
from finback.parallel.movable import MovableExperts
from finback.parallel.placement import rebalanced

FLAG, MAP, COUNTS = "--init-expert-location", "physical_to_logical_map", "logical_count"
MAX_COUNT = 2**40


@dataclass(frozen=True)
class InitialLocations:
    rows: dict[int | None, np.ndarray]  # by layer of the target that has experts
    are_counts: bool  # of each expert's choices. Otherwise a row has each slot's expert

    def placement(self, experts: MovableExperts) -> np.ndarray:
        if (row := self.rows.get(experts.layer)) is None:
            return experts.home
        return rebalanced(experts.home, row) if self.are_counts else row.reshape(experts.home.shape)


def read_locations(config: Config) -> InitialLocations | None:
    if config.init_expert_location == "trivial":
        return None
    settings, given = config.model.settings, _read(config.init_expert_location)
    if not isinstance(given, dict) or not given.keys() & {MAP, COUNTS}:
        raise StartupError(f'{FLAG} must hold an object with "{MAP}" or "{COUNTS}"')
    key = MAP if MAP in given else COUNTS
    num_layers = settings["num_hidden_layers"]
    num_experts = settings["n_routed_experts"]
    table = given[key]
    width = num_experts + (config.ep_num_redundant_experts if key == MAP else 0)
    misshapen = StartupError(f"{FLAG}: {key} must have a row of {width} whole numbers for each of {num_layers} layers")
    try:
        if key == COUNTS and np.ndim(table[0]) == 2:  # SGLang's recorder has a table for each step
            table = np.asarray(table).sum(0)
        rows = {
            layer: np.asarray(table[layer]) for layer in range(settings.get("first_k_dense_replace") or 0, num_layers)
        }
    except (TypeError, ValueError, LookupError):
        raise misshapen from None
    if len(table) != num_layers:
        raise misshapen
    for layer, row in rows.items():
        if row.shape != (width,) or not _holds_whole_numbers(row):
            raise misshapen
        if key == MAP and set(row.tolist()) != set(range(num_experts)):
            raise StartupError(
                f"{FLAG}: layer {layer} must have each of the experts 0 to {num_experts - 1}, and no other"
            )
    return InitialLocations({layer: row.astype(np.int64) for layer, row in rows.items()}, key == COUNTS)


def _holds_whole_numbers(row: np.ndarray) -> bool:
    return row.dtype.kind in "iuf" and bool(((row >= 0) & (row < MAX_COUNT) & (row % 1 == 0)).all())


def _read(given: str) -> Any:
    try:
        if given.endswith(".pt"):
            return torch.load(Path(given).expanduser(), map_location="cpu", weights_only=True)
        return json.loads(Path(given).expanduser().read_bytes() if given.endswith(".json") else given)
    except (OSError, ValueError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        cause = str(error).partition("\n")[0]
        raise StartupError(
            f"cannot read {FLAG} ({cause}); give JSON, or a .json or .pt file that every node has"
        ) from None
