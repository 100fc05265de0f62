"""The self-test withdraws each library function that is wrong or does not load, and nothing else."""

from contextlib import closing

import pytest
import torch

from finback.worker.self_test import mega_moe as one_rank
from finback.worker.self_test.comparison import Comparison
from finback.worker.self_test.examination import recording
from finback.worker.self_test.journal import Journal
from finback.worker.self_test.supervision import Options, find_verdict
from finback_kernels.attention.sparse_attention import sparse_attention
from finback_kernels.formats import Format
from finback_kernels.gemm.linear import linear
from finback_kernels.gpu import cards
from finback_kernels.indexer.entries import select_entries
from finback_kernels.libraries import entries
from finback_kernels.mhc.streams import MixWeights, mix_coefficients, split_projection
from finback_kernels.op import Op
from support import libraries
from support.kernels import to_device
from support.matrices import random_matrix
from support.register import register_cpu_ci, register_cuda_ci, run_tests

launches = pytest.importorskip("finback_kernels.gpu.launches")

from finback_kernels.libraries import hc_gemm, mxfp8  # noqa: E402
from registered.kernels import test_libraries as adapters  # noqa: E402
from registered.kernels import test_select_entries as selection  # noqa: E402

register_cpu_ci(est_time=30)
register_cuda_ci(est_time=60)


def attend(device):
    sparse_attention(*adapters.joined_inputs(adapters.sparse.TINY, 2, device))


def project(device):
    projection = split_projection(torch.randn(24, 1024) / 32, torch.bfloat16)
    weights = MixWeights(projection, torch.randn(24), torch.ones(3), 2, 1e-6)
    mix_coefficients(*to_device((torch.randn(2, 4, 256).bfloat16(), weights), device), 1e-6)


def run_experts(device):
    one_rank.run_alone(adapters.gemms.random_experts(Format.Q4I, 2, 512, 128, device), 2)


def select(device):
    call = to_device(selection.make_call(selection.Shape(heads=32), [(100, 2)]), device)
    select_entries(*call, None, True, torch.empty(2, 8, dtype=torch.int32, device=device))


def multiply(device):
    linear(adapters.gemms.random_rows(2, 128, device), random_matrix(Format.Q8, 1, 128, 128, device))


# For each entry, a call of its op, and where its result lies.
CASES = {
    entries.FLASH_MLA: (attend, lambda result, arguments: result[0]),
    entries.HC_GEMM: (project, lambda result, arguments: arguments[2]),
    entries.MEGA_MOE: (run_experts, lambda result, arguments: arguments[0]),
    entries.MQA_LOGITS: (select, lambda result, arguments: result),
    entries.MXFP8: (multiply, lambda result, arguments: result),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["none", "wrong", "does not load"])
@pytest.mark.parametrize("entry", entries.ENTRIES)
def test_a_fault_is_blamed_on_the_library(kernel_device, monkeypatch, tmp_path, entry, fault):
    def wrong(*arguments, **options):
        result = function(*arguments, **options)
        place_of(result, arguments).neg_()
        return result

    def absent(name):
        raise OSError("undefined symbol")

    def run(options):
        cards.withdraw(options.withdrawn, kernel_device)
        with closing(Journal(tmp_path, str(len(options.withdrawn)))) as journal:
            comparison = Comparison((), kernel_device, journal, (), {})
            comparison.place, comparison.num_repeats = "a test", 0
            with recording(journal), launches.watching(comparison.on_launch), comparison:
                if entry != entries.MEGA_MOE or not options.withdrawn:  # which the sample then leaves out
                    call(kernel_device)
            return journal.read()

    (call, place_of), (module, name) = CASES[entry], entry.split(".")
    function, called = getattr(libraries.FAKES[module], name), libraries.use_fakes(monkeypatch)
    libraries.choose_as_blackwell(monkeypatch, kernel_device)
    cards.withdraw(["sparse_attention_few.cu", "advance_streams.cu"], kernel_device)
    monkeypatch.setattr(Op, "runs_kernel", lambda op, arguments: True)
    monkeypatch.setattr(one_rank, "NUM_TOKENS", (3,))
    monkeypatch.setattr(one_rank, "LEAST_BYTES", 2**20)
    for adapter in (hc_gemm, mxfp8):
        monkeypatch.setattr(adapter, "_LEAST_TOKENS", 1)
    if fault == "wrong":
        monkeypatch.setattr(libraries.FAKES[module], name, wrong)
    elif fault == "does not load":
        monkeypatch.setattr(entries, "_import", absent)
    verdict = find_verdict(run, Options(), None)
    assert verdict.passed and list(verdict.withdrawn) == [entry] * (fault != "none"), verdict
    assert set(called) == {entry}


if __name__ == "__main__":
    run_tests(__file__)
