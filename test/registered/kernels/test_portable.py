"""The kernels of GPUs other than Hopper: all compile for SM90 and SM100, and they alone pass rule B."""

import pytest

from support.programs import report_of
from support.register import register_cpu_ci, register_cuda_ci, run_tests

register_cpu_ci(est_time=40)
register_cuda_ci(est_time=120)

# The expert exchange runs this between two of its CUDA C++ kernels, and other GPUs exchange through NCCL.
HOPPER_ONLY = ["peers.quantize_listed_kernel"]


def compile_portable(*arguments):
    pytest.importorskip("triton")
    pytest.importorskip("cuda.bindings")
    report = report_of("portable", *arguments)
    assert report["left_out"] == HOPPER_ONLY, "no launch in support/portable.py reaches the others"
    assert report["cuda_kernels"] == []
    assert not report["faults"], "\n".join(report["faults"])
    return report


def test_every_portable_kernel_is_reached_and_the_gemm_compiles():
    compiled = compile_portable("block_gemm")["compiled"]
    assert compiled == ["block_gemm.block_gemm_kernel SM90", "block_gemm.block_gemm_kernel SM100"]


def test_the_narrow_gemm_refills_no_tile_that_a_product_is_reading():
    assert "narrow_gemm.narrow_gemm_kernel SM90" in compile_portable("--every-variant", "narrow_gemm")["compiled"]


def test_that_race_is_found_where_triton_makes_it():
    if not pytest.importorskip("triton").__version__.startswith("3.6."):
        pytest.skip("another release of Triton may not make it")
    assert list(map(len, report_of("pipelines"))) == [0, 1]


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_every_variant_of_every_portable_kernel_compiles_for_sm90_and_sm100():
    report = compile_portable("--every-variant")
    print(f"{report['num_kernels']} kernels, {len(report['compiled'])} compilations")
    assert len(set(report["compiled"])) == 2 * report["num_kernels"]


@pytest.mark.gpu
@pytest.mark.parametrize("portable", [True, False], ids=["portable", "control"])
def test_rule_b_holds_with_no_cuda_kernel_launched(monkeypatch, portable):
    """The control shows that launches are seen."""
    import torch

    from finback_kernels.gpu import nvrtc
    from registered.unit.worker import test_rounding_rules as rules

    def launch(kernel, *arguments, **options):
        launched.append(kernel)
        plain_launch(kernel, *arguments, **options)

    launched, plain_launch = [], nvrtc.Kernel.launch
    monkeypatch.setattr(nvrtc.Kernel, "launch", launch)
    if portable:
        monkeypatch.setattr(nvrtc, "is_hopper", lambda device: False)
    elif not nvrtc.is_hopper(torch.device("cuda", 0)):
        pytest.skip("needs Hopper")
    rules.test_rule_b_with_golden_tokens_forced_through_decode("cuda")
    assert bool(launched) != portable


if __name__ == "__main__":
    run_tests(__file__)
