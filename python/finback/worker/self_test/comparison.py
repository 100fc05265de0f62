"""Sees every op of a forward pass, and compares its kernels with its twin on the inputs that the model gave it."""

import time
import traceback
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from finback.roofline import Ceilings
from finback.worker.device import is_out_of_memory
from finback.worker.graphs.calls import address_of
from finback.worker.op_watch import OpWatch, has_kernel
from finback.worker.self_test.costs import cost_of
from finback.worker.self_test.journal import Journal
from finback.worker.self_test.rules import Arguments, with_kernel_rows
from finback.worker.self_test.trial import Load, Trial, bind
from finback.worker.self_test.verdicts import INFINITE, Check, Measure, Timing
from finback.worker.trees import fields_of, named
from finback_kernels.exchange.peers import Peers
from finback_kernels.formats import Matrix
from finback_kernels.op import Op, tensors_in

MAX_STATE_BYTES = 2**20  # a model's larger tensors are weights, which no op writes. Counters and workspaces are small


class Stop(Exception):
    """A kernel has crashed, or its results would spoil the checks after it."""


class Comparison(OpWatch):
    """The forward pass goes on with the kernels' results, so no error carries over from one check to the next.

    A call is checked if its op, its arguments' shapes, its kernels' variants or its order of size are new.
    """

    num_repeats = 20

    def __init__(
        self,
        model: Any,
        device: torch.device,
        journal: Journal,
        bypassed: Collection[str],
        stand_ins: Mapping[str, Callable[..., Any]],
        ceilings: Ceilings | None = None,
    ) -> None:
        """The `bypassed` ops run their twins, and `stand_ins` replace ops. With `ceilings` it times the heavy ops."""
        super().__init__(device)
        self.place: str | None = None  # no call is checked without one
        self._journal, self._load, self._ceilings = journal, Load(device), ceilings
        self._bypassed, self._stand_ins = bypassed, stand_ins
        self._weights = set(map(address_of, tensors_in(model)))
        self._seen: set[Hashable] = set()
        self._call: Check | None = None

    def on_launch(self, kernel: str, variant: Hashable) -> None:
        super().on_launch(kernel, variant)
        if self._call is not None and kernel not in self._call.kernels:
            self._call = replace(self._call, kernels=tuple(sorted((*self._call.kernels, kernel))))
            self._journal.note(self._call)

    def on_call(self, op: Op[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op.__name__ in self._stand_ins:
            return self._stand_ins[op.__name__](*args, **kwargs)
        if not has_kernel(op, args):
            return op(*args, **kwargs)
        if op.__name__ in self._bypassed:
            return with_kernel_rows(op.twin(*args, **kwargs))
        arguments = bind(op, args, kwargs)
        place, num_rows = self.place_of(arguments), _num_rows(arguments)
        call = Check(op=op.__name__, place=place or "a prefill", num_rows=num_rows)
        kind, trial = (op.__name__, *self._traits(arguments)), None
        if place is not None and self.is_due(kind, place, num_rows):
            is_shared = _has_peers(arguments)
            trial = Trial(op, arguments, lambda tensor: not is_shared and self._may_change(tensor))

        with self._blaming(call):
            began = time.perf_counter()
            result = super().on_call(op, args, kwargs)
            if self._is_new(variants := frozenset(self.launched)):
                self._journal.compile_seconds += time.perf_counter() - began
            call = self._call or call
        if trial is None:
            return result
        has_weight = any(named(Matrix, arguments))
        # A linear layer treats all rows alike. Other ops see where the requests end, which the kind of step decides.
        if self.is_due(kind, variants, num_rows.bit_length() // 5, has_weight or place):
            self._check(call, trial, arguments, result, 0 if is_shared else self.num_repeats)
        return result

    def place_of(self, arguments: Arguments) -> str | None:
        return self.place

    def is_due(self, *key: Hashable) -> bool:
        return self._is_new(*key)

    def _check(self, call: Check, trial: Trial, arguments: Arguments, result: Any, num_repeats: int) -> None:
        began, timing = time.perf_counter(), None
        try:
            with self._blaming(call):
                num_unequal = trial.num_unequal_repeats(result, num_repeats, self._load)
            measures = trial.measures(result)
            if self._ceilings is not None and (cost := cost_of(call.op, arguments, result)):
                timing = Timing(trial.seconds(self._load), cost, self._ceilings)
        except Stop:
            raise
        except Exception as error:
            self._journal.add(replace(call, gap=first_line(error), details=traceback.format_exc()))
            return
        if num_repeats:
            measures.append(Measure("repeats with other bits", num_unequal, 0))
        weights = [f"{matrix.num_outputs} x {matrix.num_inputs}" for _, matrix in named(Matrix, arguments)]
        found = {"measures": tuple(measures), "timing": timing, "weight": "".join(weights[:1])}
        self._journal.add(replace(call, seconds=time.perf_counter() - began, **found))
        if any(measure.error >= INFINITE for measure in measures):
            raise Stop

    @contextmanager
    def _blaming(self, call: Check) -> Iterator[None]:
        """The device is idle before and after, so whatever goes wrong within is this call's doing."""
        self._synchronize()
        self._call = call
        self._journal.note(call)
        try:
            yield
            self._synchronize()
        except Exception as error:
            if is_out_of_memory(error):
                raise
            self._journal.add(replace(self._call, crash=first_line(error), details=traceback.format_exc()))
            raise Stop from error
        finally:
            self._call = None
            self._journal.note(None)

    def _synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def _is_new(self, *key: Hashable) -> bool:
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new

    def _may_change(self, tensor: Tensor) -> bool:
        is_weight = address_of(tensor) in self._weights and tensor.untyped_storage().nbytes() > MAX_STATE_BYTES
        return tensor.device == self.device and not is_weight

    def _traits(self, value: Any) -> Iterator[Hashable]:
        """What sets two calls of an op apart, besides the number of rows."""
        if isinstance(value, Tensor):
            yield value.shape if address_of(value) in self._weights else value.shape[1:]
        elif isinstance(value, bool | None):
            yield value
        else:
            parts = (part for name, part in fields_of(value).items() if name != "pairs")  # as wide as rows are many
            yield from (trait for part in parts for trait in self._traits(part))


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"


def _num_rows(arguments: Arguments) -> int:
    leading = next((arguments[name] for name in ("x", "projected", "req_indices") if name in arguments), arguments)
    return len(next(tensors_in(leading)))


def _has_peers(arguments: Arguments) -> bool:
    """Such a call is a collective: it cannot be repeated, and other ranks write its memory."""
    return any(named(Peers, arguments))
