"""Keeps verdicts beside the compiled kernels, under a digest of all that could change one."""

import fcntl
import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import BinaryIO

import msgspec

import finback
import finback_kernels
from finback.config import Config
from finback.errors import StartupError
from finback.worker.self_test.verdicts import Verdict

# Of the sample's config, besides its model and drafter. No other field changes which kernel runs on what.
FIELDS = (
    *("dtype", "engram_placement", "dsa_topk_backend", "tp_size", "attn_dp_size", "ep_size", "moe_a2a_backend"),
    *("page_size", "max_running_requests", "chunked_prefill_size", "enable_decoder_swa_bounded_replay"),
    "enable_deterministic_inference",
)
PACKAGES = (
    *("torch", "triton", "cuda-bindings", "nvidia-cuda-nvrtc", "nvidia-cublas", "nvidia-nccl-cu13"),
    *("flashinfer-python", "sglang-kernel", "sgl-flash-mla", "sgl-deep-gemm", "nvidia-cutlass-dsl", "nvidia-cuda-nvcc"),
)


def versions() -> dict[str, str]:
    """Of what compiles and runs the kernels, and the variables that steer Triton's compiler."""
    found = {"finback": finback.__version__}
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    steering = (
        name for name in os.environ if name.startswith(("TRITON_", "DISABLE_MMA", "DISABLE_PTXAS", "PTXAS_", "DG_"))
    )
    return found | {name: os.environ[name] for name in sorted(steering) if not name.endswith(("_DIR", "_HOME"))}


def digest(config: Config, card: dict[str, str], checkpoint: str = "") -> str:
    """`config` is the sample's."""
    flags = {name: value for name, value in msgspec.structs.asdict(config).items() if name in FIELDS}
    drafts = config.speculation and (config.speculation.drafter, config.speculation.num_drafts)
    facts = [card, versions(), config.model.settings, flags, drafts, checkpoint and os.path.realpath(checkpoint)]
    whole = hashlib.sha256(msgspec.json.encode(facts, order="sorted"))
    for folder in (Path(finback_kernels.__file__).parent, Path(__file__).parent):
        for path in sorted(folder.rglob("*")):
            if path.suffix in (".py", ".cu", ".cuh"):
                whole.update(path.read_bytes())
    return whole.hexdigest()


@contextmanager
def locked(folder: str, name: str) -> Iterator[BinaryIO]:
    """A file in Triton's cache folder, open at its end, which one process has at a time."""
    import triton

    path = Path(triton.knobs.cache.dir, folder, name)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("a+b")
    except OSError as error:
        raise StartupError(
            f"cannot write to {path.parent} ({error.strerror}); set TRITON_CACHE_DIR to a writable folder"
        ) from None
    with file:
        with suppress(OSError):  # some network file systems have no locks
            fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0, os.SEEK_END)
        yield file


def stored_or_found(name: str, find: Callable[[], Verdict], serves: Callable[[Verdict], bool]) -> tuple[Verdict, bool]:
    """Also returns whether it was stored. Of the ranks that share a GPU, one finds it while the others wait."""
    with locked("finback-self-test", f"{name}.json") as file:
        file.seek(0)
        with suppress(msgspec.DecodeError, UnicodeDecodeError):
            if serves(stored := msgspec.json.decode(file.read(), type=Verdict)):
                return stored, True
        verdict = find()
        file.truncate(0)
        file.write(msgspec.json.encode(verdict))
        return verdict, False
