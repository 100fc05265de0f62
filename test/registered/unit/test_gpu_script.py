"""`scripts/test-gpu.sh` and `serve.sh`, with stand-ins for the programs that they start."""

import os
import shutil
import subprocess
import sys

import pytest

from support.register import register_cpu_ci, run_tests
from support.suites import ROOT

register_cpu_ci(est_time=4)


def write_programs(folder, programs):
    for name, body in programs.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/sh\n{body}\n")
        path.chmod(0o755)


def run_script(folder, python, doctor="true"):
    programs = {"scripts/install.sh": "true", ".venv/bin/python": python, ".venv/bin/finback": f'echo "$*"; {doctor}'}
    write_programs(folder, programs)
    script = shutil.copy(ROOT.parent / "scripts/test-gpu.sh", folder / "scripts")
    done = subprocess.run([script, "--nightly"], env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True)
    return done.returncode, (folder / "gpu-report.txt").read_text()


@pytest.mark.parametrize(
    ("count", "ranks", "doctor", "suites"), [(8, 8, 0, 0), (1, 1, 0, 0), (6, 4, 1, 0), (16, 8, 0, 1)]
)
def test_both_parts_run_and_either_can_fail_it(tmp_path, count, ranks, doctor, suites):
    python = f'if [ "$1" = -c ]; then echo {count}; else echo "$*"; exit {suites}; fi'
    status, report = run_script(tmp_path, python, f"exit {doctor}")
    assert status == (doctor or suites) and ("FAILED" in report) == bool(status)
    assert f"doctor --tp-size {ranks} " in report and "run_suite.py --hw cuda" in report and "--nightly" in report


def test_it_fails_without_a_gpu(tmp_path):
    status, report = run_script(tmp_path, f'exec {sys.executable} "$@"')
    assert status == 1 and "torch finds no CUDA device: " in report and "doctor" not in report


@pytest.mark.parametrize(
    ("driver", "installed"),
    [
        ("echo 10.0", ["--editable .[blackwell]"]),
        ("echo 9.0; echo 10.3", ["--editable .[blackwell]"]),
        ("echo 12.0", ["torch==2.11.0", "--editable ."]),
        ("exit 9", ["torch==2.13.0", "--editable ."]),
    ],
)
def test_serving_installs_the_extra_of_the_card(tmp_path, driver, installed):
    echo = 'echo "$*"'
    programs = {".venv/bin/pip": echo, ".venv/bin/python": "false", ".venv/bin/finback": echo, "bin/nvidia-smi": driver}
    write_programs(tmp_path, programs)
    shutil.copytree(ROOT.parent / "scripts", tmp_path / "scripts")
    (tmp_path / "pyproject.toml").touch()
    environment = os.environ | {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}
    output = subprocess.check_output([tmp_path / "scripts/serve.sh", "--tp", "4"], env=environment, text=True)
    assert output.splitlines() == [*(f"install {each}" for each in installed), "serve --tp 4"]


if __name__ == "__main__":
    run_tests(__file__)
