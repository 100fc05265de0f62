"""Stand-in kernels for the CPU, into which the self-test's tests plant faults.

A stand-in is its op's twin with a kernel's kind of `Rows`, and reports a launch as the real kernel would. A fault lies
in one named kernel, so it goes away when that one is withdrawn.
"""

import itertools
import json
import os
import signal
import sys
import time
from pathlib import Path

import torch

from finback.worker.op_watch import OpWatch
from finback.worker.self_test import supervision
from finback.worker.self_test.rules import with_kernel_rows
from finback_kernels.gpu import cards
from finback_kernels.mhc.streams import MixSums
from finback_kernels.op import Op, tensors_in

CUDA_FILES = {
    "linear": "tiled_gemm.cu",
    "routed_experts": "tiled_gemm.cu",
    "advance_streams": "advance_streams.cu",
    "route": "route_few.cu",
    "sparse_attention": "sparse_attention.cu",
    "select_entries": "indexer_select.cu",
}
# Cuts the tiny V4.1 down to one layer, which has an indexer.
SHALLOW = {
    "num_hidden_layers": 1,
    "compress_ratios": [1],
    "kv_source_layer_ids": [0],
    "index_source_layer_ids": [0],
    "candidate_source_layer_id": -1,
    "candidate_topk_blocks": 0,
    "index_topk": 2,
    "engram_layer_ids": [],
    "dspark_target_layer_ids": [0],
}
_calls = itertools.count()


def _spoil_last_row(result, arguments, factor=1.5):
    first = next(tensors_in(result))
    first[-1] = (first[-1].float() * factor).to(first.dtype)


def _race(result, arguments):
    """One last bit, in one call of seven."""
    result.view(torch.int16)[0, 0] ^= next(_calls) % 7 == 0


def _stray_write(result, arguments):
    """Into a cache row that no token of the step has."""
    cache = arguments[4]
    cache.codes[0], cache.scales[0] = 0x38, 127


def _raise(result, arguments):
    raise RuntimeError("CUDA error: an illegal memory access was encountered")


def _in_a_long_step(result, arguments):
    """Which the tests' self-tests do not have."""
    if len(result) > 300:
        result *= 1.5


FAULTS = {
    "wrong row": _spoil_last_row,
    "not a number": lambda result, arguments: _spoil_last_row(result, arguments, torch.nan),
    "wrong mix": lambda result, arguments: result.mix is None or _spoil_last_row(result.mix, arguments),
    "race": _race,
    "stray write": _stray_write,
    "other integers": lambda result, arguments: next(tensors_in(result)).copy_(next(tensors_in(result)).roll(1, -1)),
    "oldest entries": lambda result, arguments: arguments[6].copy_(torch.where(arguments[6] >= 0, 0, -1)),
    "next token": lambda result, arguments: result.bitwise_xor_(1),
    "in a long step": _in_a_long_step,
    "raises": _raise,
    "crashes": lambda result, arguments: os.kill(os.getpid(), signal.SIGSEGV),
    "hangs": lambda result, arguments: time.sleep(600),
}


def _begun_mix(values, weights, eps):
    values = values.flatten(1).float()
    sums = torch.cat([values @ weights.projection.float().sum(0).T, values.square().sum(1, keepdim=True)], 1)
    return MixSums(sums[..., None], weights, eps)


def use_stand_ins(patch, faults):
    """`faults` maps "op" or "op kernel" to a key of `FAULTS`, or to a function. `patch` is like `setattr`."""
    watches, plain_init = [], OpWatch.__init__

    def remember(self, device):
        plain_init(self, device)
        watches[:] = [self]

    def stand_in(op):
        if op.__name__.startswith("_"):
            return op.twin

        def kernel(*args, **kwargs):
            name = CUDA_FILES.get(op.__name__)
            name = name if name and name not in cards._withdrawn(torch.device("cpu")) else "triton"
            if op.__name__ == "select_entries" and args[7] != "finback":
                name = args[7]
            for watch in watches:
                watch.on_launch(name, op.__name__)
            result = with_kernel_rows(op.twin(*args, **kwargs))
            if name == "advance_streams.cu" and 4 < len(result.x) <= 16:
                result = result._replace(mix=None)
            if op.__name__ == "mix_coefficients" and len(result) <= 16:
                result = _begun_mix(*args)
            if fault := faults.get(f"{op.__name__} {name}") or faults.get(op.__name__):
                FAULTS.get(fault, fault)(result, args)
            return result

        return kernel

    patch(OpWatch, "__init__", remember)
    patch(Op, "runs_kernel", lambda op, args: True)
    patch(Op, "kernel", property(stand_in, lambda op, kernel: None))


def plant_in_children(folder, monkeypatch, faults, rank=None):
    """For workers and their self-tests. With a `rank`, only that one's self-test and worker have the faults."""
    Path(folder, "sitecustomize.py").write_text(
        "import sys\n"
        "if any(word.startswith(('finback.worker', 'finback.doctor')) for word in sys.orig_argv):\n"
        "    from support.faults import plant_here\n"
        f"    plant_here({faults!r}, {rank!r})\n"
    )
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(Path(folder, "cache")))


def plant_here(faults, rank):
    from finback.worker import device

    if supervision.MODULE in sys.orig_argv:
        own = json.loads(Path(sys.orig_argv[-1], supervision.OPTIONS_FILE).read_bytes())["rank"]
    else:
        own = int(sys.orig_argv[-1])
    if rank is not None:
        device.describe_card = lambda _: {"name": "cpu", "id": str(own)}
    use_stand_ins(setattr, faults if rank in (None, own) else {})
