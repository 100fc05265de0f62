"""Compiling CUDA C++ at run time, which needs no GPU."""

import struct
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, get_type_hints

import pytest
import torch

from support.register import register_cpu_ci, run_tests

nvrtc = pytest.importorskip("finback_kernels.gpu.nvrtc")
layouts = pytest.importorskip("support.layouts")
all_reduce_gpu = pytest.importorskip("finback_kernels.exchange.all_reduce_gpu")

register_cpu_ci(est_time=10)

MACROS = {"RANKS": 2, "ONE_SHOT": 1, "BF16": 1, "TERMS": 0}


def test_a_restart_reuses_the_compile_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    first_start = f"from finback_kernels.gpu import nvrtc; nvrtc.compile_cubin('all_reduce.cu', {MACROS})"
    subprocess.run([sys.executable, "-c", first_start], check=True)

    def refuse(program):
        raise AssertionError("compiled")

    monkeypatch.setattr(nvrtc._Program, "compile", refuse)
    assert nvrtc.compile_cubin("all_reduce.cu", MACROS)[0].startswith(b"\x7fELF")
    with pytest.raises(AssertionError, match="compiled"):
        nvrtc.compile_cubin("all_reduce.cu", MACROS | {"BF16": 0})


def test_ranks_that_want_a_kernel_together_compile_it_once(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    compiled = []

    def compile_slowly(program):
        compiled.append(program.digest())
        time.sleep(0.2)
        return b"cubin", "", "log"

    monkeypatch.setattr(nvrtc._Program, "compile", compile_slowly)
    with ThreadPoolExecutor(8) as ranks:  # each opens the lock's file for itself, as a process would
        found = list(ranks.map(lambda rank: nvrtc.compile_cubin("all_reduce.cu", {"RANKS": rank % 2}), range(8)))
    assert found == [(b"cubin", "log")] * 8 and len(compiled) == len(set(compiled)) == 2


def test_a_compile_error_shows_the_log():
    with pytest.raises(RuntimeError, match='"BF16" is undefined'):
        nvrtc.compile_cubin("all_reduce.cu", {"RANKS": 2, "ONE_SHOT": 1, "TERMS": 0})


class Inner(NamedTuple):
    pointer: torch.Tensor
    number: int
    flag: bool
    real: float


class Outer(NamedTuple):
    inner: Inner
    number: int
    pointer: torch.Tensor | None
    real: float


def test_nested_structs_are_laid_out_as_in_c():
    """A field's annotation gives its type, so an integer may stand for a float, but not the reverse."""
    tensor = torch.zeros(1)
    expected = struct.pack("@PiifxxxxiPf0P", tensor.data_ptr(), 2, 1, 0.5, 3, 0, 4.0)
    assert nvrtc._to_bytes(Outer(Inner(tensor, 2, True, 0.5), 3, None, 4)) == expected
    with pytest.raises(TypeError):
        nvrtc._to_bytes(Inner(tensor, 2.5, True, 0.5))
    with pytest.raises(OverflowError):
        nvrtc._to_bytes(Inner(tensor, 2**31, True, 0.5))
    with pytest.raises(TypeError, match="must be a NamedTuple"):
        nvrtc._to_bytes((tensor, 2))


PEERS = {"distances": torch.Tensor, "rank": int, "num_ranks": int, "timeout": float}
SWAPPED = ("distances", "num_ranks", "rank", "timeout")
PROBLEM = all_reduce_gpu.Problem(*[0] * 5)


@pytest.mark.parametrize(
    ("fields", "rest", "fault"),
    [
        (PEERS, [PROBLEM], None),
        ({name: PEERS[name] for name in SWAPPED}, [PROBLEM], "offset of 0.peers.num_ranks"),
        (PEERS | {"timeout": int}, [PROBLEM], "kind of 0.peers.timeout"),
        (PEERS | {"spare": int}, [PROBLEM], 'has no member "spare"'),
        ({name: PEERS[name] for name in ("distances", "rank", "num_ranks")}, [PROBLEM], "size of 0.peers"),
        (PEERS, [1.0], "kind of 1"),
        (PEERS, [], "number of arguments"),
    ],
)
def test_the_compiler_finds_a_wrong_layout(fields, rest, fault):
    outer = get_type_hints(all_reduce_gpu.MailboxesStruct) | {"peers": NamedTuple("Peers", list(fields.items()))}
    mailboxes = NamedTuple("Mailboxes", list(outer.items()))(*[0] * len(outer))
    found = layouts.layout_fault("all_reduce.cu", MACROS, layouts.assertions("all_reduce", [mailboxes, *rest]))
    assert found is None if fault is None else fault in found


if __name__ == "__main__":
    run_tests(__file__)
