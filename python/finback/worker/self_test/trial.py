"""One call of an op, made again by its kernels under load and then by its twin, from the same memory."""

import functools
import inspect
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from finback.worker.graphs.calls import address_of, map_tensors, on_storage
from finback.worker.self_test.measures import bits_of
from finback.worker.self_test.rules import RULES, Arguments, Rule, Side
from finback.worker.self_test.verdicts import Measure
from finback.worker.trees import named
from finback_kernels.formats import Rows
from finback_kernels.op import Op, tensors_in

LOAD_BYTES = 2**28  # several times the L2 cache
NUM_TIMINGS = 5


class Load:
    """Keeps a GPU's memory busy from a second stream, since races need contention."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._buffer = torch.zeros(LOAD_BYTES // 4 if self._stream else 0, device=device)

    def start(self) -> None:
        """It begins when the work queued so far has ended, as the next kernel does."""
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream())
            with self._stream:
                self._buffer.add_(1)

    def time(self, call: Callable[[], object]) -> float:
        """With L2 emptied, which also takes long enough for the launches to be queued."""
        if self._stream is None:
            began = time.perf_counter()
            call()
            return time.perf_counter() - began
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for _ in range(8):
            self._buffer.add_(1)
        start.record()
        call()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3


_signature = functools.cache(inspect.signature)


def bind(op: Op[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    bound = _signature(op.twin).bind(*args, **kwargs)
    bound.apply_defaults()
    return dict(bound.arguments)


class Trial:
    """Made before the kernels' first run, it saves the memory of every argument that `may_change`."""

    def __init__(self, op: Op[..., Any], arguments: Arguments, may_change: Callable[[Tensor], bool]) -> None:
        self._op, self._arguments, self._rule = op, arguments, RULES.get(op.__name__, Rule())
        changing = (tensor for tensor in tensors_in(arguments) if tensor.numel() and may_change(tensor))
        self._live = {address_of(tensor): _memory(tensor) for tensor in changing}
        self._saved = {address: memory.clone() for address, memory in self._live.items()}
        self._written: dict[int, Tensor] = {}

    def num_unequal_repeats(self, result: Any, count: int, load: Load) -> int:
        """Runs the kernels `count` times more, which leaves the arguments as the first run did."""
        self._written = {key: live.clone() for key, live in self._live.items() if not live.equal(self._saved[key])}
        first = [*tensors_in(self._rule.specified(self._arguments, result)), *self._written.values()]
        unequal = []
        for _ in range(count):
            self._rewind()
            load.start()
            result = self._rule.specified(self._arguments, self._launch())
            again = [*tensors_in(result), *(self._live[key] for key in self._written)]
            pairs = zip(first, again, strict=True)
            unequal.append(sum((bits_of(one) != bits_of(other)).any() for one, other in pairs if one is not other))
        return sum(map(bool, unequal))

    def seconds(self, load: Load) -> float:
        """It follows the repeats."""
        samples = []
        for _ in range(NUM_TIMINGS):
            self._rewind()
            samples.append(load.time(self._launch))
        return statistics.median(samples)

    def measures(self, result: Any) -> list[Measure]:
        before = self._on(self._saved)
        own = self._rule.for_twin(self._on({key: saved.clone() for key, saved in self._saved.items()}))
        if "quantize" in own and any(named(Rows, result)):
            own = own | {"quantize": False}  # see `compare_results`
        twin = Side(own, self._rule.run_twin(self._op, own))
        return list(self._rule.measures(Side(self._arguments, result), twin, before))

    def _launch(self) -> Any:
        return self._op.kernel(*self._arguments.values())

    def _rewind(self) -> None:
        for key in self._written:
            self._live[key].copy_(self._saved[key])

    def _on(self, memories: dict[int, Tensor]) -> Arguments:
        """The arguments, as views of other memory."""

        def move(tensor: Tensor) -> Tensor:
            memory = memories.get(address_of(tensor))
            return tensor if memory is None else on_storage(memory.untyped_storage(), tensor)

        return map_tensors(move, self._arguments)


def _memory(tensor: Tensor) -> Tensor:
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
