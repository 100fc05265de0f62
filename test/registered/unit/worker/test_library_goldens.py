"""The goldens pass on a CPU when the libraries' fakes serve their ops, through our adapters in Triton's interpreter.

That is slow, so the libraries get the decode steps, whose logprobs rule B compares, and the twins get the prompts.
"""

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
from finback_kernels.op import Op, tensors_in
from registered.unit.worker.test_rounding_rules import forced_decode_error
from support import libraries, runner
from support.register import register_cpu_ci, run_tests
from support.widened import write_widened

flash_mla = pytest.importorskip("finback_kernels.libraries.flash_mla")

from finback_kernels.libraries import hc_gemm, mxfp8  # noqa: E402

register_cpu_ci(est_time=70)

pytestmark = [pytest.mark.slow, pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")]
CPU, NUM_CASES = torch.device("cpu"), 4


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


def in_decode_steps(op, first, *args, **kwargs):
    is_decoding = len(next(tensors_in(first))) <= NUM_CASES
    return (op.kernel if is_decoding else op.twin)(with_kernel_rows(first), *args, **kwargs)


def test_attention_by_flash_mla(serve, monkeypatch):
    monkeypatch.setattr(flash_mla, "_BLOCK_HEADS", 64)  # the interpreter's time goes by programs
    called = serve(sparse_attention=in_decode_steps)
    print(forced_decode_error("cpu"))
    assert set(called) == {entries.FLASH_MLA}


def test_experts_streams_scores_and_linear_layers(serve, monkeypatch, tmp_path):
    """Of the scores and the mixes, the libraries get one layer's."""

    def map_buffer(num_bytes, group, device):
        memory = torch.zeros(num_bytes, dtype=torch.uint8)
        return memory, [memory.data_ptr()]

    def quantized_linear(op, x, weight, quantize):
        if len(x) > NUM_CASES or not mxfp8.fits(weight, len(x), None, None):
            return op.twin(x, weight, quantize)
        mxfp8.multiply(
            with_kernel_rows(quantize_rows.twin(x, False)), weight, out := x.new_empty(len(x), weight.num_outputs)
        )
        return out

    def select_entries(op, max_context, queries, keys, sequences, candidates, *rest):
        is_due = sequences.decoding and candidates and candidates.choose
        sequences = sequences._replace(decoding=False)  # the library then takes one request, and our kernel the rest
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
        mega_moe=in_decode_steps,
        advance_streams=lambda op, streams, norm, eps, quantize, weights=None: op.twin(streams, norm, eps, quantize),
        mix_coefficients=lambda op, values, *rest: (
            op.kernel if next(mixes) % 18 < 2 and len(values) <= NUM_CASES else op.twin
        )(values, *rest),
        select_entries=select_entries,
        quantized_linear=quantized_linear,
    )
    print(forced_decode_error("cpu", model_path=write_widened(tmp_path)))
    assert set(called) == set(entries.ENTRIES) - {entries.FLASH_MLA}


if __name__ == "__main__":
    run_tests(__file__)
