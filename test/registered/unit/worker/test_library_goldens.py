"""The goldens pass on a CPU when the libraries' fakes serve their ops, through our adapters in Triton's interpreter."""

import itertools
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from finback.parallel import symmetric
from finback.parallel.groups import ALONE
from finback.parallel.links import Link
from finback.parallel.megamoe import MegaMoePool
from finback.worker.self_test.rules import with_kernel_rows
from finback_kernels import matrices
from finback_kernels.formats import Layout
from finback_kernels.gemm.linear import quantize_rows
from finback_kernels.libraries import entries
from finback_kernels.op import Op
from registered.unit.worker.test_rounding_rules import forced_decode_error
from support import libraries, runner
from support.register import register_cpu_ci, run_tests
from support.widened import write_widened

flash_mla = pytest.importorskip("finback_kernels.libraries.flash_mla")

from finback_kernels.libraries import hc_gemm, mxfp8  # noqa: E402

register_cpu_ci(est_time=100)

pytestmark = [pytest.mark.slow, pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")]
CPU = torch.device("cpu")


@pytest.fixture
def serve(monkeypatch):
    """Takes a function for each op that is not to run its twin. Returns the entries that are then called."""

    def use(**served):
        def call(op, *args, **kwargs):
            return served[op.__name__](op, *args, **kwargs) if op.__name__ in served else op.twin(*args, **kwargs)

        monkeypatch.setattr(Op, "__call__", call)
        return libraries.use_fakes(monkeypatch)

    libraries.choose_as_blackwell(monkeypatch, CPU)
    return use


def kernel(op, *args, **kwargs):
    return op.kernel(*args, **kwargs)


def test_attention_by_flash_mla(serve, monkeypatch):
    monkeypatch.setattr(flash_mla, "_BLOCK_HEADS", 64)  # the interpreter's time goes by programs
    called = serve(sparse_attention=kernel)
    print(forced_decode_error("cpu"))
    assert set(called) == {entries.FLASH_MLA}


def test_experts_streams_scores_and_linear_layers(serve, monkeypatch, tmp_path):
    """For the interpreter's sake, one layer's scores and one mix in nine go through the library."""

    def map_buffer(num_bytes, group, device):
        memory = torch.zeros(num_bytes, dtype=torch.uint8)
        return memory, [memory.data_ptr()]

    def quantized_linear(op, x, weight, quantize):
        if not mxfp8.fits(weight, len(x), None, None):
            return op.twin(x, weight, quantize)
        mxfp8.multiply(
            with_kernel_rows(quantize_rows.twin(x, False)), weight, out := x.new_empty(len(x), weight.num_outputs)
        )
        return out

    def select_entries(op, max_context, queries, keys, sequences, candidates, *rest):
        is_due = not sequences.decoding and candidates and candidates.choose
        return (op.kernel if is_due else op.twin)(max_context, queries, keys, sequences, candidates, *rest)

    mixes = itertools.count()
    for module in (hc_gemm, mxfp8):
        monkeypatch.setattr(module, "_LEAST_TOKENS", 1)
    monkeypatch.setattr(matrices, "choose_layout", lambda dtype, device: Layout.BLOCKS)
    monkeypatch.setattr(symmetric, "map_buffer", map_buffer)
    pool = MegaMoePool(SimpleNamespace(rank=lambda: 0, size=lambda: 1), CPU, 256, 1.0, deep_gemm=Link())
    monkeypatch.setattr(
        runner, "Worker", partial(runner.Worker, ranks=replace(ALONE, dispatches=True, megamoe_pool=pool))
    )
    called = serve(
        mega_moe=lambda op, x, *rest: op.kernel(with_kernel_rows(x), *rest),
        advance_streams=lambda op, streams, norm, eps, quantize, weights=None: op.twin(streams, norm, eps, quantize),
        mix_coefficients=lambda op, values, *rest: (
            op.kernel if next(mixes) % 9 == 0 and len(values) < 32 else op.twin
        )(values, *rest),
        select_entries=select_entries,
        quantized_linear=quantized_linear,
    )
    print(forced_decode_error("cpu", model_path=write_widened(tmp_path)))
    assert set(called) == set(entries.ENTRIES) - {entries.FLASH_MLA}


if __name__ == "__main__":
    run_tests(__file__)
