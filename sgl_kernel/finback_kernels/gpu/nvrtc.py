"""Compiles CUDA C++ with NVRTC, caches the cubins on disk, and launches them. Users need no nvcc."""

import ctypes
import fcntl
import functools
import hashlib
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import driver, nvrtc
from torch import Tensor
from triton import knobs
from triton.language.target_info import current_target
from triton.runtime.cache import get_cache_manager

from finback_kernels.gpu import cards
from finback_kernels.gpu.arguments import Argument, to_c

SOURCES = Path(__file__).parents[1]  # headers are included by their paths from here
ARITHMETIC = ("--fmad=true", "--ftz=false", "--prec-div=true", "--prec-sqrt=true")  # results' bits depend on these
# As Triton's hooks are, each is told a kernel's file before it is loaded, and its file and variant before a launch.
watchers: list[Callable[[str, Hashable], None]] = []


@dataclass(frozen=True)
class TensorMap:
    """A BF16 matrix that TMA moves in boxes. Those of 64 columns arrive as `swizzled_rows` in `hopper.cuh`.

    Rows past its end are read as zeros and are not written.
    """

    matrix: Tensor
    num_rows: int
    num_columns: int = 64


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status.value:
        raise RuntimeError(f"CUDA call failed: {status.name}")
    return values[0] if values else None


def num_sms(device: torch.device) -> int:
    return cards.card_of(device).num_sms


def _architecture() -> str:
    """The card that Triton compiles for, or Hopper where there is none."""
    target = current_target()
    return f"sm_{target.arch if target else 90}a"


def has_native_atomics(gpu: int, peer: int) -> bool:
    """Whether system-scope atomics from `gpu` on `peer`'s memory are defined. Peer access over PCIe is not enough."""
    attributes = driver.CUdevice_P2PAttribute
    return all(
        _checked(driver.cuDeviceGetP2PAttribute(attribute, gpu, peer))
        for attribute in (
            attributes.CU_DEVICE_P2P_ATTRIBUTE_ACCESS_SUPPORTED,
            attributes.CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED,
        )
    )


