"""Checksums of a rank's weights as they lie in memory, with which a trainer proves that its updates arrive."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from finback.messages.control import CheckWeights, digest
from finback.models.slots import Slots
from finback.worker.checksums import checksum, make_factors
from finback.worker.control.arrivals import ControlError
from finback.worker.control.updates import WeightUpdater, listed
from finback_kernels.op import tensors_in


class WeightChecker:
    """What is checked as one is a tensor or a matrix, under the name of its first weight."""

    def __init__(self, slots: Slots, updater: WeightUpdater, device: torch.device) -> None:
        self._slots, self._updater, self._device = slots, updater, device
        self._snapshot: dict[str, str] = {}

    def run(self, command: CheckWeights) -> dict[str, Any]:
        chosen = self._choose(command)
        if command.action == "reset_tensors":
            for indices in chosen.values():
                self._updater.lose(indices)
                for tensor in self._tensors(indices):
                    tensor.zero_()
            return {}
        factors = make_factors(self._device)
        checksums = {name: checksum(self._tensors(indices), factors) for name, indices in chosen.items()}
        if command.action == "snapshot":
            self._snapshot = checksums
        elif command.action == "checksum":
            return {"checksums": checksums, "per_gpu_checksum": digest(checksums.values())}
        elif unknown := checksums.keys() - self._snapshot.keys():
            raise ControlError(f"there is no snapshot of {listed(unknown)}")
        elif changed := [name for name, value in checksums.items() if value != self._snapshot[name]]:
            raise ControlError(f"these differ from the snapshot, or what is stored with them does: {listed(changed)}")
        return {}

    def _choose(self, command: CheckWeights) -> dict[str, list[int]]:
        """The slots of each target that the command covers."""
        by_target = defaultdict(list)
        chosen: dict[str, list[int]] = {}
        for index, slot in enumerate(self._slots.declared):
            by_target[id(slot.target)].append(index)
        for indices in by_target.values():
            names = [
                part.name for index in indices for weight in self._slots.declared[index].weights for part in weight
            ]
            is_skipped = any(word in name for word in command.skip_tensor_list for name in names)
            if not is_skipped and self._updater.is_selected(names[0], command.selector):
                chosen[names[0]] = chosen.get(names[0], []) + indices
        return chosen

    def _tensors(self, indices: list[int]) -> list[Tensor]:
        targets = [self._slots.declared[index].target for index in indices]
        return list({id(tensor): tensor for tensor in tensors_in(targets) if tensor.numel()}.values())
