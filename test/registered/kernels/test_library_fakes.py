"""The fakes have the installed libraries' signatures, and our layouts are what the libraries' own functions make.

These read the packages' source and load no binary, so they need no GPU. Without `finback[blackwell]` they are skipped,
and `scripts/check_libraries.sh` runs them on a temporary copy of the libraries.
"""

import ast
import inspect
import os
import re
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
import torch

from finback_kernels.formats import Format
from finback_kernels.libraries import entries, mega_layout
from support import libraries
from support.matrices import random_matrix
from support.register import register_cpu_ci, register_cuda_ci, run_tests

register_cpu_ci(est_time=3)
register_cuda_ci(est_time=10)

SOURCES = {
    libraries.get_mla_metadata: "flash_mla/flash_mla_interface.py",
    libraries.flash_mla_with_kvcache: "flash_mla/flash_mla_interface.py",
    libraries.tf32_hc_prenorm_gemm: "deep_gemm/__init__.py",
    libraries.fp8_fp4_mqa_logits: "deep_gemm/__init__.py",
    libraries.SymmBuffer: "deep_gemm/mega/__init__.py",
    libraries.fp8_fp4_mega_moe: "deep_gemm/mega/__init__.py",
    libraries.mm_mxfp8: "flashinfer/gemm/gemm_base.py",
}


def installed(path):
    package, version = entries.RELEASES[module := path.partition("/")[0]]
    if not entries.is_installed(module):
        (pytest.fail if "FINBACK_TEST_LIBRARIES" in os.environ else pytest.skip)(f"needs {package} {version}")
    return Path(metadata.distribution(package).locate_file(path))


def definition(source, name):
    nodes = ast.walk(ast.parse(source))
    return next(node for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name == name)


def parameters(node):
    """Names and defaults, without annotations."""
    if isinstance(node, ast.ClassDef):
        node = definition(ast.unparse(node), "__init__")
    for argument in ast.walk(node.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    return ast.unparse(node.args)


def plain_functions(path, *names):
    scope, source = {"torch": torch}, installed(path).read_text()
    for name in names:
        exec(f"from __future__ import annotations\n{ast.unparse(definition(source, name))}", scope)
    return scope[names[-1]]


@pytest.mark.parametrize("fake", SOURCES, ids=lambda fake: fake.__name__)
def test_a_fake_has_the_installed_signature(fake):
    sources = installed(SOURCES[fake]).read_text(), inspect.getsource(fake)
    real, own = (parameters(definition(source, fake.__name__)) for source in sources)
    assert own == real


def test_the_buffers_size_is_asked_as_the_binary_declares():
    fake, binary = libraries.get_symm_buffer_size_for_mega_moe, installed("deep_gemm/_C.so").read_bytes()
    declared = re.search(rb"\0%b\((.*?)\) -> int" % fake.__name__.encode(), binary)[1].decode()
    assert [each.split()[1] for each in declared.split(",")] == list(inspect.signature(fake).parameters)


def test_experts_lie_as_deep_gemm_would_transform_them():
    def as_words(matrix):
        """As `transform_sf_into_required_layout` leaves them."""
        return matrix.data, matrix.scales.view(torch.int32).mT.contiguous().mT

    steps = "_interleave_weights", "_transpose_sf_for_utccp", "transform_weights_for_mega_moe"
    transform = plain_functions("deep_gemm/mega/__init__.py", *steps)
    released = random_matrix(Format.Q4I, 2, 512, 512, "cpu"), random_matrix(Format.Q4I, 2, 512, 256, "cpu")
    for matrix, gated, (codes, words) in zip(released, (True, False), transform(*map(as_words, released)), strict=True):
        ours = mega_layout.from_blocks(matrix, gated)
        own_words = mega_layout.scale_words(ours)
        assert ours.data.equal(codes) and own_words.equal(words) and own_words.stride() == words.stride()


def test_scales_are_tiled_as_flashinfer_reads_them(kernel_device):
    from finback_kernels.libraries import mxfp8

    untile = plain_functions("flashinfer/trace/templates/gemm.py", "_unswizzle_batched_sf_128x4")
    scales = torch.randint(256, (200, 12), dtype=torch.uint8, device=kernel_device)
    assert untile(mxfp8._tiled(scales.view(torch.int32), 3), 1, 200, 12)[0].equal(scales)


def test_the_extra_pins_the_releases_that_are_followed():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    pins = {re.sub(r"\[.*]", "", line) for line in project["optional-dependencies"]["blackwell"]}
    assert {"==".join(release) for release in entries.RELEASES.values()} <= pins


if __name__ == "__main__":
    run_tests(__file__)