class _Program:
    """A file of any op family, for the current card, with `constants` as macros."""

    def __init__(self, file: str, constants: dict[str, int]) -> None:
        self._file = file
        self._source = next(SOURCES.glob(f"*/{file}")).read_bytes()
        self._headers = {
            bytes(path.relative_to(SOURCES)): path.read_bytes() for path in sorted(SOURCES.glob("*/*.cuh"))
        }
        self._options = [f"-arch={_architecture()}", "-std=c++20", "--ptxas-options=-v", *ARITHMETIC]
        self._options += [f"-D{name}={int(value)}" for name, value in constants.items()]

    def digest(self) -> str:
        return hashlib.sha256(repr((self._source, self._headers, self._options)).encode()).hexdigest()

    def compile(self) -> tuple[bytes, str, str]:
        """Returns the cubin, the PTX and the log."""
        texts, names = [*self._headers.values()], [*self._headers]
        program = _checked(nvrtc.nvrtcCreateProgram(self._source, self._file.encode(), len(names), texts, names))

        def read(get_size: Any, get: Any) -> bytes:
            buffer = bytearray(_checked(get_size(program)))
            _checked(get(program, buffer))
            return bytes(buffer)

        (status,) = nvrtc.nvrtcCompileProgram(program, len(self._options), [text.encode() for text in self._options])
        log = read(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode().rstrip("\0")
        if status.value:
            raise RuntimeError(f"{self._file} does not compile with {' '.join(self._options)}:\n{log}")
        cubin, ptx = read(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), read(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
        _checked(nvrtc.nvrtcDestroyProgram(program))
        return cubin, ptx.decode(), log


def compile_ptx(file: str, constants: dict[str, int]) -> str:
    return _Program(file, constants).compile()[1]


def compile_cubin(file: str, constants: dict[str, int]) -> tuple[bytes, str]:
    """Returns the cubin and the compiler's log, from Triton's cache folder if they are there."""
    program = _Program(file, constants)
    cache = get_cache_manager(digest := program.digest())
    with _taking_turns(digest):
        if (cubin_path := cache.get_file("kernel.cubin")) and (log_path := cache.get_file("kernel.log")):
            return Path(cubin_path).read_bytes(), Path(log_path).read_text()
        cubin, _, log = program.compile()
        cache.put(log, "kernel.log", binary=False)
        cache.put(cubin, "kernel.cubin")
    return cubin, log


@contextmanager
def _taking_turns(digest: str) -> Iterator[None]:
    """Of the processes that want one kernel at the same time, the first compiles it and the others then find it."""
    with ExitStack() as stack:
        with suppress(OSError):  # the cache may be read-only, or on a file system without locks
            path = Path(knobs.cache.dir, "finback-locks", digest)
            path.parent.mkdir(exist_ok=True)
            fcntl.flock(stack.enter_context(path.open("ab")), fcntl.LOCK_EX)
        yield


class Kernel:
    """A loaded kernel. It is launched with PDL (see `gpu.common`)."""

    file = ""

    def __init__(self, cubin: bytes, name: str) -> None:
        self._module = _checked(driver.cuModuleLoadData(cubin))
        self._function = _checked(driver.cuModuleGetFunction(self._module, name.encode()))
        self._allowed_shared_bytes, self._has_most_shared = 0, False
        self._dependent = driver.CUlaunchAttribute()
        self._dependent.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        self._dependent.value.programmaticStreamSerializationAllowed = 1

    def _configure(self, grid: tuple[int, ...], threads: int, shared_bytes: int) -> driver.CUlaunchConfig:
        if shared_bytes > self._allowed_shared_bytes:
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _checked(driver.cuFuncSetAttribute(self._function, limit, shared_bytes))
            self._allowed_shared_bytes = shared_bytes
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = (*grid, 1, 1)[:3]
        config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
        config.sharedMemBytes = shared_bytes
        return config

    def max_clusters(self, threads: int, shared_bytes: int, cluster: int) -> int:
        """How many fit on the GPU at once. That depends on which SMs this card lacks."""
        config = self._configure((cluster,), threads, shared_bytes)
        config.attrs, config.numAttrs = [_cluster_attribute(cluster)], 1
        return int(_checked(driver.cuOccupancyMaxActiveClusters(self._function, config)))

    def launch(
        self,
        grid: tuple[int, ...],
        threads: int,
        shared_bytes: int,
        *args: Argument | TensorMap,
        cluster: int = 1,
        most_shared: bool = False,
    ) -> None:
        """See `gpu.arguments` for the types. Clusters lie along x.

        An SM divides its memory between L1 and shared memory only while it is idle. With `most_shared`, this kernel
        leaves it divided so that the blocks of the next have room to start beside its own.
        """
        if most_shared and not self._has_most_shared:
            carveout = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
            _checked(driver.cuFuncSetAttribute(self._function, carveout, 100))
            self._has_most_shared = True
        for watcher in watchers:
            watcher(self.file, (self, threads, shared_bytes, cluster))
        config = self._configure(grid, threads, shared_bytes)
        config.hStream = torch.cuda.current_stream().cuda_stream
        attributes = [self._dependent, _cluster_attribute(cluster)] if cluster > 1 else [self._dependent]
        config.attrs, config.numAttrs = attributes, len(attributes)
        values = [ctypes.create_string_buffer(_to_bytes(arg)) for arg in args]
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        _checked(driver.cuLaunchKernelEx(config, self._function, ctypes.addressof(pointers), 0))


@functools.cache
def _cluster_attribute(size: int) -> driver.CUlaunchAttribute:
    attribute = driver.CUlaunchAttribute()
    attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    attribute.value.clusterDim.x, attribute.value.clusterDim.y, attribute.value.clusterDim.z = size, 1, 1
    return attribute


def _encode(tensor_map: TensorMap) -> bytes:
    matrix, is_swizzled, swizzles = tensor_map.matrix, tensor_map.num_columns == 64, driver.CUtensorMapSwizzle
    encoded = _checked(
        driver.cuTensorMapEncodeTiled(
            driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
            2,
            matrix.data_ptr(),
            [driver.cuuint64_t(size) for size in reversed(matrix.shape)],
            [driver.cuuint64_t(matrix.stride(0) * matrix.itemsize)],
            [driver.cuuint32_t(tensor_map.num_columns), driver.cuuint32_t(tensor_map.num_rows)],
            [driver.cuuint32_t(1)] * 2,
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            swizzles.CU_TENSOR_MAP_SWIZZLE_128B if is_swizzled else swizzles.CU_TENSOR_MAP_SWIZZLE_NONE,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_NONE,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
    return ctypes.string_at(encoded.getPtr(), 128)


def _to_bytes(arg: Argument | TensorMap) -> bytes:
    return _encode(arg) if isinstance(arg, TensorMap) else bytes(to_c(arg))


@functools.cache
def load_kernel(file: str, name: str, **constants: int) -> Kernel:
    """The `extern "C"` kernel `name` of the file with this name, in any family's folder."""
    for watcher in watchers:
        watcher(file, None)
    kernel = Kernel(compile_cubin(file, constants)[0], name)
    kernel.file = file
    return kernel


def num_loaded_kernels() -> int:
    return load_kernel.cache_info().currsize
