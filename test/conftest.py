import gc
import importlib.util
import logging
import os
import signal
from contextlib import suppress

import pytest
import torch

from support import cards, kernels
from support.register import RegistrationError, read_registrations


def pytest_addoption(parser):
    parser.addoption(
        "--compile-only", action="store_true", help="compile the kernel tests' kernels for Hopper; check no result"
    )
    parser.addoption("--as-card", type=int, choices=cards.CARDS, help="run that capability's kernels on a Hopper GPU")
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu(count=1): needs this many CUDA devices")
    config.addinivalue_line("markers", "slow: runs only with --slow or -m slow")
    config.option.loadscopereorder = False  # xdist would start with the files that have the most tests
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:  # as in a script's background job; children would inherit it
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if hasattr(os, "SCHED_BATCH") and not torch.cuda.is_available():
        # Ranks outnumber the cores, and Gloo spins on a lock whose holder it has preempted. Children inherit this.
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if config.getoption("--compile-only"):
        kernels.compile_instead_of_launching()
    elif number := config.getoption("--as-card"):
        if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
            raise pytest.UsageError("--as-card needs a Hopper GPU")
        cards.stand_in_for(number)
    elif not torch.cuda.is_available() and importlib.util.find_spec("triton"):
        os.environ["TRITON_INTERPRET"] = "1"
        kernels.mend_interpreter()
        kernels.hasten_interpreter()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What is imported stays to the end, so the garbage collector need never walk it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(50_000)
        gc.enable()


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow") and "slow" not in config.getoption("markexpr"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]
    if hasattr(config, "workerinput"):  # the longest files go first, so that xdist's workers end together
        seconds = {path: _cpu_seconds(path) for path in {item.path for item in items}}
        items.sort(key=lambda item: -seconds[item.path])


def _cpu_seconds(path):
    try:
        return sum(entry.est_time for entry in read_registrations(path) if entry.hardware == "cpu")
    except RegistrationError:  # which test_suites.py reports
        return 0


def pytest_runtest_setup(item):
    if item.config.getoption("--compile-only"):
        if "kernel_device" not in item.fixturenames:
            pytest.skip("not a kernel test")
        item.add_marker(pytest.mark.xfail(raises=AssertionError, reason="compiled, not run"))
        return
    needed = max((_gpu_count(*mark.args, **mark.kwargs) for mark in item.iter_markers("gpu")), default=0)
    if needed > (found := torch.cuda.device_count() if needed and torch.cuda.is_available() else 0):
        pytest.skip("needs a CUDA device" if needed == 1 else f"needs {needed} CUDA devices and found {found}")


def _gpu_count(count=1):
    return count


@pytest.fixture(autouse=True)
def _default_log_levels():
    """Commands that a test runs in this process set log levels, which would hide later tests' warnings."""
    yield
    for name in [name for name in logging.root.manager.loggerDict if name.startswith("finback")]:
        logging.getLogger(name).setLevel(logging.NOTSET)


@pytest.fixture(scope="module")
def parrots():
    """Engines that the module starts in this process get the scheduler of `support/parrot.py`."""
    from finback.tokenizer import children
    from support import parrot

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(children, "MODULES", parrot.MODULES)
        yield


@pytest.fixture
def kernel_device():
    """Where `op.kernel` runs: the GPU, or without one the CPU, through Triton's interpreter."""
    pytest.importorskip("triton")
    torch.manual_seed(0)
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
