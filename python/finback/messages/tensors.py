"""Named tensors as SGLang's clients send them: a pickle, in which a GPU tensor is a CUDA IPC handle.

A pickle may name any function to call. Here it reaches only stand-ins that rebuild tensors, never what it names. Each
is wrapped anew when it is named, so that a pickle cannot alter what the next one finds.
"""

import io
import itertools
import pickle
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing import reductions

NamedTensors = list[tuple[str, Tensor]]

_IPC_COUNTERS = 10_000  # in each of torch's shared files of reference counts
_GPU_ARGUMENT = 6  # of torch's `rebuild_cuda_tensor`
_FLATTENED = "sglang.srt.weight_sync.tensor_bucket"
_BY_RANK = (
    "sglang.srt.model_executor.model_runner",
    "sglang.srt.model_executor.model_runner_components.weight_updater",
)


class PayloadError(ValueError):
    pass


class _Record:
    """The fields of one of SGLang's dataclasses."""


def are_named_tensors(values: list[Any]) -> bool:
    return all(isinstance(each, tuple | list) and len(each) == 2 and isinstance(each[1], Tensor) for each in values)


def pack(tensors: NamedTensors, *, flattened: bool = False) -> bytes:
    """One rank's payload. The GPU's tensors must stay as they are until it has been read.

    A `flattened` one holds a copy of them all in one tensor, since opening a handle takes longer than the copy.
    """
    buffer = io.BytesIO()
    _Writer(buffer, protocol=5).dump(_flatten(tensors) if flattened else tensors)
    return buffer.getvalue()


def unpack(payload: bytes, rank: int, *, flattened: bool) -> NamedTensors:
    """`rank` chooses among the copies of a tensor that has one for each rank."""
    try:
        value = _Reader(payload).load()
        if flattened:
            return [_cut_out(value["flattened_tensor"], entry) for entry in value["metadata"]]
        return [(_name(name), _expect(_own_copy(tensor, rank), Tensor)) for name, tensor in value]
    except PayloadError:
        raise
    except Exception as error:  # a pickle that is not well formed may raise anything
        form = "a flattened bucket" if flattened else "a list of names with tensors"
        raise PayloadError(f"the payload is not a pickle of {form} ({type(error).__name__}: {error})") from None


def view_as(data: Tensor, dtype: torch.dtype, shape: list[int]) -> Tensor:
    """Of a run of a bucket's bytes, which need not be aligned."""
    return (data.clone() if data.storage_offset() % dtype.itemsize else data).view(dtype).view(shape)


def _expect(value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"it has a {type(value).__name__} in the place of a {kind.__name__}")
    return value


def _name(value: Any) -> str:
    """A pickle can carry a surrogate, and the messages between ranks cannot."""
    return _expect(value, str).encode().decode()


def _own_copy(value: Any, rank: int) -> Any:
    return _Reader(vars(value)["values"][rank]).load() if isinstance(value, _Record) else value


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.detach().contiguous().view(-1).view(torch.uint8)


def _flatten(tensors: NamedTensors) -> dict[str, Any]:
    """torch keeps the memory of a tensor that it has shared until its reader has let go of it."""
    stops = itertools.accumulate(tensor.nbytes for _, tensor in tensors)
    metadata = [
        {"name": name, "dtype": each.dtype, "shape": each.shape, "start_idx": stop - each.nbytes, "end_idx": stop}
        for (name, each), stop in zip(tensors, stops, strict=True)
    ]
    return {"flattened_tensor": torch.cat([_bytes_of(tensor) for _, tensor in tensors]), "metadata": metadata}


def _cut_out(bucket: Any, given: Any) -> tuple[str, Tensor]:
    entry = given if isinstance(given, dict) else vars(given)
    data = _expect(bucket, Tensor)[entry["start_idx"] : entry["end_idx"]]
    return _name(entry["name"]), view_as(data, entry["dtype"], list(entry["shape"]))


class _Writer(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return NotImplemented
        if not value.is_cuda:
            data = _bytes_of(value).numpy().tobytes()
            return _from_bytes, (data, value.dtype, list(value.shape))
        rebuild, arguments = reductions.reduce_tensor(value.detach())
        return rebuild, (*arguments[:_GPU_ARGUMENT], _uuid(value.get_device()), *arguments[_GPU_ARGUMENT + 1 :])


def _uuid(gpu: int) -> str:
    """Processes may number the GPUs differently."""
    return str(torch.cuda.get_device_properties(gpu).uuid)


def _from_bytes(data: bytes, dtype: torch.dtype, shape: list[int]) -> Tensor:
    return torch.frombuffer(bytearray(_expect(data, bytes)), dtype=dtype).view(shape)


def _storage_from_bytes(data: bytes) -> Any:
    return _expect(torch.load(io.BytesIO(data), map_location="cpu", weights_only=True), torch.TypedStorage)


def _from_storage(storage: Any, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *rest: Any) -> Tensor:
    return torch.empty(0, dtype=storage.dtype).set_(storage._untyped_storage).as_strided(shape, strides, offset)


def _from_ipc_handle(*arguments: Any) -> Tensor:
    _, shape, strides, offset, _, dtype, gpu, handle, size, start, _, counters, counter, event, waits = arguments
    gpus = {_uuid(index): index for index in range(torch.cuda.device_count())}
    if gpus.get(gpu, gpu) not in gpus.values():
        raise PayloadError(f"the payload has a tensor on GPU {gpu}, which this server cannot see")
    if handle is not None and not (re.fullmatch(rb"/torch_[0-9_]+", counters) and 0 <= counter < _IPC_COUNTERS):
        raise PayloadError("the payload has a CUDA IPC handle that torch did not make")
    place = gpus.get(gpu, gpu), handle, size, start, False, counters, counter, event, waits
    return _expect(
        reductions.rebuild_cuda_tensor(Tensor, shape, strides, offset, torch.TypedStorage, dtype, *place), Tensor
    )


_STAND_INS: dict[tuple[str, str], Callable[..., Any]] = {
    ("torch", "Size"): tuple,
    ("collections", "OrderedDict"): dict,
    ("torch.storage", "_load_from_bytes"): _storage_from_bytes,
    ("torch._utils", "_rebuild_tensor_v2"): _from_storage,
    ("torch._utils", "_rebuild_parameter"): lambda tensor, *rest: tensor,
    ("torch.multiprocessing.reductions", "rebuild_cuda_tensor"): _from_ipc_handle,
    ("sglang.srt.utils.patch_torch", "_rebuild_cuda_tensor_modified"): _from_ipc_handle,
    (__name__, "_from_bytes"): _from_bytes,
}
_RECORDS = {(_FLATTENED, "FlattenedTensorMetadata"), *((module, "LocalSerializedTensor") for module in _BY_RANK)}
# A CUDA IPC handle names the classes to rebuild it as, which are not used.
_UNUSED = {("torch", "Tensor"), ("torch.nn.parameter", "Parameter"), ("torch.storage", "TypedStorage")}


class _Reader(pickle.Unpickler):
    def __init__(self, payload: bytes) -> None:
        super().__init__(io.BytesIO(payload))

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        if stand_in := _STAND_INS.get((module, name)):
            return lambda *arguments: stand_in(*arguments)
        if (module, name) in _RECORDS:
            return type(name, (_Record,), {})
        if (module, name) in _UNUSED:
            return None
        advice = f"; {__name__}.pack writes any tensor" if module.startswith("torch.") else ""
        raise PayloadError(f"the payload names {module}.{name}, which is not allowed in a pickle of tensors{advice}")
