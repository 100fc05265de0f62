"""Counts what each expert serves, and moves experts between steps so that all ranks have the same work.

The ranks of a replica launch the same steps and add up the same counts, so each reaches the same moves by itself.
"""

import logging
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from finback.config import Config
from finback.config.window import STEPS_IN_FLIGHT
from finback.parallel.collectives import all_reduce, from_lead
from finback.parallel.groups import Ranks
from finback.parallel.movable import MovableExperts
from finback.parallel.placement import expert_loads, imbalance, rebalanced
from finback.worker.expert_locations import InitialLocations
from finback.worker.results import Mark, to_host

logger = logging.getLogger(__name__)


class _Layer:
    def __init__(self, experts: MovableExperts) -> None:
        self.experts = experts
        self.placement = self.wanted = experts.home
        self.counted_under = experts.home  # the placement at the last count
        self.slot_loads = np.zeros_like(experts.home)  # of that count
        self.is_planned = True  # `wanted` has seen that count

    @property
    def loads(self) -> np.ndarray:
        return expert_loads(self.counted_under, self.slot_loads)


class Balancer:
    def __init__(self, config: Config, layers: Sequence[MovableExperts], ranks: Ranks, device: torch.device) -> None:
        self._config, self._ranks, self._device = config, ranks, device
        self._layers = [_Layer(experts) for experts in layers]
        self._due: deque[_Layer] = deque()  # to be planned and moved, a few after each step
        self._counting: tuple[torch.Tensor, Mark] | None = None  # all layers' loads, on their way to the host
        self._num_steps = 0  # since the last count, or since the moves that followed it
        self._num_counts = self._num_moved = 0
        self._balancedness_sum = 0.0

    def start(self, initial: InitialLocations | None) -> None:
        """Forgets what warm-up chose, and takes up `--init-expert-location` as the replica's first rank read it."""
        for layer in self._layers:
            layer.experts.table.loads.zero_()
            if initial is not None:
                own = torch.tensor(initial.placement(layer.experts), device=self._device)
                layer.wanted = from_lead(own, self._ranks.replica).cpu().numpy()
                self._move(layer, layer.wanted)

    def after_step(self) -> None:
        """It waits only for a step that has been followed by as many as may be in flight."""
        self._num_steps += 1
        if self._counting is not None:
            if self._num_steps >= STEPS_IN_FLIGHT:
                self._read_counts()
        elif self._due:
            for _ in range(min(self._config.eplb_rebalance_layers_per_chunk, len(self._due))):
                self._rebalance(self._due.popleft())
            self._num_steps = 0
        elif self._num_steps >= self._config.eplb_rebalance_num_iterations:
            self._count()

    def go_home(self) -> None:
        """Puts every expert where the weights' slots expect it. Later steps bring them back."""
        for layer in self._layers:
            self._move(layer, layer.experts.home)
        self._due = deque(self._layers)

    def state(self) -> dict[str, Any]:
        """For `/server_info`. The two tables are in the form that `--init-expert-location` takes."""
        state: dict[str, Any] = {
            "num_counts": self._num_counts,
            "num_moved_experts": self._num_moved,
            "balancedness_sum": self._balancedness_sum,
            "imbalance": {layer.experts.name: imbalance(layer.slot_loads) for layer in self._layers},
        }
        if self._ranks.replica.rank == 0:
            num_layers = self._config.model.settings["num_hidden_layers"]
            numbered = {layer.experts.layer: layer for layer in self._layers}
            layers = [numbered.get(number) for number in range(num_layers)]
            state["physical_to_logical_map"] = [layer.placement.ravel().tolist() if layer else [] for layer in layers]
            state["logical_count"] = [layer.loads.tolist() if layer else [] for layer in layers]
        return state

    def _count(self) -> None:
        """Each rank has counted the choices of its attention group's rows."""
        loads = torch.cat([layer.experts.table.loads for layer in self._layers])
        self._counting = to_host(all_reduce(loads, self._ranks.dp)), Mark(self._device)
        self._num_steps = 0
        for layer in self._layers:
            layer.counted_under = layer.placement
            layer.experts.table.loads.zero_()

    def _read_counts(self) -> None:
        assert self._counting is not None
        (loads, arrived), self._counting = self._counting, None
        arrived.wait()
        self._num_counts += 1
        for layer, own in zip(self._layers, loads.split([each.placement.size for each in self._layers]), strict=True):
            layer.slot_loads = own.numpy().reshape(layer.placement.shape)
            layer.is_planned = not self._config.enable_eplb
        if self._config.enable_eplb:
            self._due = deque(self._layers)
        ratios = np.array([imbalance(layer.slot_loads) for layer in self._layers])
        self._balancedness_sum += float((1 / ratios).mean())
        if self._config.expert_balancedness_report_mode in ("server_log", "both") and self._ranks.replica.rank == 0:
            text = "The busiest rank's experts had %.2f times the mean load, and %.2f in the worst layer"
            logger.info(text, ratios.mean(), ratios.max())

    def _rebalance(self, layer: _Layer) -> None:
        threshold = self._config.eplb_min_rebalancing_utilization_threshold
        if not layer.is_planned and 1 / imbalance(layer.slot_loads) <= threshold:
            layer.wanted = rebalanced(layer.wanted, layer.loads)
        layer.is_planned = True
        self._move(layer, layer.wanted)

    def _move(self, layer: _Layer, placement: np.ndarray) -> None:
        self._num_moved += layer.experts.move(layer.placement, placement)
        layer.placement = placement
