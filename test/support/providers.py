"""The optional kernel libraries as test parameters, each skipped without its package or a GPU."""

from importlib import metadata

import pytest

from finback_kernels.indexer.top_k_providers import PACKAGES


def _parameter(provider, package):
    absent = not any(metadata.distributions(name=package))
    return pytest.param(provider, marks=[pytest.mark.gpu, pytest.mark.skipif(absent, reason=f"needs {package}")])


PROVIDERS = [_parameter(*pair) for pair in PACKAGES.items()]
