"""Every CUDA C++ file and every Triton kernel compiles, without a GPU."""

import re
import shutil
from pathlib import Path

import pytest

import finback_kernels
from support.programs import report_of
from support.register import register_cpu_ci, run_tests

triton = pytest.importorskip("triton")
pytest.importorskip("cuda.bindings")

register_cpu_ci(est_time=70)

# The expert exchange runs this between two of its CUDA C++ kernels, and other GPUs exchange through NCCL.
HOPPER_ONLY = {"peers_gpu.quantize_listed_kernel"}


@pytest.fixture(scope="module")
def report():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_DEFAULT_FP_FUSION", "0")  # our own choice must win
        return report_of("compilation")


def faults(report):
    return [each for each in report["compiled"] if each["fault"]]


def compiled_for(report, capability):
    return {each["name"] for each in report["compiled"] if each["capability"] == capability}


def assert_all_compile(report):
    assert not faults(report), "\n".join(map(str, faults(report)))
    assert compiled_for(report, 90) == set(report["declared"]), "no launch in support/compilation.py reaches the others"


def test_every_kernel_compiles_for_hopper(report):
    assert_all_compile(report)


def test_every_launch_lays_its_arguments_out_as_the_compiler_does(report):
    wrong = [each for each in report["layouts"] if each["fault"]]
    assert not wrong, "\n".join(map(str, wrong))
    assert {each["name"] for each in report["layouts"]} == {name for name in report["declared"] if name.endswith(".cu")}


def test_the_tiled_gemm_compiles_in_each_role_for_each_kind_of_weights(report):
    variants = [each["macros"] for each in report["compiled"] if each["name"] == "tiled_gemm.cu"]
    for weights in (0, 1):  # FP4 is widened to E5M2
        own = [macros for macros in variants if macros["FP4"] == weights]
        assert all(len({macros[role] for macros in own}) >= 2 for role in ("GATED", "EXCHANGE", "CONSUMERS")), weights


def test_other_gpus_launch_triton_kernels_only_and_their_gemm_compiles_for_blackwell(report):
    assert set(report["portable"]) == {name for name in report["declared"] if not name.endswith(".cu")} - HOPPER_ONLY
    assert "block_gemm.block_gemm_kernel" in compiled_for(report, 100)


def test_the_pipeline_race_is_found_where_triton_makes_it():
    if not triton.__version__.startswith("3.6."):
        pytest.skip("another release of Triton may not make it")
    assert list(map(len, report_of("pipelines"))) == [0, 1]


@pytest.mark.slow
@pytest.mark.timeout(7200)
def test_every_variant_compiles_for_hopper_and_every_portable_one_for_blackwell():
    report = report_of("compilation", "--every-variant")
    assert_all_compile(report)
    assert compiled_for(report, 100) == set(report["portable"])


@pytest.fixture
def sources(tmp_path, monkeypatch):
    """A copy of the kernels, which the compiling program imports in their place."""
    shutil.copytree(Path(finback_kernels.__file__).parent, tmp_path / "finback_kernels")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    return tmp_path / "finback_kernels"


def plant(path, pattern, replacement):
    text, count = re.subn(pattern, replacement, path.read_text(), count=1)
    assert count == 1
    path.write_text(text)


@pytest.mark.slow
def test_an_error_planted_in_each_kernel_is_found(sources):
    for path in sources.glob("*/*.cu"):
        plant(path, r"\Z", "#error planted\n")
    plant(
        sources / "gpu/common.py",
        r'(def pdl_wait_and_trigger.*\n.*"""\n)',
        r'\1    tl.static_assert(False, "planted")\n',
    )
    report = report_of("compilation")
    assert {each["name"] for each in faults(report) if "planted" in each["fault"]} == set(report["declared"])


@pytest.mark.slow
def test_errors_planted_in_the_tiled_gemms_rare_variants_are_found(sources):
    plant(sources / "gemm/tiled_gemm.cu", r"\Z", "#if !FP4 && EXCHANGE\n#error planted\n#endif\n")
    plant(sources / "gpu/wgmma_fp8.cuh", '"e5m2"', '"e5m9"')
    for each in (compiled := report_of("compilation", "tiled_gemm")["compiled"]):
        macros = each["macros"]
        assert bool(each["fault"]) == bool(macros["FP4"] or macros["EXCHANGE"]), each
    assert {each["macros"]["FP4"] for each in compiled if each["fault"]} == {0, 1}


if __name__ == "__main__":
    run_tests(__file__)
