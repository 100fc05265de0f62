"""The test extra must not hold a library at a major version that a plain install would go past."""

import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from support.register import register_cpu_ci, run_tests

register_cpu_ci(est_time=1)

PROJECT = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]


def with_their_own(lines):
    """These requirements, and the unconditional ones of those that are installed."""
    direct = list(map(Requirement, lines))
    installed = [found for each in direct if each.name != "finback" for found in metadata.distributions(name=each.name)]
    indirect = [Requirement(line) for found in installed for line in found.requires or ()]
    return direct + [each for each in indirect if each.marker is None]


def allow(requirements, name, version):
    return all(version in each.specifier for each in requirements if canonicalize_name(each.name) == name)


def test_a_plain_install_gets_the_major_versions_that_are_tested():
    pytest.importorskip("transformers")
    plain, tested = with_their_own(PROJECT["dependencies"]), with_their_own(PROJECT["optional-dependencies"]["test"])
    for name in (canonicalize_name(Requirement(line).name) for line in PROJECT["dependencies"]):
        for found in metadata.distributions(name=name):
            following = str(Version(found.version).major + 1)
            assert allow(tested, name, following) or not allow(plain, name, following), f"require {name}<{following}"


if __name__ == "__main__":
    run_tests(__file__)
