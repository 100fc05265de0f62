"""The goldens pass on a CPU when the libraries' fakes serve their ops, through our adapters in Triton's interpreter.

That is slow, so the libraries get either the decode steps, whose logprobs rule B compares, or one prompt.
"""

import itertools
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from finback.messages.requests import LogprobParams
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
from support import libraries, oracle, runner, v4, v32
from support.families import FAMILIES
from support.register import register_cpu_ci, run_tests
from support.widened import write_widened

flash_mla = pytest.importorskip("finback_kernels.libraries.flash_mla")

from finback_kernels.libraries import hc_gemm, mxfp8  # noqa: E402

register_cpu_ci(est_time=130)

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


def in_every_step(op, first, *args, **kwargs):
    return op.kernel(with_kernel_rows(first), *args, **kwargs)


def golden_prompt(family):
    """Ids, their logprobs, and the family's limits. Each is long enough that the indexer leaves entries out."""
    if family == "v41":
        case = oracle.CASES["len17"]
        return case["input_ids"], case["exact"]["prompt_logprobs"], {"median": 0.04, "p90": 0.13}  # rule B's
    case, rules = (v4.V4.cases[120], v4.V4.rules) if family == "v4" else (v32.CASES[65], v32.RULES)
    logprobs = case["prompt_logprobs"] + case["greedy_logprobs"]
    return case["input_ids"] + case["greedy_ids"], logprobs, rules["quantized_activations"]["main"]


def assert_prefill_is_golden(family, **flags):
    ids, expected, limits = golden_prompt(family)
    flags = FAMILIES[family] | {"skip_tokenizer_init": family != "v41"} | flags
    driver = runner.Driver(runner.tiny_config(dtype="bfloat16", enable_decoder_swa_bounded_replay=False, **flags))
    (sequence,) = driver.generate([ids], 1, LogprobParams(prompt_from=1))
    errors = np.subtract([entry.logprob for entry in sequence.prompt_logprobs], expected)
    print(v32.assert_within(errors, limits, family))


@pytest.mark.parametrize("family", ["v41", "v4", "v32"])
def test_a_prefills_attention_by_flash_mla(serve, monkeypatch, family):
    for name in ("_BLOCK_HEADS", "_BLOCK_ROWS"):
        monkeypatch.setattr(flash_mla, name, 64)
    called = serve(sparse_attention=in_every_step, latent_attention=in_every_step)
    assert_prefill_is_golden(family)
    assert set(called) == {entries.FLASH_MLA}


def test_attention_by_flash_mla(serve, monkeypatch):
    monkeypatch.setattr(flash_mla, "_BLOCK_HEADS", 64)  # the interpreter's time goes by programs
    called = serve(sparse_attention=in_decode_steps)
    print(forced_decode_error("cpu"))
    assert set(called) == {entries.FLASH_MLA}


@pytest.mark.parametrize("decoding", [True, False], ids=["decode", "prefill"])
def test_experts_streams_scores_and_linear_layers(serve, monkeypatch, tmp_path, decoding):
    """Of the scores and the mixes, the libraries get one layer's."""

    def is_due(rows):
        return len(rows) <= NUM_CASES or not decoding

    def map_buffer(num_bytes, group, device):
        memory = torch.zeros(num_bytes, dtype=torch.uint8)
        return memory, [memory.data_ptr()]

    def quantized_linear(op, x, weight, quantize):
        if not is_due(x) or not mxfp8.fits(weight, len(x), None, None):
            return op.twin(x, weight, quantize)
        mxfp8.multiply(
            with_kernel_rows(quantize_rows.twin(x, False)), weight, out := x.new_empty(len(x), weight.num_outputs)
        )
        return out

    def select_entries(op, max_context, queries, keys, sequences, candidates, *rest):
        is_served = sequences.decoding == decoding and candidates and candidates.choose
        sequences = sequences._replace(decoding=False)  # the library then takes one request, and our kernel the rest
        return (op.kernel if is_served else op.twin)(max_context, queries, keys, sequences, candidates, *rest)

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
        mega_moe=in_decode_steps if decoding else in_every_step,
        advance_streams=lambda op, streams, norm, eps, quantize, weights=None: op.twin(streams, norm, eps, quantize),
        mix_coefficients=lambda op, values, *rest: (op.kernel if next(mixes) % 18 < 2 and is_due(values) else op.twin)(
            values, *rest
        ),
        select_entries=select_entries,
        quantized_linear=quantized_linear,
    )
    if decoding:
        print(forced_decode_error("cpu", model_path=write_widened(tmp_path)))
    else:
        assert_prefill_is_golden("v41", model_path=write_widened(tmp_path))
    assert set(called) == set(entries.ENTRIES) - {entries.FLASH_MLA}


if __name__ == "__main__":
    run_tests(__file__)
