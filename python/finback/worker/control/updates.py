"""Writes new weights into their slots, and knows whether the model is whole.

An update may take many calls, and need not bring every weight. But once it has failed, whatever it wrote or was about
to write is *stale*: newer than the rest, or lost. The model may not serve until all stale weights have come again.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from msgspec.structs import replace
from torch import Tensor

from finback.config import Config
from finback.config.layout import RankInfo
from finback.config.model import read_model_config
from finback.messages.control import Selector
from finback.messages.tensors import NamedTensors
from finback.models.family import package_of
from finback.models.skipped import unexpected_filter
from finback.models.slots import BATCH_SIZE, Slot, Slots
from finback.models.unread import is_harmless
from finback.models.weights import Part
from finback.parallel.groups import Group
from finback.parallel.votes import cause_of, first_problem
from finback.worker.checkpoint import Checkpoint, open_checkpoint
from finback.worker.control import arrivals
from finback.worker.control.arrivals import ControlError

Result = TypeVar("Result")

EMBEDDING = "model.embed_tokens.weight"


class Key(NamedTuple):
    """Of one weight."""

    slot: int
    number: int


def listed(names: Iterable[str]) -> str:
    ordered = sorted(set(names))
    return ", ".join(ordered[:3]) + (f" and {len(ordered) - 3} more" if ordered[3:] else "")


class WeightUpdater:
    """All the ranks of the `server` make the same calls, and succeed or fail together."""

    def __init__(self, config: Config, slots: Slots, device: torch.device, server: Group) -> None:
        self._config, self._slots, self._device, self._server = config, slots, device, server
        self._pp_rank = RankInfo.of(config, server.rank).pp_rank
        self._is_dummy = config.load_format == "dummy"
        self._stale: set[Key] = set()
        self._written: set[Key] = set()  # by the update that is under way
        self._refused: set[Key] = set()  # what a refused call of it brought, and no later one has
        self._waiting: dict[Key, dict[str, Tensor]] = {}  # parts of weights whose other parts have not come
        # A trainer of tied weights may send the head or not, and so may a checkpoint.
        has_tied_head = config.model.settings.get("tie_word_embeddings") and self._pp_rank == config.pp_size - 1
        self._tied_head = "lm_head.weight" if has_tied_head else None
        self._sent_head: Tensor | None = None  # this rank's part of one that it has no place for, until it is compared

    def require(self, check: Callable[[], None]) -> None:
        """Fails the update if `check` raises."""
        with self._failing_as_a_whole():
            self.together(check)

    def from_tensors(self, receive: Callable[[], NamedTensors], selector: Selector) -> None:
        with self._failing_as_a_whole():
            tensors = self.together(receive)
            self._refused.update(key for name, _ in tensors for key in self._selected_keys(name, selector))
            own = self.together(lambda: self._accept(tensors, selector))
            self.together(lambda: self._write(own))

    def from_disk(self, folder: Path) -> None:
        """Each rank reads by itself, so that one's failure cannot leave the others waiting."""
        with self._failing_as_a_whole(), ExitStack() as stack:
            checkpoint, slots = self.together(lambda: self._open(folder, stack))
            self._written.update(key for keys in self._keys.values() for key in keys)
            self.together(lambda: slots.fill(checkpoint, self._device))
            self._stale.clear()
            self._refused.clear()
            self._waiting.clear()
            self._is_dummy, self._sent_head = False, None

    def abandon(self, due: Iterable[str] = ()) -> None:
        """Gives up the update that is under way, in which the tensors `due` were on their way."""
        self._stale.update(key for name in due for key in self._keys.get(name, ()))
        self._stale |= self._written | self._waiting.keys()
        self._written.clear()
        self._waiting.clear()
        self._sent_head = None

    def await_tensors(self, names: Iterable[str]) -> None:
        """Only other ranks were sent these. This rank's parts of them must come in the same update."""
        self._stale |= {key for name in names for key in self._keys.get(name, ())} - self._written

    def begin_again(self) -> None:
        self.abandon()
        self._refused.clear()

    def lose(self, slots: Iterable[int]) -> None:
        """Notes that these hold no values any more."""
        self._stale.update(
            Key(slot, number) for slot in slots for number in range(len(self._slots.declared[slot].weights))
        )

    def finish(self) -> None:
        """Ends the update that is under way, if the model is whole."""
        if self._written:  # the trainer has gone on after any refusal
            self._stale |= self._refused
        self._refused.clear()
        self.together(self._check_whole)
        self._written.clear()
        self._sent_head = None

    def _check_whole(self) -> None:
        lacking = [part.name for key, had in self._waiting.items() for part in self._parts(key) if part.name not in had]
        if lacking := lacking + self._lacking_table_parts():
            raise ControlError(f"the weight update lacks {listed(lacking)}, whose other parts have come")
        if stale := {part.name for key in self._stale for part in self._parts(key)} - {self._tied_head}:
            raise ControlError(f"the weights are incomplete until an update brings {listed(stale)}")
        if self._sent_head is not None:
            embedding = self._slot(EMBEDDING).target
            assert isinstance(embedding, Tensor)
            self._require_tied(self._sent_head, embedding.cpu())

    def is_selected(self, name: str, selector: Selector) -> bool:
        return selector == "all" or bool(self._drafter.match(name)) == (selector == "draft")

    def together(self, action: Callable[[], Result]) -> Result:
        """Raises on every rank if `action` fails on one. Once it returns, the device has read all that it was given."""
        problem, results = "", []
        try:
            results.append(action())
            if self._device.type == "cuda":
                torch.cuda.synchronize()
        except Exception as error:  # whatever a trainer's input causes in torch or the system must not end the server
            problem = cause_of(error) or type(error).__name__
        if self._server.process_group is not None:
            problem = first_problem(problem, self._server.process_group)
        if problem:
            raise ControlError(problem)
        return results[0]

    @cached_property
    def _keys(self) -> dict[str, list[Key]]:
        """The weights that take a part of each tensor."""
        keys = defaultdict(list)
        for index, slot in enumerate(self._slots.declared):
            for number, parts in enumerate(slot.weights):
                for part in parts:
                    keys[part.name].append(Key(index, number))
        return dict(keys)

    @cached_property
    def _is_unexpected(self) -> Callable[[str], bool]:
        return unexpected_filter(self._config, self._keys.keys(), self._pp_rank)

    @cached_property
    def _drafter(self) -> re.Pattern[str]:
        patterns = package_of(self._config).skipped_patterns(replace(self._config, speculation=None))
        return re.compile(patterns.get("the drafter's", "(?!)"))

    def _selected_keys(self, name: str, selector: Selector) -> list[Key]:
        return self._keys.get(name, []) if self.is_selected(name, selector) else []

    def _parts(self, key: Key) -> tuple[Part, ...]:
        return self._slots.declared[key.slot].weights[key.number]

    def _slot(self, name: str) -> Slot:
        return self._slots.declared[self._keys[name][0].slot]

    def _part(self, name: str) -> Part:
        return next(part for part in self._parts(self._keys[name][0]) if part.name == name)

    def _lacking_table_parts(self) -> list[str]:
        """A table's codes and scales are too large to wait for each other, so each is written as it comes."""
        lacking: list[str] = []
        for slot in self._slots.declared:
            if slot.is_table and (codes := slot.weights[0][0]).encoding:
                pair = codes.name, arrivals.scales_name(codes)
                unwritten = [name for name in pair if self._written.isdisjoint(self._keys[name])]
                if len(unwritten) == 1:
                    lacking += unwritten
        return lacking

    @contextmanager
    def _failing_as_a_whole(self) -> Iterator[None]:
        try:
            yield
        except ControlError:
            self.abandon()
            raise

    def _open(self, folder: Path, stack: ExitStack) -> tuple[Checkpoint, Slots]:
        if not folder.is_dir():
            raise ControlError(f"{folder} is not a folder on every node of the server")
        if (folder / "config.json").exists():
            model = read_model_config(folder, self._config.json_model_override_args or {})
            if model.architecture != self._config.model.architecture:
                raise ControlError(f"{folder} holds a {model.architecture}, not a {self._config.model.architecture}")
            if keys := _differences(model.settings, self._config.model.settings):
                raise ControlError(f"{folder}/config.json differs from the server's in {listed(keys)}; start another")
        checkpoint = stack.enter_context(open_checkpoint(folder))
        absent = None if self._tied_head and self._tied_head in checkpoint else self._tied_head
        slots = Slots([slot for slot in self._slots.declared if slot.weights[0][0].name != absent])
        checkpoint.check(self._config, slots.parts() + self._repeated_head(checkpoint), self._pp_rank)
        self._replace_stand_ins()
        return checkpoint, slots

    def _repeated_head(self, checkpoint: Checkpoint) -> list[Part]:
        """A stored head that this server has no place for, if it only repeats the embedding."""
        if not self._tied_head or self._tied_head in self._keys or self._tied_head not in checkpoint:
            return []
        embedding = self._part(EMBEDDING)
        head = embedding._replace(name=self._tied_head)
        self._require_tied(*(checkpoint.read_part(part, torch.device("cpu")) for part in (head, embedding)))
        return [head]

    def _require_tied(self, head: Tensor, embedding: Tensor) -> None:
        dtype = torch.float32 if self._config.dtype == "float32" else torch.bfloat16
        if not torch.equal(head.to(dtype), embedding.to(dtype)):
            raise ControlError(
                f"{self._tied_head} differs from {EMBEDDING}, to which this server ties it; "
                "send them equal, or start a server from the untied weights"
            )

    def _accept_repeated_head(self, head: Tensor, embedding: Tensor | None) -> None:
        """Without the embedding, which may come before or after it, it is compared when the update ends."""
        part = self._part(EMBEDDING)
        arrivals.check_form(part._replace(name=str(self._tied_head)), head)
        if embedding is not None:
            self._require_tied(head[part.span], embedding[part.span].to(head.device))
        self._sent_head = head[part.span].detach().to("cpu", copy=True) if embedding is None else None

    def _accept(self, tensors: NamedTensors, selector: Selector) -> dict[str, Tensor]:
        """Checks them all, and returns those of which this rank holds a part."""
        others = {name for name, _ in tensors if name not in self._keys} - {self._tied_head}
        if unknown := list(filter(self._is_unexpected, others)):
            raise ControlError(f"the model has no tensor {listed(unknown)}; use the names of the released checkpoint")
        own, unquantized = {}, {}
        for name, tensor in tensors:
            if name in own:
                raise ControlError(f"tensor {name} comes twice")
            if name in self._keys and self.is_selected(name, selector):
                arrivals.check_form(part := self._part(name), tensor)
                own[name] = tensor
                if arrivals.is_unquantized(part, tensor):
                    unquantized[name] = tensor
        if needless := own.keys() & {arrivals.scales_name(self._part(name)) for name in unquantized}:
            raise ControlError(
                f"{listed(needless)} comes with a weight that is not quantised; send its codes, or no scales"
            )
        arrivals.check_finite(unquantized, self._device)
        for name, tensor in tensors:
            if name == self._tied_head and name not in self._keys and self.is_selected(name, selector):
                self._accept_repeated_head(tensor, own.get(EMBEDDING))
        self._replace_stand_ins()
        return own

    def _replace_stand_ins(self) -> None:
        if self._is_dummy:
            for replace_stand_in in self._slots.stand_ins:
                replace_stand_in()

    def _write(self, own: dict[str, Tensor]) -> None:
        """In the slots' order, and in their batches, so that only one batch is held in its released form."""
        if self._is_dummy:  # which must not stay among real weights
            self._is_dummy = False
            self.lose(range(len(self._slots.declared)))
        for name in list(own):
            if self._slot(name).is_table and arrivals.is_unquantized(self._part(name), own[name]):
                self._quantize_table(self._part(name), own.pop(name))
        keys = sorted({key for name in own for key in self._keys[name]})
        if EMBEDDING in own and self._written.intersection(self._keys.get(self._tied_head or "", ())):
            stand_in = self._keys[EMBEDDING][0]  # the embedding as a head, for trainers that send none
            keys.remove(stand_in)
            self._stale.discard(stand_in)
            self._refused.discard(stand_in)
        self._written.update(keys)
        self._refused.difference_update(keys)
        for index, group in itertools.groupby(keys, lambda key: key.slot):
            while batch := list(itertools.islice(group, BATCH_SIZE)):
                if whole := {key.number: parts for key in batch if (parts := self._gather(key, own))}:
                    self._slots.declared[index].write(whole)
                    self._stale.difference_update(Key(index, number) for number in whole)

    def _quantize_table(self, codes: Part, values: Tensor) -> None:
        """This rank's rows alone, a run at a time and straight into the table, which no device may have room for."""
        assert codes.encoding is not None
        names = codes.name, arrivals.scales_name(codes)
        keys = {key for name in names for key in self._keys[name]}
        self._written |= keys
        self._refused -= keys
        first = 0
        for run in arrivals.quantized_runs(values[codes.span], codes.encoding, self._device):
            for name, rows in zip(names, run, strict=True):
                table = self._slot(name).target
                assert isinstance(table, Tensor)
                table[first : first + len(rows)] = rows
            first += len(run.codes)
        self._stale -= keys

    def _gather(self, key: Key, own: dict[str, Tensor]) -> list[Tensor] | None:
        """This rank's parts of a weight, if all have come. Otherwise they are kept until the rest does."""
        parts = self._parts(key)
        come: dict[str, Tensor] = {}
        for part in parts:
            if part.name in own:
                come |= arrivals.released_form(part, own[part.name], self._device)
        if self._slots.declared[key.slot].is_table:
            return [come[parts[0].name][parts[0].span]]
        had = self._waiting.pop(key, {})
        had |= {part.name: self._on_device(come[part.name][part.span]) for part in parts if part.name in come}
        if len(had) == len(parts):
            return [had[part.name] for part in parts]
        self._waiting[key] = {name: tensor.clone() for name, tensor in had.items()}  # the trainer's memory is only lent
        return None

    def _on_device(self, tensor: Tensor) -> Tensor:
        """Contiguous, and aligned for the widest words that it is viewed as."""
        moved = tensor.to(self._device).contiguous()
        return moved.clone() if moved.storage_offset() % 8 else moved


def _differences(new: dict[str, Any], old: dict[str, Any]) -> list[str]:
    """Among the keys that both have. Tools add defaults when they save a model."""
    keys = []
    for key in new.keys() & old.keys():
        if isinstance(new[key], dict) and isinstance(old[key], dict):
            keys += [f"{key}.{inner}" for inner in _differences(new[key], old[key])]
        elif new[key] != old[key] and not is_harmless(key):
            keys.append(key)
    return keys
