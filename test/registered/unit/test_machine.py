"""A machine that cannot serve is named before anything loads. The driver is a stand-in library, built here."""

import logging
import shutil
import subprocess
import sysconfig

import pytest
import torch

from finback.config import device, machine
from finback.errors import StartupError
from finback.worker.device import open_device
from support.register import register_cpu_ci, register_cuda_ci, run_tests
from support.runner import tiny_config

register_cpu_ci(est_time=5)
register_cuda_ci(est_time=10)

LIBCUDA = r"""
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
static int number(const char* name) { return atoi(getenv(name)); }
static int card(int gpu) { return atoi(getenv("CARDS") + 4 * gpu); }
int cuInit(int flags) { return number("STATUS"); }
int cuDriverGetVersion(int* out) { *out = number("VERSION"); return 0; }
int cuDeviceGetCount(int* out) { if (cuInit(0)) return 3; *out = strlen(getenv("CARDS")) / 4; return 0; }
int cuDeviceGetName(char* out, int size, int gpu) { snprintf(out, size, "Card %d", card(gpu)); return 0; }
int cuDeviceTotalMem_v2(size_t* out, int gpu) { *out = (size_t)card(gpu) << 30; return 0; }
int cuGetErrorName(int status, const char** out) {
  *out = status == 100 ? "CUDA_ERROR_NO_DEVICE" : status == 802 ? "CUDA_ERROR_SYSTEM_NOT_READY" : NULL;
  return !*out;
}
int cuDeviceGetAttribute(int* out, int which, int gpu) {
  *out = which == 75 ? card(gpu) / 10 : which == 76 ? card(gpu) % 10 : -1;
  return 0;
}
"""


@pytest.fixture(scope="module")
def library_folder(tmp_path_factory):
    if not shutil.which("gcc"):
        pytest.skip("needs gcc")
    folder = tmp_path_factory.mktemp("driver")
    command = ["gcc", "-shared", "-fPIC", "-x", "c", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input=LIBCUDA, text=True, check=True)
    return folder


@pytest.fixture
def install(monkeypatch, library_folder, tmp_path):
    """Sets up a machine with an NVIDIA card on its bus. Its Python has headers, whether or not this one does."""

    def install(cards=(90,), version=13000, status=0, torch_major=13, has_driver=True):
        if not has_driver:
            (tmp_path / "libcuda.so.1").write_text("hides this machine's own, and does not load")
        monkeypatch.setenv("LD_LIBRARY_PATH", str(library_folder if has_driver else tmp_path), prepend=":")
        for name, value in {
            "CARDS": "".join(f"{card:4}" for card in cards),
            "VERSION": version,
            "STATUS": status,
        }.items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.setattr(device, "torch_cuda_major", lambda: torch_major)
        device._probe.cache_clear()

    (card := tmp_path / "0000:17:00.0").mkdir()
    (card / "vendor").write_text("0x10de\n")
    (card / "class").write_text("0x030200\n")
    (tmp_path / "Python.h").write_text("#include <stdlib.h>\n")
    monkeypatch.setattr(machine, "PCI_DEVICES", tmp_path)
    paths = sysconfig.get_paths() | {"include": str(tmp_path)}
    monkeypatch.setattr(sysconfig, "get_paths", lambda *scheme: paths)
    monkeypatch.delenv("CC", raising=False)
    yield install
    device._probe.cache_clear()


def launch(asked="auto", **flags):
    return tiny_config(asked, **{"dtype": "bfloat16"} | flags).device


@pytest.mark.parametrize("settings", [{}, {"cards": [100]}, {"cards": [103]}, {"version": 12040, "torch_major": 12}])
def test_a_fit_machine_serves_on_its_gpu(install, settings):
    install(**settings)
    assert launch() == "cuda"


def test_the_smallest_gpu_in_use_bounds_the_memory(install):
    install(cards=[90, 103, 100])  # the stand-in has as many GiB
    assert machine.gpu_bytes(tiny_config("cuda", tp_size=2, base_gpu_id=1)) == 100 * 2**30


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"version": 12080},
            r"driver stops at CUDA 12\.8, and torch is built for CUDA 13; install driver 580 or later",
        ),
        ({"cards": [75]}, r"GPU 0 \(Card 75\) has compute capability 7\.5, and finback's kernels need 8\.0"),
    ],
)
def test_an_old_driver_and_gpus_without_kernels_are_refused(install, settings, message):
    install(**settings)
    with pytest.raises(StartupError, match=message):
        launch()
    assert launch("cpu") == "cpu"


def test_only_the_gpus_of_the_launch_count(install):
    install(cards=[90, 75, 80, 120])
    assert launch() == launch(tp_size=2, gpu_id_step=2) == launch(base_gpu_id=3) == "cuda"
    with pytest.raises(StartupError, match=r"GPU 1 \(Card 75\)"):
        launch(tp_size=2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"has_driver": False}, "driver (libcuda.so.1) is missing; install driver 580 or later"),
        ({"status": 802}, "does not start (CUDA_ERROR_SYSTEM_NOT_READY)"),
        ({"status": 12345}, "does not start (error 12345)"),
        ({"torch_major": None}, "built without CUDA"),
    ],
)
def test_a_gpu_out_of_reach_is_a_warning_unless_it_is_asked_for(install, settings, message, caplog):
    install(**settings)
    with caplog.at_level(logging.WARNING):
        assert launch() == "cpu"
    assert [message in line for line in caplog.messages] == [True]
    with pytest.raises(StartupError) as caught:
        launch("cuda")
    assert message in str(caught.value)


def test_a_machine_without_gpus_is_quiet_until_the_worker_needs_one(install, tmp_path, monkeypatch, caplog):
    install(status=100)  # hidden on purpose
    assert launch() == "cpu"
    install(has_driver=False)
    (tmp_path / "0000:17:00.0/class").write_text("0x068000\n")
    assert launch() == "cpu" and not caplog.messages
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    config = tiny_config("cuda")
    with pytest.raises(StartupError, match=r"finds no CUDA device: .* install driver 580"):
        open_device(config)


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("PATH", "/nowhere", "needs a C compiler, and neither gcc nor clang is on PATH"),
        ("CC", "no-such-cc", "needs a C compiler, and CC=no-such-cc names no program"),
        ("CC", "false", "needs a C compiler, and .*false fails on Python.h"),
    ],
)
def test_a_missing_compiler_is_named(install, monkeypatch, variable, value, message):
    install()
    monkeypatch.setenv(variable, value)
    with pytest.raises(StartupError, match=message):
        launch()


def test_missing_headers_are_named(install, tmp_path):
    install()
    (tmp_path / "Python.h").write_text("#include <no_libc.h>\n")
    with pytest.raises(StartupError, match=r"fails on Python\.h \(.*no_libc\.h"):
        launch()
    (tmp_path / "Python.h").unlink()
    with pytest.raises(StartupError, match=rf"needs Python\.h, which is not in {tmp_path}; .*python3\.\d+-dev"):
        launch()


@pytest.mark.gpu
def test_the_probe_agrees_with_torch():
    card, known = device.find_driver().cards[0], torch.cuda.get_device_properties(0)
    assert card == device.DeviceProperties(known.name, (known.major, known.minor), known.total_memory)
    assert launch() == "cuda"


if __name__ == "__main__":
    run_tests(__file__)
