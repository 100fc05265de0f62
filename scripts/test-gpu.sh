#!/usr/bin/env bash
# Installs into .venv, runs `finback doctor` and every GPU test that this machine's GPUs allow, and writes what they
# print to gpu-report.txt. Arguments go to test/run_suite.py. Nothing else may use the GPUs meanwhile.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/install.sh test

run_all() {
    local count ranks=1 status=0
    # Without a GPU every test would be skipped, and the run would pass.
    count=$(.venv/bin/python -c '
import sys, torch
from finback.config.device import why_no_gpu
if not torch.cuda.is_available():
    sys.exit(f"torch finds no CUDA device: {why_no_gpu()}")
print(torch.cuda.device_count())') || return 1
    while ((ranks < 8 && 2 * ranks <= count)); do ranks=$((2 * ranks)); done
    echo "Testing on $count GPUs; tests that need more are skipped."
    nvidia-smi topo -m || true
    .venv/bin/finback doctor --tp-size "$ranks" --moe-a2a-backend megamoe || status=1
    .venv/bin/python test/run_suite.py --hw cuda --continue-on-error --timeout-per-file 7200 "$@" || status=1
    if ((status)); then echo "FAILED; send gpu-report.txt to finback's maintainers"; else echo "Passed"; fi
    return $status
}

run_all "$@" 2>&1 | tee gpu-report.txt
