"""Imports point one way, between the packages and between the modules within them."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

from support.register import register_cpu_ci, run_tests

register_cpu_ci(est_time=3)

ROOT = Path(__file__).parents[3]
# A package may import only those in the tiers below its own.
TIERS = (
    ("launch_server", "doctor"),
    ("batch", "bench", "planning"),
    ("entrypoints",),
    ("tokenizer", "worker"),
    ("nodes", "scheduler", "models"),
    ("messages", "parallel"),
    ("config",),
    ("errors", "roofline", "finback_kernels"),
)
DEPTHS = {package: depth for depth, tier in enumerate(TIERS) for package in tier}


@pytest.fixture(scope="module")
def imports():
    """The project's modules that each one imports, at its top or in a function."""
    paths = {
        ".".join(path.relative_to(ROOT / folder).with_suffix("").parts).removesuffix(".__init__"): path
        for folder, package in (("python", "finback"), ("sgl_kernel", "finback_kernels"))
        for path in (ROOT / folder / package).rglob("*.py")
    }
    del paths["finback"]  # which only hands out `Engine`, on first use

    def imported(path):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                for alias in node.names:
                    yield name if (name := f"{node.module}.{alias.name}") in paths else node.module

    return {module: paths.keys() & set(imported(path)) for module, path in paths.items()}


def package_of(module):
    return module.removeprefix("finback.").partition(".")[0]


def test_a_package_imports_only_those_below_it(imports):
    assert set(map(package_of, imports)) == set(DEPTHS)
    upward = [
        f"{module} imports {other}"
        for module, others in imports.items()
        for other in others
        if package_of(other) != package_of(module) and DEPTHS[package_of(other)] <= DEPTHS[package_of(module)]
    ]
    assert upward == []


def test_no_modules_of_the_runtime_import_each_other(imports):
    runtime = {module: others for module, others in imports.items() if module.startswith("finback.")}
    order = list(TopologicalSorter(runtime).static_order())  # raises, and names the cycle
    assert order.index("finback.scheduler.batch") < order.index("finback.scheduler.core")


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        ("finback.bench.floors", {"finback.bench.command", "finback.entrypoints", "torch"}),
        ("finback.entrypoints.cli", {"finback.bench", "torch"}),
        ("finback.scheduler.service", {"finback.worker", "torch"}),
    ],
)
def test_a_light_module_loads_nothing_heavy(module, unwanted):
    code = f"import sys, {module}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert module in loaded and not unwanted & set(loaded)


if __name__ == "__main__":
    run_tests(__file__)
