"""Every CUDA C++ file and every Triton kernel compiles, without a GPU."""

import re
import shutil
from pathlib import Path

import pytest

import finback_kernels
from support.cards import WITHOUT_WGMMA
from support.programs import report_of
from support.register import register_cpu_ci, run_tests

triton = pytest.importorskip("triton")
pytest.importorskip("cuda.bindings")

register_cpu_ci(est_time=115)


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


def test_blackwell_gets_the_files_that_need_no_wgmma_and_no_untrusted_product():
    report = report_of("compilation", "--card", "103", r"\.cu|latent_attention_kernel|scaled_scores_kernel")
    assert not faults(report), "\n".join(map(str, faults(report)))
    assert compiled_for(report, 103) - {"scaled_scores.scaled_scores_kernel"} == WITHOUT_WGMMA | {
        "nvfp4_experts.cu",
        "latent_attention_gpu.latent_attention_kernel",
    }


def test_triton_kernels_leave_to_the_helpers_what_older_cards_lack():
    paths = [path for path in Path(finback_kernels.__file__).parent.glob("*/*.py") if path.parent.name != "gpu"]
    assert paths and [path.name for path in paths if re.search("launch_pdl|float8e4nv", path.read_text())] == []


def test_tritons_known_faults_are_found_where_it_makes_them():
    if not triton.__version__.startswith("3.6."):
        pytest.skip("another release of Triton may not make them")
    found = report_of("pipelines")
    assert "refills" in found["two uses"] and "tcgen05" in found["Triton's defaults"]
    assert found["one use"] is found["our settings"] is None


@pytest.mark.slow
@pytest.mark.timeout(7200)
def test_every_variant_compiles_for_hopper_and_for_the_least_of_the_cards():
    """Capability 8.6 has 8.0's instructions and 12.0's shared memory."""
    report = report_of("compilation", "--card", "90", "--card", "86", "--every-variant")
    assert_all_compile(report)
    assert not any(name.endswith(".cu") for name in report["launched"]["86"])


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(("card", "pattern"), [(89, "gemm|score"), (100, ""), (103, "gemm|score"), (121, r"gemm|\.cu")])
def test_the_other_cards_kernels_compile_within_their_limits(card, pattern):
    """From Triton 3.8 on, this also judges the machine code of the native GEMM and scores."""
    report = report_of("compilation", "--card", str(card), pattern)
    assert not faults(report), "\n".join(map(str, faults(report)))
    assert "scaled_gemm.scaled_gemm_kernel" in compiled_for(report, card)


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
    plant(sources / "gpu/wgmma.cuh", "f32.e5m2", "f32.e5m9")
    for each in (compiled := report_of("compilation", "tiled_gemm")["compiled"]):
        macros = each["macros"]
        assert bool(each["fault"]) == bool(macros["FP4"] or macros["EXCHANGE"]), each
    assert {each["macros"]["FP4"] for each in compiled if each["fault"]} == {0, 1}


if __name__ == "__main__":
    run_tests(__file__)
