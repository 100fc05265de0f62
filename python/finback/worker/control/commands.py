"""Carries out a `Control` between two steps."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import torch

from finback.config.layout import RankInfo
from finback.messages import control
from finback.messages.control import TAGS, Command, Tag
from finback.messages.tensors import NamedTensors, unpack
from finback.parallel.votes import merged
from finback.worker.control.arrivals import ControlError
from finback.worker.control.checker import WeightChecker
from finback.worker.control.trainer_groups import TrainerGroups, read_dtypes
from finback.worker.control.updates import WeightUpdater
from finback.worker.weights_digest import WeightsDigest, tensor_digests
from finback.worker.worker import Worker
from finback_kernels.op import tensors_in


class Commands:
    def __init__(self, worker: Worker, digest: WeightsDigest | None) -> None:
        self._worker, self._config = worker, worker.runner.stages.config
        self._updater = WeightUpdater(self._config, worker.slots, worker.device, worker.ranks.server)
        self._checker = WeightChecker(worker.slots, self._updater, worker.device)
        self._groups = TrainerGroups(self._config, worker.ranks.server.rank, worker.device)
        self._digest = digest
        self._released: set[Tag] = set()
        self._last_state: dict[str, Any] = {}

    @property
    def weights_digest(self) -> str:
        """Empty unless this rank keeps one."""
        return self._digest.value if self._digest else ""

    def state(self) -> dict[str, Any]:
        """The worker's. Its counters lie among the weights, and cannot be read while those are released."""
        if "weights" not in self._released:
            self._last_state = self._worker.state()
        return self._last_state

    def run(self, command: Command) -> dict[str, Any]:
        try:
            answer = {"problem": "", **(self._carry_out(command) or {})}
        except ControlError as error:
            answer = {"problem": str(error)}
        return answer | {"weights_digest": self.weights_digest} if self._digest else answer

    def _carry_out(self, command: Command) -> dict[str, Any] | None:
        updater = self._updater
        if isinstance(command, control.Update | control.CheckWeights | control.Release) and self._worker.balancer:
            self._worker.balancer.go_home()
        if isinstance(command, control.Update | control.Release) and self._worker.runner.images:
            self._worker.runner.images.forget()
        match command:
            case control.Release(tags=tags):
                updater.together(lambda: self._release(tags or TAGS))
            case control.Resume(tags=tags):
                updater.together(lambda: self._resume(tags or TAGS))
            case control.CheckWeights():
                updater.together(self._require_weights)
                return updater.together(lambda: self._checker.run(command)) | {"parallelism_info": [self._place()]}
            case control.JoinGroup():
                self._join(command)
            case control.LeaveGroup():
                self._groups.check_known(command.group_name)
                self._groups.leave(command.group_name)
            case control.BeginUpdate():
                updater.begin_again()
            case control.EndUpdate():
                updater.finish()
            case control.FailUpdate():
                updater.abandon()
                if command.leaves_groups:
                    self._groups.leave_all()
            case control.UpdateFromDisk():
                updater.require(self._require_weights)
                with self._digest.loading(Path(command.model_path)) if self._digest else nullcontext():
                    updater.from_disk(Path(command.model_path))
            case control.UpdateFromTensors():
                updater.require(self._require_weights)
                self._update(cache(lambda: self._unpack(command)), command.selector)
            case control.UpdateFromGroup():
                self._update_from_group(command)
        if isinstance(command, control.Update) and self._worker.device.type == "cuda":
            torch.cuda.empty_cache()  # a trainer may share the GPU
        return None

    def _place(self) -> dict[str, Any]:
        """In SGLang's words, by which Miles tells the ranks' checksums apart."""
        config = self._config
        place = RankInfo.of(self._config, self._worker.ranks.server.rank)
        group = place.replica * config.attn_dp_size + place.attn_dp_rank
        ranks = {"rank": place.rank, "tp_rank": place.tp_rank, "dp_rank": group, "pp_rank": place.pp_rank}
        sizes = {"tp_size": config.tp_size, "dp_size": config.num_groups, "pp_size": config.pp_size}
        return {"role": "target", **ranks, "size": config.num_ranks, **sizes}

    def _require_weights(self) -> None:
        if "weights" in self._released:
            raise ControlError("the weights' memory is released; resume it first")

    def _join(self, command: control.JoinGroup) -> None:
        self._updater.together(lambda: self._groups.check_new(command))
        try:
            self._updater.together(lambda: self._groups.join(command))
        except ControlError:
            self._groups.leave(command.group_name)
            raise

    def _unpack(self, command: control.UpdateFromTensors) -> NamedTensors:
        replica, server = self._worker.ranks.replica, self._worker.ranks.server
        places = {1: 0, replica.size: replica.rank, server.size: server.rank}
        if (place := places.get(len(command.payloads))) is None:
            counts = " or ".join(map(str, places))
            raise ControlError(f"serialized_named_tensors has {len(command.payloads)} payloads, not {counts}")
        return unpack(command.payloads[place], replica.rank, flattened=bool(command.load_format))

    def _update_from_group(self, command: control.UpdateFromGroup) -> None:
        """The trainer is broadcasting already. So a call is received before it is refused, or else its group ends."""
        due: list[str] = []
        try:
            self._groups.check_known(command.group_name)
            dtypes, due = read_dtypes(command), command.names
            tensors = self._updater.together(lambda: self._groups.receive(command, dtypes))
        except ControlError:
            self._updater.abandon(due)
            self._groups.leave(command.group_name)
            raise
        self._updater.require(self._require_weights)
        self._update(lambda: tensors, command.selector)

    def _update(self, receive: Callable[[], NamedTensors], selector: control.Selector) -> None:
        """Ranks may be sent different tensors: slime sends each the experts that it takes it to hold.

        What a failed update wrote must come again before the model serves, so the digest can pass over it.
        """
        self._updater.from_tensors(receive, selector)
        tensors = [each for each in receive() if self._updater.is_selected(each[0], selector)]
        sent = own = {name: "" for name, _ in tensors}
        if self._config.shares_pages:
            sent = own = tensor_digests(tensors, self._worker.device)
        if (server := self._worker.ranks.server.process_group) is not None:
            sent = merged(own, server)
        self._updater.await_tensors(sent.keys() - own.keys())
        if self._digest:
            self._digest.note_tensors(sent)

    def _release(self, tags: tuple[Tag, ...]) -> None:
        self.state()
        for tag in sorted(set(tags) - self._released):
            discarded = []
            if tag == "kv_cache":
                discarded = [paged.pages for paged in self._worker.runner.kv_cache.declared]
            elif tag == "weights":
                lost = self._slots_without_backup()
                self._updater.lose(lost)
                discarded = list(tensors_in([self._worker.slots.declared[index].target for index in lost]))
            self._worker.memory.release(tag, discarded)
            self._released.add(tag)

    def _slots_without_backup(self) -> list[int]:
        """A table in host memory stays where it is."""
        if self._config.enable_weights_cpu_backup:
            return []
        selector: control.Selector = "target" if self._config.enable_draft_weights_cpu_backup else "all"
        return [
            index
            for index, slot in enumerate(self._worker.slots.declared)
            if self._updater.is_selected(slot.weights[0][0].name, selector)
            and not (slot.is_table and self._config.engram_placement == "cpu")
        ]

    def _resume(self, tags: tuple[Tag, ...]) -> None:
        for tag in sorted(set(tags) & self._released):
            self._worker.memory.resume(tag)
            self._released.remove(tag)
