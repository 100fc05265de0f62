#!/usr/bin/env bash
# Installs finback and its test tools into .venv and runs the tests. Arguments go to pytest; -n 0 makes it one process.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/install.sh test
# The tests start hundreds of processes. Each would compile the sources anew, and fault in its heap page by page.
unset PYTHONDONTWRITEBYTECODE
malloc=glibc.malloc.top_pad=0x1000000:glibc.malloc.mmap_threshold=0x2000000:glibc.malloc.trim_threshold=0x10000000
export GLIBC_TUNABLES=${GLIBC_TUNABLES-$malloc}
OMP_NUM_THREADS=${OMP_NUM_THREADS:-1} exec .venv/bin/python -m pytest -n 2 --dist loadfile "$@"
